"""Anthropic's Messages API. Every reply and event must pass as the SDK's own type."""

import json
from itertools import groupby

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from dictated import CITY, CONTEXT, anthropic_sdk, call, serve_dictated
from pydantic import BaseModel, TypeAdapter

PATH = "/v1/messages"
HI = {"role": "user", "content": "Hi"}
BODY = {"model": "any", "max_tokens": 200, "messages": [HI]}
WEATHER = {"name": "weather", "input_schema": CITY}
OSLO = call("weather", '{"city": "Oslo"}')
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_dictated(tmp_path_factory) as client:
        yield client


def ask(client, says, **fields):
    client.says = says
    return Message.model_validate(client(PATH, BODY | fields).json)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_a_stream_tells_each_block_from_start_to_end(client):
    client.says = f"<think>Let me see.</think>I will look.{OSLO}"
    raw = client(PATH, BODY | {"tools": [WEATHER], "stream": True}).events
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(raw)
    told = [key for key, _ in groupby((event["type"], event.get("index")) for event in raw)]
    blocks = [(f"content_block_{s}", i) for i in range(3) for s in ("start", "delta", "stop")]
    assert told == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0].message.usage.input_tokens == len(client.job.prompt)


def test_a_conversation_as_claude_code_sends_it(client):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No"), IMAGE]}
    messages = [
        *(HI, {"role": "user", "content": [text("there")]}),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, USE]},
        {"role": "user", "content": [text("And?"), result | {"is_error": True}]},
        {"role": "system", "content": "Be kind."},
    ]
    system = [text("x-anthropic-billing-header: cch=81a0f;"), text("Be brief.")]
    ask(client, "Well.", system=system, messages=messages, metadata={"user_id": "a"})
    assert client.prompt == (
        "[system]Be brief.</s>[user]Hi\n\nthere</s>"
        '[assistant]<tool_call>{"name": "weather", "arguments": {}}</tool_call></s>'
        "[tool]Error: No\n[image left out: only text can be read]</s>"
        "[user]And?</s>[system]Be kind.</s>[assistant]"
    )


@pytest.mark.parametrize(
    ("choice", "says", "calls"),
    [
        ({"type": "auto"}, f"{OSLO}\n{OSLO}", 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, f"{OSLO}\n{OSLO}", 1),
        ({"type": "none"}, OSLO, 0),
        ({"type": "tool", "name": "weather"}, f"{OSLO}\n{OSLO}", 1),
    ],
)
def test_the_choice_of_tools(client, choice, says, calls):
    content = ask(client, says, tools=[WEATHER], tool_choice=choice).content
    assert [block.input for block in content if block.type == "tool_use"] == [
        {"city": "Oslo"}
    ] * calls


def test_each_ending_has_its_reason(client):
    stopped = ask(client, "One, two, three", stop_sequences=["six", "two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")
    assert stopped.content[0].text == "One, "
    cut = ask(client, OSLO, tools=[WEATHER], max_tokens=20)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 20)
    assert all(block.type == "text" for block in cut.content)
    full = ask(client, "~" * 200, system="~" * (CONTEXT - 50))
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_final_assistant_message_is_continued(client):
    reply = ask(client, " blue.", messages=[HI, {"role": "assistant", "content": "It is"}])
    assert (client.prompt, reply.content[0].text) == ("[user]Hi</s>[assistant]It is", " blue.")


def test_thinking_has_a_switch_and_a_budget(client):
    def thought(**thinking):
        reply = ask(client, f"<think>{'~' * 20}</think>No.", thinking=thinking, max_tokens=50)
        return "".join(block.thinking for block in reply.content if block.type == "thinking")

    assert thought(type="adaptive") == "~" * 20
    assert 0 < thought(type="enabled", budget_tokens=10).count("~") <= 10
    assert thought(type="disabled") == ""


def test_a_format_holds(client):
    class Light(BaseModel):
        on: bool

    client.says = '{"on": true} and more'
    parsed = anthropic_sdk(client).messages.parse(**BODY, output_format=Light)
    assert parsed.parsed_output == Light(on=True)


def test_a_prompt_beyond_the_context_is_still_counted(client):
    short, long = (
        client(f"{PATH}/count_tokens", {"messages": [HI], "system": "~" * length}).json
        for length in (1, 2 * CONTEXT + 1)
    )
    assert long == {"input_tokens": short["input_tokens"] + 2 * CONTEXT}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ({"messages": [{"role": "user", "content": [USE]}]}, "tool_use"),
        ({"system": "~" * CONTEXT}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "input_schema"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "clock"}}, "clock"),
        ({"mcp_servers": [{"type": "url"}]}, "MCP"),
        ({"temperature": "hot"}, "temperature"),
    ],
)
def test_what_cannot_be_done_is_named(client, fields, phrase):
    reply = client(PATH, BODY | fields)
    error = json.loads(reply.text)["error"]
    assert (reply.status, error["type"]) == (400, "invalid_request_error")
    assert phrase in error["message"]
