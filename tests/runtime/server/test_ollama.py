"""Ollama's API, through its own SDK."""

import json

import ollama
import pytest
from clients import serve_store, wait_until
from dictated import CITY, CONTEXT, call, serve_dictated
from hotcold.runtime.bundle import store
from hotcold.runtime.server.loader import Loader

HI = {"role": "user", "content": "Hi"}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_dictated(tmp_path_factory) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    with ollama.Client(client.url, trust_env=False) as sdk:
        yield sdk


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_with_thinking(client, sdk, stream):
    def ask(messages):
        answer = sdk.chat("any", messages, tools=[WEATHER], think=True, stream=stream)
        pieces = list(answer) if stream else [answer]
        assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        assert (pieces[-1].done_reason, len(pieces) > 1) == ("stop", stream)
        assert pieces[-1].prompt_eval_count == len(client.job.prompt)
        return ollama.Message(
            role="assistant",
            content="".join(piece.message.content for piece in pieces),
            thinking="".join(piece.message.thinking or "" for piece in pieces),
            tool_calls=[one for piece in pieces for one in piece.message.tool_calls or ()],
        )

    cities = [{"city": "Oslo"}, {"city": "Rome"}]
    calls = "\n".join(call("weather", json.dumps(city)) for city in cities)
    client.says = f"<think>Let me see.</think>I will look.{calls}"
    message = ask([HI])
    assert (message.thinking, message.content) == ("Let me see.", "I will look.")
    assert [one.function.arguments for one in message.tool_calls] == cities

    client.says = "It rains."
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Rain", "")]
    assert ask([HI, message, *results]).content == "It rains."
    told = '<think>Let me see.</think>I will look.<tool_call>{"name": "weather", "arguments": {"'
    assert told in client.prompt
    assert client.prompt.endswith("[tool]Rain</s>[tool]</s>[assistant]")


def test_generate_with_a_template_and_raw(client, sdk):
    client.says = "<think>Hm.</think>Yes."
    answer = sdk.generate("any", "Hi", system="Be brief.")
    assert (answer.thinking, answer.response) == ("Hm.", "Yes.")
    assert client.prompt.endswith("[system]Be brief.</s>[user]Hi</s>[assistant]")
    assert not sdk.generate("any", "Hi", think=False).thinking
    assert sdk.generate("any", "Hi", raw=True, think=True).response == client.says
    assert client.prompt.removeprefix("<s>") == "Hi"


def test_options_and_formats(client, sdk):
    client.says = '{"city": "Oslo"}'
    for format in ("json", CITY):
        assert sdk.chat("any", [HI], format=format).message.content == client.says
        assert client.job.constraint
    sampling = client.job.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.8, 40, 0.9)
    assert sdk.generate("any", "Hi", options={"stop": [":"]}).response == '{"city"'

    options = {"num_predict": 3, "top_k": 7.0, "seed": 5, "temperature": 0, "num_ctx": 10**6}
    answer = sdk.chat("any", [HI], options=options, logprobs=True, top_logprobs=2)
    assert (answer.done_reason, answer.eval_count) == ("length", 3)
    assert "".join(one.token for one in answer.logprobs) == answer.message.content
    assert [len(one.top_logprobs) for one in answer.logprobs] == [2] * 3
    sampling = client.job.sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0, 7, 5)


def test_old_turns_are_dropped_unless_that_is_declined(client):
    old = [{"role": role, "content": "word " * CONTEXT} for role in ("user", "assistant")]
    body = {"messages": [*old, HI], "options": {"num_predict": 1}}
    reply = client("/api/chat", body)
    assert (reply.status, reply.headers["content-type"]) == (200, "application/x-ndjson")
    assert "word" not in client.prompt
    assert client("/api/chat", body | {"truncate": False}).status == 400


@pytest.mark.parametrize(
    ("named", "asked"),
    [
        ("suffix", {"suffix": "a"}),
        ("template", {"template": "{{ .Prompt }}"}),
        ("context", {"context": [1]}),
        ("images", {"images": [b"a"]}),
        ("mirostat", {"options": {"mirostat": 1}}),
    ],
)
def test_what_would_change_the_answer_is_refused(sdk, named, asked):
    with pytest.raises(ollama.ResponseError, match=rf"^{named} is not supported.*400"):
        sdk.generate("any", "Hi", **asked)


def test_the_store_is_listed_shown_loaded_and_stopped(client, empty_store):
    bundle = client.service.runner.bundle
    store.add("tiny", bundle.folder)
    with (
        serve_store(Loader(threads=1, context=99)) as own,
        ollama.Client(own.url, trust_env=False) as sdk,
    ):
        (listed,), shown = sdk.list().models, sdk.show("tiny:latest")
        assert (listed.model, listed.size, len(listed.digest)) == ("tiny:latest", bundle.bytes, 64)
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert shown.modelinfo["llama.context_length"] == 99
        assert not sdk.ps().models

        assert sdk.generate("tiny").done_reason == "load"
        assert [piece.done_reason for piece in sdk.chat("tiny", stream=True)] == ["load"]
        (running,) = sdk.ps().models
        assert (running.digest, running.size_vram, running.context_length) == (listed.digest, 0, 99)
        assert sdk.generate("tiny", keep_alive="0s").done_reason == "unload"
        wait_until(lambda: not sdk.ps().models)
        assert sdk.generate("tiny", "Hi", keep_alive=0, options={"num_predict": 1}).eval_count == 1
        wait_until(lambda: not sdk.ps().models)

        for ask, status in ((sdk.show, 404), (sdk.generate, 404), (sdk.pull, 403)):
            with pytest.raises(ollama.ResponseError, match=f"status code: {status}"):
                ask("another")
