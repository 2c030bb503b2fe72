"""OpenAI's Responses API. Every reply and event must pass as the SDK's own type."""

from itertools import groupby

import pytest
from dictated import CITY, call, serve_dictated
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "properties": {}}}
OSLO = call("weather", '{"city": "Oslo"}')
HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_dictated(tmp_path_factory) as client:
        yield client


def ask(client, says, **fields):
    client.says = says
    return Response.model_validate(client(PATH, {"input": "Hi"} | fields).json)


def test_a_stream_tells_each_item_from_start_to_end(client):
    client.says = f"<think>Let me see.</think>I will look.{OSLO}"
    raw = client(PATH, {"input": "Hi", "tools": [WEATHER], "stream": True}).events
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [kind for kind, _ in groupby(e.type.removeprefix("response.") for e in events)]
    assert " ".join(kinds) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done "
        "content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )
    response = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert all(response.output[delta.output_index].id == delta.item_id for delta in deltas)
    texts = ["".join(e.delta for e in run) for _, run in groupby(deltas, lambda e: e.item_id)]
    assert texts == ["Let me see.", "I will look.", '{"city":"Oslo"}']
    usage = response.usage
    assert usage.input_tokens == len(client.job.prompt) == usage.total_tokens - usage.output_tokens
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    assert (events[0].response.id, response.tools[0].name) == (response.id, "weather")


def test_tools_as_codex_sends_them(client):
    patch = {"type": "custom", "name": "patch"}
    patch["format"] = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}, patch]
    tools.append({"type": "web_search"})
    says = OSLO.replace("weather", "sky__weather") + "\n" + call("patch", r'{"input": "a\nb"}')
    looked, patched = ask(client, says, tools=tools).output
    assert "[a-z]+" in client.prompt and "web_search" not in client.prompt
    assert (looked.type, looked.namespace, looked.name) == ("function_call", "sky", "weather")
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", "a\nb")
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "One"}]},
        {"role": "developer", "content": "Two"},
        *(HI, HI, looked.to_dict(), patched.to_dict()),
        {"type": "function_call_output", "call_id": looked.call_id, "output": [IMAGE]},
        {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "a</s>b"},
        {"role": "developer", "content": "Three"},
    ]
    ask(client, "Done.", input=items)
    assert client.prompt == (
        "[system]One\n\nTwo</s>[user]Hi\n\nHi</s>[assistant]"
        '<tool_call>{"name": "sky__weather", "arguments": {"city": "Oslo"}}</tool_call>'
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call></s>'
        "[tool][input_image left out: only text can be read]</s>[tool]a</s>b</s>"
        "[system]Three</s>[assistant]"
    )
    assert client.job.prompt.count(1) == 6  # the end token, which the one in a result is not
    counted = client(f"{PATH}/input_tokens", {"input": items}).json
    assert counted == {"object": "response.input_tokens", "input_tokens": len(client.job.prompt)}


@pytest.mark.parametrize(
    ("fields", "called"),
    [
        ({}, ["clock", "clock"]),
        ({"parallel_tool_calls": False}, ["clock"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"type": "function", "name": "clock"}}, ["clock"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}}, []),
    ],
)
def test_the_choice_of_tools(client, fields, called):
    says = "\n".join([call("clock", "{}")] * 2)
    output = ask(client, says, tools=[WEATHER, CLOCK], **fields).output
    assert [item.name for item in output if item.type == "function_call"] == called


def test_a_reply_that_is_cut_off_is_incomplete_and_can_be_continued(client):
    cut = ask(client, "The river runs to the sea.", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[0].status, cut.usage.output_tokens) == ("incomplete", 3)
    message, begun = cut.output[0].to_dict(), f"[user]Hi</s>[assistant]{cut.output_text}"
    assert ask(client, " on", input=[HI, message]).output_text == " on"
    assert client.prompt == begun
    assert ask(client, "", input=[HI, message | {"status": "completed"}]).output[0].content
    assert client.prompt == f"{begun}</s>[assistant]"
    cut = ask(client, OSLO, tools=[WEATHER], max_output_tokens=20)
    assert cut.status == "incomplete" and all(item.type == "message" for item in cut.output)


def test_a_format_holds_after_the_reasoning(client):
    class Light(BaseModel):
        on: bool

    client.says = '<think>Yes.</think>{"on": true} and more'
    parsed = client.sdk().responses.parse(model="any", input="Hi", text_format=Light)
    assert (parsed.output[0].content[0].text, parsed.output_parsed) == ("Yes.", Light(on=True))
    assert ask(client, "{} and more", text={"format": {"type": "json_object"}}).output_text == "{}"


def test_reasoning_and_sampling_are_passed_on(client):
    settings = {"reasoning": {"effort": "none"}, "temperature": 0.5, "top_k": 7, "n": 3}
    response = ask(client, "<think>Hm.</think>No.", max_output_tokens=30, **settings)
    assert [item.type for item in response.output] == ["message"]
    assert (client.job.sampling.temperature, client.job.sampling.top_k) == (0.5, 7)


@pytest.mark.parametrize(
    ("fields", "param", "phrase"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": [5]}, "input", "input[0]"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "stores no"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "input_image"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"max_output_tokens": -1}, "max_output_tokens", ">= 0"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools", "no name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "no schema"),
    ],
)
def test_what_cannot_be_done_is_named(client, fields, param, phrase):
    error = client(PATH, {"input": "Hi"} | fields).error()
    assert error["param"] == param and phrase in error["message"]
