"""Tools, reasoning and continuing on /v1/chat/completions, through OpenAI's own client."""

import json

import pytest
from clients import serve
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import Sampler
from replies import SWITCH, THOUGHT, template

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"x": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALL = '<tool_call>{"name": "f", "arguments": {"x": %d}}</tool_call>'


@pytest.fixture(scope="module")
def client(prepared):
    shown = template("<tool_call>", SWITCH + "{{ reasoning_effort }}", THOUGHT)
    short = shown.replace("tools | tojson", "tools[0].function.name").replace("turn>", "t>")
    with serve(prepared("llama-relu").bundle, template=short) as client:
        yield client


@pytest.fixture
def model(client, monkeypatch):
    """It writes `model.script` if it may, and keeps each prompt's text."""
    tokenizer, submit = client.service.runner.tokenizer, Runner.submit
    texts = list(map(tokenizer.token_bytes, range(tokenizer.vocabulary)))

    def choose(sampler, logits, history, new):
        rest = spy.script.encode()[sum(len(texts[token]) for token in new) :]
        allowed = [token for token in range(len(texts)) if logits[token] > float("-inf")]
        fitting = [token for token in allowed if texts[token] and rest.startswith(texts[token])]
        ends = [token for token in tokenizer.settings.end_tokens if token in allowed]
        return (fitting or ends or allowed)[-1]

    def spy(runner, job, listen):
        spy.prompts.append(tokenizer.decode(job.prompt))
        return submit(runner, job, listen)

    spy.script, spy.prompts = "", []
    monkeypatch.setattr(Sampler, "choose", choose)
    monkeypatch.setattr(Runner, "submit", spy)
    return spy


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_trip(client, model, stream):
    def ask(messages):
        completions, asked = client.sdk().chat.completions, {"messages": messages, "tools": TOOLS}
        if not stream:
            return completions.create(model="tiny", **asked)
        with completions.stream(
            model="tiny", stream_options={"include_usage": True}, **asked
        ) as it:
            return it.get_final_completion()

    model.script = f"<think>\nHm\n</think>\n\nWait.\n{CALL % 1}\n{CALL % 2}"
    reply = ask(HELLO)
    choice, message = reply.choices[0], reply.choices[0].message
    assert (choice.finish_reason, message.reasoning_content, message.content) == (
        "tool_calls",
        "Hm",
        "Wait.",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
        {"x": 1},
        {"x": 2},
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= len("\nHm\n</think>")

    model.script = "Done."
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, "AB", strict=True)
    ]
    choice = ask([*HELLO, message.model_dump(), *reversed(results)]).choices[0]
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == (
        "stop",
        "Done.",
        None,
    )
    assert '<think>\nHm\n</think>\n\nWait.{"name": "f", "arguments": {"x": 1}}' in model.prompts[1]
    assert "<t>tool:A</t><t>tool:B</t>" in model.prompts[1]


def test_choosing_tools(client, model):
    def ask(**fields):
        choice = client(CHAT, {"messages": HELLO, "tools": TOOLS} | fields).json["choices"][0]
        message = choice["message"]
        return choice["finish_reason"], message["content"], len(message.get("tool_calls", ()))

    model.script = CALL % 1 + CALL % 2
    assert ask() == ask(tool_choice="required") == ("tool_calls", None, 2)
    assert ask(parallel_tool_calls=False) == ask(tool_choice=TOOLS[0]) == ("tool_calls", None, 1)
    assert ask(tool_choice="none") == ("stop", model.script, 0)
    assert ask(max_tokens=30) == ("length", "", 0)
    assert ask(stop='"x"') == ("stop", "", 0)


def test_the_spellings_of_the_switch_and_the_budget(client, model):
    def reasoning(**fields):
        message = client(CHAT, {"messages": HELLO, "max_tokens": 30} | fields).json["choices"][0][
            "message"
        ]
        return message.get("reasoning_content", "")

    model.script = "<think>ZZZZZZ</think>\n\nYes"
    assert reasoning(reasoning_effort="low", thinking_budget_tokens=-1) == "Z" * 6
    assert model.prompts[-1].endswith("assistant:low")
    for budget in (
        {"thinking_budget_tokens": 2},
        {"thinking_token_budget": 2},
        {"reasoning": {"max_tokens": 2}},
    ):
        assert reasoning(**budget) == "ZZ"
    for off in (
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert (reasoning(**off), model.prompts[-1][-10:]) == ("", "</think>\n\n")


def test_the_three_spellings_of_continuing(client, model):
    model.script, begun = " blue", {"role": "assistant", "content": "It is"}
    for fields in (
        {"messages": [*HELLO, begun]},
        {"messages": [*HELLO, begun | {"prefix": True}]},
        {
            "messages": [*HELLO, begun],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ):
        assert client(CHAT, fields).json["choices"][0]["message"]["content"] == " blue"
        assert model.prompts[-1].endswith("<t>user:Hi</t><t>assistant:It is")
    client(CHAT, {"messages": [*HELLO, begun], "add_generation_prompt": True})
    assert model.prompts[-1].endswith("It is</t><t>assistant:")


def test_a_final_message_outside_the_schema_gets_a_new_turn_unless_it_is_a_prefix(client, model):
    def ask(content, **more):
        last = {"role": "assistant", "content": content, **more}
        return client(CHAT, {"messages": [*HELLO, last], "json_schema": {"const": [1, 2]}})

    model.script = "[1,2]"
    assert json.loads(ask("Hello").json["choices"][0]["message"]["content"]) == [1, 2]
    assert model.prompts[-1].endswith("Hello</t><t>assistant:")
    assert "does not fit" in ask("Hello", prefix=True).error(400)["message"]
    model.script = "2]"
    assert json.loads("[1," + ask("[1,").json["choices"][0]["message"]["content"]) == [1, 2]


def test_a_lone_empty_assistant_message_gets_a_new_turn(client, model):
    assert client(CHAT, {"messages": [{"role": "assistant", "content": ""}]}).status == 200
    assert model.prompts[-1].endswith("<t>assistant:</t><t>assistant:")


@pytest.mark.parametrize("chat", [CHAT, "/v1/messages", "/api/chat"])
def test_a_lost_client_is_sent_to_its_own_api(client, chat):
    assert f"POST to {chat}." in client(f"{chat}/lost").text


def called(arguments):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    ]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"messages": called("{")}, "not a JSON object"),
        ({"messages": called("[]")}, "not a JSON object"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"continue_final_message": True}, "can be continued"),
        ({"add_generation_prompt": False}, "continue_final_message"),
        ({"reasoning": {"max_tokens": -2}}, "max_tokens"),
    ],
)
def test_mistakes_are_named(client, fields, phrase):
    assert phrase in client(CHAT, {"messages": HELLO} | fields).error()["message"]
