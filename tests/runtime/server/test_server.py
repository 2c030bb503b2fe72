"""The server on tiny models, through the openai SDK and plain HTTP."""

import itertools
import json
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from statistics import mean
from types import SimpleNamespace

import openai
import pytest
import under_load
from clients import Client, held_back, receive, serve, wait_until
from hotcold.pipeline.bench import serving as benchmark
from hotcold.pipeline.bench.serving import serving
from hotcold.runtime import Engine, Sampling
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.server.visits import LARGEST_BODY
from same_weights import SameWeights, recorded

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(prepared):
    return prepared("llama-relu").bundle


@pytest.fixture(scope="module")
def client(folder):
    with serve(folder) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    with client.sdk() as sdk:
        yield sdk


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder)


def test_completions_of_every_form_of_prompt(sdk, client, engine):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("tiny").id]
    texts = ["The river", "A"]
    ids = [client("/tokenize", {"prompt": text}).json["tokens"] for text in texts]
    wanted = [engine.generate(text, max_tokens=16).text for text in texts]
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        reply = sdk.completions.create(model="any", prompt=prompt, temperature=0)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(wanted[:count]))
        assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))
        assert reply.usage.completion_tokens == 16 * count


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0.3},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.4},
        {"repeat_penalty": 3},
        {"presence_penalty": -2},
        {"frequency_penalty": -1.5},
        {"logit_bias": {70: 6.0}},
    ],
)
def test_sampling_parameters_reach_the_sampler(client, engine, setting):
    request = {"prompt": "A", "max_tokens": 40, "seed": 5, "n": 2, "user": "x"}
    reply = client(COMPLETIONS, setting | request).json

    def texts(**settings):
        samplings = (Sampling(**{"temperature": 1} | settings, seed=seed) for seed in (5, 6))
        return [engine.generate("A", max_tokens=40, sampling=each).text for each in samplings]

    assert [choice["text"] for choice in reply["choices"]] == texts(**setting) != texts()


def test_a_streamed_chat_is_the_whole_one_in_pieces(sdk):
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    options = {"model": "tiny", "messages": messages, "seed": 1, "n": 2}
    options |= {"max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    stop = sdk.chat.completions.create(**options).choices[0].message.content[12:15]
    whole = sdk.chat.completions.create(**options, stop=stop)
    assert whole.choices[0].finish_reason == "stop"
    assert stop not in whole.choices[0].message.content

    usage = {"include_usage": True}
    with sdk.chat.completions.create(**options, stop=stop, stream=True, stream_options=usage) as s:
        *chunks, last = s
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for wanted in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == wanted.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in own) == wanted.message.content
        assert [c.finish_reason for c in own if c.finish_reason] == [wanted.finish_reason]
        scores = [entry for c in own if c.logprobs for entry in c.logprobs.content]
        assert [entry.bytes for entry in scores] == [e.bytes for e in wanted.logprobs.content]
        assert {len(entry.top_logprobs) for entry in scores} == {2}


def assert_scored_as_by_transformers(scores, folder, tokens):
    """Every token after the first takes the sparse path."""
    model, inputs = load_model(Bundle(folder), 256), tokens[:-1]
    run = recorded(model, model.new_cache(), inputs, prompt=1)
    wanted = SameWeights("llama-relu", folder).logits(inputs, run).log_softmax(-1)
    own, likeliest = wanted[range(len(inputs)), tokens[1:]], wanted.amax(1)
    assert scores.token_logprobs[1:] == pytest.approx(own.tolist(), abs=0.002), "log-probabilities"
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(likeliest.tolist(), abs=0.002), "likeliest"


def test_scoring_as_lm_evaluation_harness_asks_for_it(sdk, client, folder):
    text = "The 日 river"
    prompt = client("/tokenize", {"prompt": text}).json["tokens"]
    options = {"model": "tiny", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    (choice,) = sdk.completions.create(prompt=[prompt], logit_bias={1: 100}, **options).choices
    scores = choice.logprobs
    assert (choice.text, scores.tokens[-1]) == (text, "</s>")
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert_scored_as_by_transformers(scores, folder, [*prompt, 1])
    for token, offset in zip(scores.tokens[1:-1], scores.text_offset[1:-1], strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)

    greedy = sdk.completions.create(prompt=text, **options).choices[0].logprobs
    assert greedy.token_logprobs[-1] == max(greedy.top_logprobs[-1].values())
    chunks = [c.choices[0] for c in sdk.completions.create(prompt=text, stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks).startswith(text)
    assert chunks[0].logprobs.token_logprobs == greedy.token_logprobs
    only_prompt = sdk.completions.create(prompt=text, **options | {"max_tokens": 0}).choices[0]
    assert only_prompt.logprobs.token_logprobs == greedy.token_logprobs[:-1]


def test_scores_of_logits_that_are_one_percent_off_are_caught(sdk, client, folder, monkeypatch):
    head, prompt = client.service.runner.scheduler._model._head, [2, 70, 71, 200, 9]
    monkeypatch.setattr(head, "scale", head.scale / 1.01)
    reply = sdk.completions.create(model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    with pytest.raises(AssertionError, match="log-probabilities"):
        assert_scored_as_by_transformers(reply.choices[0].logprobs, folder, prompt)


def test_llama_cpps_routes(client, engine):
    wanted = engine.generate("The river", max_tokens=12)
    river = client("/tokenize", {"content": " river"}).json["tokens"]
    body = {"prompt": ["The", *river], "n_predict": 12, "temperature": 0, "tfs_z": 1.0, "seed": -1}
    whole = client("/completion", body | {"n_probs": 3, "logit_bias": [[1, False]]}).json
    assert (whole["content"], whole["stop_type"]) == (wanted.text, "limit")
    assert [len(entry["top_logprobs"]) for entry in whole["completion_probabilities"]] == [3] * 12
    *pieces, last = client("/completion", body | {"stream": True, "stop": wanted.text[5:8]}).events
    assert "".join(piece["content"] for piece in pieces) == wanted.text.split(wanted.text[5:8])[0]
    assert (last["stop"], last["stopped_word"]) == (True, True)
    assert last["tokens_cached"] == last["tokens_evaluated"] - 1
    assert client("/completion", body | {"n_predict": 0}).json["content"] == ""
    assert client("/completion", ENDLESS | {"n_predict": -1}).json["truncated"]

    pieces = client("/tokenize", {"content": "é</s>", "with_pieces": True}).json["tokens"]
    assert [piece["piece"] for piece in pieces] == [[0xC3], [0xA9], "</s>"]
    assert client("/detokenize", {"tokens": [p["id"] for p in pieces]}).json["content"] == "é</s>"
    assert 1 not in client("/tokenize", {"content": "</s>", "parse_special": False}).json["tokens"]
    assert client("/props").json["default_generation_settings"]["n_ctx"] == 256
    assert client("/tokenizer_info").json["eos_token"] == "</s>"


def test_constrained_chats(sdk, client):
    def ask(**options):
        reply = sdk.chat.completions.create(model="tiny", messages=HELLO, seed=0, **options)
        return reply.choices[0].message.content

    named = {"name": "n", "schema": {"enum": ["a", 2]}}
    assert ask(response_format={"type": "json_schema", "json_schema": named}) in ('"a"', "2")
    assert ask(response_format={"type": "json_object"}, max_tokens=3).startswith("{")
    assert re.fullmatch("[0-9]{3}", ask(extra_body={"grammar": "root ::= [0-9]{3}"}))
    with pytest.raises(openai.BadRequestError, match="no rule named"):
        ask(extra_body={"grammar": "root ::= x"}, stream=True)


def test_what_the_page_asks_for(client):
    long = [{"role": role, "content": "word " * 9} for role in ["user", "assistant"] * 9]
    body = {"messages": long + HELLO, "max_tokens": 4, "stream": True, "ignore_eos": True}
    assert client(CHAT, body).error()["code"] == "context_length_exceeded"
    events = client(CHAT, body | {"truncation": "auto", "activity": True}).events
    assert events[0]["dropped_messages"] in (14, 16, 18)
    layers = next(event["activity"] for event in events if "activity" in event)
    assert [0 == layer["gpu"] < layer["cpu"] <= layer["selected"] for layer in layers] == [True] * 2

    page = client("/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    files = {client(f"/{name}").status for name in re.findall(r'(?:src|href)="(.*?)"', page.text)}
    assert files == {200}


def test_an_encoder_decoder_model_and_a_chosen_template(prepared):
    folder = prepared("t5").bundle
    wanted = Engine(folder).generate("Hello", max_tokens=5).text
    with serve(folder) as client:
        reply = client(CHAT, {"messages": HELLO, "max_tokens": 5, "temperature": 0}).json
        assert reply["choices"][0]["message"]["content"] == wanted.lstrip(" ")
        assert "no chat template" in client("/props").json["notices"][-1]
        assert client(COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 0}).error()
    with serve(folder, template="{{ messages[0].content if think else 'No' }}") as client:
        body = {"messages": HELLO, "max_tokens": 5, "temperature": 0}
        reply = client(CHAT, body | {"chat_template_kwargs": {"think": True}}).json
        assert reply["choices"][0]["message"]["content"] == wanted.lstrip(" ")


@pytest.mark.parametrize(
    ("path", "fields", "phrase"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "not both"),
        (COMPLETIONS, {"prompt": [10**30]}, "vocabulary"),
        (COMPLETIONS, {"prompt": "word " * 400_000, "stream": True}, "context"),
        (COMPLETIONS, {"prompt": ["a"] * 20}, "Send fewer"),
        (COMPLETIONS, {"n": 17}, "<= 16"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"top_p": 10**400}, "range"),
        (COMPLETIONS, {"presence_penalty": 3}, "presence_penalty"),
        (COMPLETIONS, {"logit_bias": {"-1": 1}}, "vocabulary"),
        (COMPLETIONS, {"logit_bias": {"1": 1e300}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": [[1, 1]] * 10_001}, "more than"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop strings"),
        (COMPLETIONS, {"suffix": "x"}, "not supported"),
        (COMPLETIONS, {"best_of": 2}, "not supported"),
        ("/completion", {"mirostat": 2}, "not supported"),
        ("/completion", {"n": 2}, "not supported"),
        (CHAT, {"tools": [{"type": "function"}]}, "function"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "one schema"),
        (CHAT, {"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "not a template argument"),
        ("/tokenize", {"prompt": None}, "nothing to tokenise"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
    ],
)
def test_bad_parameters(client, path, fields, phrase):
    assert phrase in client(path, {"prompt": "a", "messages": HELLO} | fields).error()["message"]


def test_bad_bodies_and_routes(client):
    for body in (b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"prompt": "\\ud800"}', b'{"a":' * 10**5):
        assert "not a JSON object" in client(COMPLETIONS, body).error()["message"]
    assert client(COMPLETIONS, '{"prompt": "é", "stop": null}'.encode("utf-16")).status == 200
    assert client(COMPLETIONS, b"", **{"Content-Length": str(LARGEST_BODY + 1)}).error(413)
    assert client(COMPLETIONS, iter([b" " * LARGEST_BODY, b" "])).error(413)  # in chunks
    assert client("/v1/embeddings", {}).error(404)
    assert client(COMPLETIONS).error(405)
    assert client("/docs").error(404)


def test_other_hosts_and_origins_are_turned_away(client):
    assert client("/props", Host="rebound.invalid").error(403)
    assert client("/props", Host="127.0.0.1.invalid:80").error(403)
    for origin in ("http://other.invalid", "null", "http://127.0.0.1:1"):
        assert client(COMPLETIONS, {"prompt": "a"}, Origin=origin).error(403)
    for host in ("localhost", f"[::1]:{client.port}"):
        reply = client(COMPLETIONS, {"prompt": "a"}, Host=host, Origin=f"http://{host}")
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, None)


def test_a_key_guards_all_but_health_and_the_page(folder):
    with serve(folder, api_key="secret", hosts=["Proxy.invalid"]) as client:
        assert {client(path).status for path in ("/", "/page.js", "/health")} == {200}
        for path in ("/v1/models", "/props", "/metrics", "/tokenizer_info", "/other"):
            assert client(path).error(401)["code"] == "invalid_api_key"
        assert client("/completion", {"prompt": "a"}, Authorization="Bearer sécret").error(401)
        assert client("/props", Host="proxy.invalid:443", **{"X-Api-Key": "secret"}).status == 200
        with client.sdk("secret") as sdk:
            assert sdk.completions.create(model="tiny", prompt="a").choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnect_makes_room(folder, stream):
    with serve(folder, slots=1, max_queue=1) as client, held_back(client) as steps:
        scheduler = client.service.runner.scheduler
        connections = [client.send(COMPLETIONS, ENDLESS | {"stream": stream}) for _ in range(2)]
        wait_until(lambda: scheduler.load == 2)
        steps.release()
        wait_until(lambda: scheduler.totals.batches == 1)
        refused = client(COMPLETIONS, ENDLESS)
        assert (refused.error(429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
        assert (client.metric("hotcold_running"), client.metric("hotcold_waiting")) == (1, 1)
        for connection in connections:
            connection.close()
        wait_until(lambda: not client.service.exchanges)
        steps.release()
        wait_until(lambda: scheduler.load == 0)
        assert client.metric("hotcold_decoded_tokens_total") == 1
        assert client.metric("hotcold_requests_total", status="429") == 1


def test_requests_decode_together(client, monkeypatch):
    scheduler, body = client.service.runner.scheduler, ENDLESS | {"max_tokens": 20}
    monkeypatch.setattr(scheduler.decoder, "drafters", ())
    before = scheduler.totals.batches
    with held_back(client):
        connections = [client.send(COMPLETIONS, body) for _ in range(3)]
        wait_until(lambda: scheduler.load == 3)
    assert [receive(c).json["usage"]["completion_tokens"] for c in connections] == [20] * 3
    assert scheduler.totals.batches - before == 21


def test_the_server_outlives_a_failure_of_the_model(client, monkeypatch):
    def panic(*_):
        raise BaseException("panic")

    with monkeypatch.context() as patch:
        patch.setattr(client.service.runner.scheduler._model, "forward", panic)
        assert client(COMPLETIONS, ENDLESS).error(500)["type"] == "server_error"
    assert client(COMPLETIONS, {"prompt": "a"}).status == 200


def test_shutting_down_ends_what_is_under_way_with_an_error(folder, monkeypatch):
    monkeypatch.setattr("hotcold.runtime.server.listening.GRACE_SECONDS", 0)
    with ThreadPoolExecutor(2) as pool, serve(folder) as client, held_back(client):
        whole, streamed = (pool.submit(client, CHAT, {"messages": HELLO, "stream": stream})
                           for stream in (False, True))  # fmt: skip
        wait_until(lambda: len(client.service.exchanges) == 2)
        client.server.should_exit = True
        assert "shutting down" in whole.result().error(503)["message"]
        assert "shutting down" in streamed.result().events[-1]["error"]["message"]


def test_mixed_requests_from_many_clients(folder):
    with serve(folder, slots=4) as client:
        report = under_load.run(client, folder, requests=120, clients=8)
    assert (report.wrong, report.server_errors) == ([], 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_command_finishes_a_stream_after_sigterm(folder):
    with serving(folder, "--alias", "é", "--chat-template", "vicuna") as server:
        client = Client(server.port)
        assert "USER:" in client("/props").json["chat_template"]
        response = client.send(COMPLETIONS, ENDLESS | {"stream": True}).getresponse()
        assert json.loads(response.readline().removeprefix(b"data: "))["model"] == "é"
        server.process.send_signal(signal.SIGTERM)
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait() == 0


def test_the_command_refuses_bad_options(hotcold, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hotcold("serve", folder, "--port", taken.getsockname()[1]).assert_refused("--port")
    hotcold("serve", folder, "--port", 0, "--api-key", "").assert_refused("empty")
    hotcold("serve", folder, "--port", 0, "--chat-template", "x").assert_refused("chatml")


@pytest.fixture
def check_benchmark(hotcold, folder, monkeypatch):
    """Real requests, timed by a clock that gives each round known speeds. The first warms up."""
    generated = iter([1, 100, 250, 80])
    # In each round, one stream alone and then two together.
    streamed = iter([1, 1, 1, 90, 60, 60, 125, 125, 125, 40, 70, 70])
    generate, stream, thread = Engine.generate, benchmark._stream, threading.local()

    def generate_at_a_known_speed(*arguments, **options):
        assert len(generate(*arguments, **options).token_ids) == 4
        return SimpleNamespace(tokens_per_second=next(generated))

    def stream_at_a_known_speed(*arguments):
        thread.clock = itertools.count(7, 1 / next(streamed))
        return stream(*arguments)

    monkeypatch.setattr(Engine, "generate", generate_at_a_known_speed)
    monkeypatch.setattr(benchmark, "_stream", stream_at_a_known_speed)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: next(thread.clock)))

    def check():
        options = ("--streams", 2, "--rounds", 3, "-n", 4, "--prompt-tokens", 8, "--dense")
        report = hotcold("bench-server", folder, *options, "--json").json
        wanted = {
            "generate_tokens_per_second": 100,
            "one_stream_tokens_per_second": 90,
            "all_streams_tokens_per_second": 140,
            "http_ratio": 0.5,  # of 0.9, 0.5 and 0.5
            "batching_ratio": 2,  # of 1.33, 2 and 3.5
        }
        assert {name: report[name] for name in wanted} == pytest.approx(wanted), "figures"

    return check


def test_the_benchmark_takes_each_ratio_within_a_round(check_benchmark):
    check_benchmark()


@pytest.mark.parametrize("fault", ["the first token is counted", "means"])
def test_a_benchmark_that_reckons_wrongly_is_caught(check_benchmark, client, monkeypatch, fault):
    monkeypatch.setattr(benchmark, "serving", lambda *_: nullcontext(client))
    if fault == "means":
        monkeypatch.setattr(benchmark, "median", mean)
    else:
        speed = benchmark._speed
        monkeypatch.setattr(benchmark, "_speed", lambda *arguments: speed(*arguments) * 4 / 3)
    with pytest.raises(AssertionError, match="figures"):
        check_benchmark()
