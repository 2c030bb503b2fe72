"""Serving the store: which model answers, which is unloaded, and what waits for it."""

import json
import re
import shutil
import sys
import threading
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace

import ollama
import pytest
from clients import Client, held_back, receive, serve_store, wait_until
from dictated import anthropic_sdk
from hotcold.runtime import Devices, Engine
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.server import exchange, listening
from hotcold.runtime.server.loader import Loader

COMPLETIONS = "/v1/completions"
ASKED = {"prompt": "The", "max_tokens": 6, "temperature": 0}
LOADER = Loader(threads=1, slots=1, max_queue=2)


@pytest.fixture
def folder(prepared, empty_store):
    folder = prepared("llama-relu").bundle
    for name in "abc":
        store.add(name, folder)
    return folder


@pytest.fixture
def room_for(folder):
    def serving(count, **settings):
        budget = int(count * LOADER.least_ram(Bundle(folder)))
        loader = replace(LOADER, devices=Devices(ram_budget=f"{budget}B"), **settings)
        return serve_store(loader)

    return serving


def ask(client, model):
    return client(COMPLETIONS, ASKED | {"model": model})


def loaded(client):
    return {service.name: service for service in client.models.loaded}


def waiting(client):
    return sum(len(load.claims) for load in list(client.models._loads.values()))


@contextmanager
def in_use(client, name):
    """Yields the connection of a request that cannot finish until the end."""
    assert ask(client, name).status == 200
    with held_back(replace(client, service=loaded(client)[name])):
        connection = client.send(COMPLETIONS, ASKED | {"model": name})
        wait_until(lambda: loaded(client)[name].exchanges)
        yield connection


@pytest.fixture
def slow_loading(monkeypatch):
    """The names whose loading has begun, and the event that lets it go on."""
    begun, go_on, load = [], threading.Event(), Loader.load

    def slowly(loader, name, folder):
        begun.append(name)
        assert go_on.wait(120)
        return load(loader, name, folder)

    monkeypatch.setattr(Loader, "load", slowly)
    yield begun, go_on
    go_on.set()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps what is in use")
def test_the_named_model_answers_and_a_new_bundle_takes_its_place(folder, prepared):
    other = prepared("opt").bundle
    texts = [Engine(one).generate("The", max_tokens=6).text for one in (folder, other)]
    assert texts[0] != texts[1]
    with serve_store(replace(LOADER, context=10**6)) as client:
        assert [card["id"] for card in client("/v1/models").json["data"]] == ["a", "b", "c"]
        assert not loaded(client)
        assert ask(client, None).error()["param"] == "model"
        store.add("b", other)
        for name, text in zip(("a", "B:latest", None), (*texts, texts[1]), strict=True):
            assert ask(client, name).json["choices"][0]["text"] == text
        assert client("/props?model=a").json["model_alias"] == "a"
        assert client("/tokenize", {"content": "A", "model": "b"}).json["count"]

        old = weakref.ref(loaded(client)["a"])
        store.add("a", other)
        store.remove("b")
        assert ask(client, "a").json["choices"][0]["text"] == texts[1]
        assert ask(client, "b").error(404)["code"] == "model_not_found"
        wait_until(lambda: old() is None and list(loaded(client)) == ["a"])


def test_only_stored_names_are_found(room_for, folder):
    with room_for(1) as client:
        for name in (str(folder), str(store.find("a").folder), "../models/a", "owner/repo", "\0"):
            assert "a, b, c" in ask(client, name).error(404)["message"]
        assert not loaded(client)


def test_a_model_is_described_under_each_spelling_of_its_name(room_for):
    with room_for(1) as client:
        assert {client(f"/v1/models/{name}").json["id"] for name in ("A", "a:latest")} == {"a"}


def test_a_broken_body_is_named_as_such_and_loads_nothing(room_for):
    with room_for(1) as client:
        for path in (COMPLETIONS, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            answer = client(path, b'{"model": "a", ')
            assert answer.status == 400 and "not a JSON object" in answer.text
        assert not loaded(client)


def test_the_model_unused_for_longest_makes_room(room_for):
    with room_for(2) as client:
        assert ask(client, "a").status == ask(client, "b").status == 200
        assert client(COMPLETIONS, ASKED | {"model": "b", "grammar": 'root ::= "a"'}).status == 200
        bundle = loaded(client)["b"].runner.bundle
        weights, tokenizer, bundle = weakref.ref(bundle), weakref.ref(bundle.tokenizer), None
        assert ask(client, "a").status == 200
        tokens = client.metric("hotcold_decoded_tokens_total")
        assert ask(client, "c").status == 200
        assert loaded(client).keys() == {"a", "c"}
        assert weights() is tokenizer() is None
        assert sum(one.ram for one in client.models.residents.values()) <= client.models.budget
        assert client.metric("hotcold_decoded_tokens_total") > tokens


def test_idle_prompts_give_way_to_another_model(room_for):
    with room_for(2.5) as client:
        assert ask(client, "a").status == 200
        alone = loaded(client)["a"].runner.idle_prompts.limit
        assert ask(client, "b").status == 200
        limits = [service.runner.idle_prompts.limit for service in loaded(client).values()]
        assert len(limits) == 2 and 0 < min(limits) <= max(limits) < alone
        models = sum(one.ram for one in client.models.residents.values())
        assert models + sum(limits) <= client.models.budget


def test_a_model_in_use_stays_and_then_takes_its_turn(room_for, slow_loading):
    begun, go_on = slow_loading
    go_on.set()
    with room_for(1) as client:
        with in_use(client, "a") as first:
            connections = [first]
            for count, name in enumerate("bab", 1):
                connections.append(client.send(COMPLETIONS, ASKED | {"model": name}))
                wait_until(lambda count=count: waiting(client) == count)
                wait_until(lambda: client.models._in_the_way)
            assert ask(client, "c").error(429)["code"] == "queue_full"
            assert list(loaded(client)) == ["a"]
        assert [receive(one).json["model"] for one in connections] == list("abab")
        assert begun == list("aba")


def test_a_client_that_leaves_costs_no_model_its_place(room_for):
    with room_for(1) as client:
        with in_use(client, "a") as first:
            service = loaded(client)["a"]
            for path, body in ((COMPLETIONS, ASKED | {"model": "b"}), ("/props?model=b", None)):
                with closing(client.send(path, body)):
                    wait_until(lambda: client.models._in_the_way)
                wait_until(lambda: not client.models._loads)
        assert receive(first).status == ask(client, "a").status == 200
        assert loaded(client) == {"a": service}


def test_loading_keeps_streams_alive_and_a_failure_ends_them(room_for, slow_loading, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.01)
    begun, go_on = slow_loading
    with room_for(2) as client:
        streams = [
            client.send(COMPLETIONS, ASKED | {"model": "a", "stream": True} | more).getresponse()
            for more in ({}, {"n": 0})
        ]
        assert [stream.readline() for stream in streams] == [b":\n"] * 2
        assert client("/health").status == 200
        go_on.set()
        good, bad = (stream.read() for stream in streams)
        assert good.endswith(b"data: [DONE]\n\n")
        assert json.loads(bad.partition(b"data: ")[2])["error"]["param"] == "n"
        assert begun == ["a"]


def test_the_sdks_read_streams_that_began_before_their_model(room_for, slow_loading, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.01)
    chat = {"model": "a", "messages": [{"role": "user", "content": "Hi"}]}
    with (
        room_for(1) as client,
        client.sdk().responses.stream(model="a", input="Hi", max_output_tokens=2) as response,
        anthropic_sdk(client).messages.stream(**chat, max_tokens=2) as message,
        ollama.Client(client.url, trust_env=False) as sdk,
    ):
        lines = sdk.chat(**chat, options={"num_predict": 2}, stream=True)
        assert (next(lines).done, loaded(client)) == (False, {})
        slow_loading[1].set()
        events = [event.type for event in response]
        assert (events[0], events.count("response.created")) == ("response.created", 1)
        assert events[-1] in ("response.completed", "response.incomplete")
        assert message.get_final_message().usage.output_tokens == list(lines)[-1].eval_count == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the write")
def test_a_damaged_model_harms_no_other(room_for):
    with room_for(2) as client:
        (store.find("c").folder / "shared.safetensors").unlink()
        assert "shared.safetensors" in ask(client, "c").error(500)["message"]
        path = store.find("a").folder / "shared.safetensors"
        with in_use(client, "a") as connection:
            path.write_bytes(b"")
        assert "cut short" in receive(connection).error(503)["message"]
        wait_until(lambda: not loaded(client))
        shutil.copy(store.find("b").folder / path.name, path)
        assert ask(client, "a").status == ask(client, "b").status == 200


def test_a_model_on_a_gpu_has_it_alone(folder, emulate):
    emulate(2**33)
    with serve_store(replace(LOADER, devices=Devices(device="cuda", vram_budget="2GiB"))) as client:
        assert ask(client, "a").status == 200
        backend = weakref.ref(loaded(client)["a"].runner.scheduler._model.backend)
        assert ask(client, "b").status == 200
        (running,) = client("/api/ps").json["models"]
        assert (running["name"], running["size_vram"] > 0, backend()) == ("b:latest", True, None)


def test_the_command_serves_the_store(hotcold, folder, monkeypatch):
    replies, opened = [], listening.Server.open

    def ask_and_stop(server, models):
        opened(server, models)
        client = Client(server._listener.getsockname()[1])
        replies.append(client(COMPLETIONS, ASKED | {"model": "c"}, Origin="https://page.invalid"))
        server.should_exit = True

    monkeypatch.setattr(listening.Server, "open", ask_and_stop)
    result = hotcold("serve", "--port", 0, "-t", 1, "--allow-origin", "https://Page.invalid:443/")
    assert re.fullmatch(r"Serving the store at http://127.0.0.1:\d+\n", result.out)
    assert (result.status, replies[0].json["model"]) == (0, "c")
    assert "a, b, c" in result.err


@pytest.mark.parametrize(
    "option",
    [
        ("--alias", "x"),
        ("--ram-budget", "much"),
        ("--device", "tpu"),
        ("-c", 0),
        ("--chat-template", "chatlm"),
    ],
)
def test_bad_options_are_refused_before_any_request(hotcold, option):
    name, value = option
    hotcold("serve", "--port", 0, *option).assert_refused(name if value == "x" else str(value))
