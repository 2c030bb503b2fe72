"""The openai and anthropic SDKs each think, call two tools and send the results back.

All must arrive at the same prompt, streamed or whole.
"""

import json

import pytest
from dictated import CITY, anthropic_sdk, call, serve_dictated

WEATHER = {"name": "weather", "description": "Of a city"}
SKIES = {"Oslo": "snow", "Łódź": "rain"}
SYSTEM, QUESTION = "Be brief.", {"role": "user", "content": "How is it?"}
THOUGHT, REMARK, ANSWER = "Ask twice.", "One moment.", "Wet."
CALLS = "\n".join(call("weather", f'{{"city": "{city}"}}') for city in SKIES)
PROMPT = (
    f"[tool]{json.dumps(WEATHER | {'parameters': CITY})}[system]Be brief.</s>[user]How is it?</s>"
    "[assistant]<think>Ask twice.</think>One moment."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    '<tool_call>{"name": "weather", "arguments": {"city": "Łódź"}}</tool_call></s>'
    "[tool]snow</s>[tool]rain</s>[assistant]"
)

pytestmark = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_dictated(tmp_path_factory) as client:
        yield client


@pytest.fixture
def client(server):
    server.says = f"<think>{THOUGHT}</think>{REMARK}{CALLS}"
    return server


def test_chat_completions(client, streamed):
    completions = client.sdk().chat.completions
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]

    def ask():
        if not streamed:
            return completions.create(model="any", messages=messages, tools=tools).choices[0]
        with completions.stream(model="any", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0]

    first = ask()
    assert first.finish_reason == "tool_calls"
    messages.append(first.message)
    for each in reversed(first.message.tool_calls):  # so that only their ids can match them
        sky = SKIES[json.loads(each.function.arguments)["city"]]
        messages.append({"role": "tool", "tool_call_id": each.id, "content": sky})
    client.says = ANSWER
    second = ask()
    assert (second.message.content, second.finish_reason, client.prompt) == (ANSWER, "stop", PROMPT)


def test_responses(client, streamed):
    responses, items = client.sdk().responses, [QUESTION]
    tools = [{"type": "function", **WEATHER, "parameters": CITY}]
    asked = {"model": "any", "instructions": SYSTEM, "input": items, "tools": tools}

    def ask():
        if not streamed:
            return responses.create(**asked)
        with responses.stream(**asked) as stream:
            return stream.get_final_response()

    first = ask()
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    items += first.output
    for each in reversed(first.output[2:]):
        sky = SKIES[json.loads(each.arguments)["city"]]
        items.append({"type": "function_call_output", "call_id": each.call_id, "output": sky})
    client.says = ANSWER
    second = ask()
    assert (second.output_text, second.status, client.prompt) == (ANSWER, "completed", PROMPT)


def test_messages(client, streamed):
    sdk, messages = anthropic_sdk(client).messages, [QUESTION]
    tools = [WEATHER | {"input_schema": CITY}]
    asked = {"model": "any", "system": SYSTEM, "messages": messages, "tools": tools}

    def ask():
        if not streamed:
            return sdk.create(**asked, max_tokens=500)
        with sdk.stream(**asked, max_tokens=500) as stream:
            return stream.get_final_message()

    first = ask()
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": each.id, "content": SKIES[each.input["city"]]}
        for each in reversed(first.content[2:])
    ]
    messages += [first.to_param(), {"role": "user", "content": results}]
    client.says = ANSWER
    second = ask()
    assert ([block.text for block in second.content], client.prompt) == ([ANSWER], PROMPT)
    assert second.stop_reason == "end_turn"
    usage, counted = second.usage, sdk.count_tokens(**asked).input_tokens
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == len(client.job.prompt)
