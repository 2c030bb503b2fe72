"""What holds on every API, each in its own words: keys, origins, limits and cancelling."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import pytest
from clients import held_back, receive, serve_models, wait_until
from hotcold.runtime import HotcoldError
from hotcold.runtime.server import exchange, visits
from hotcold.runtime.server.loader import Loader
from hotcold.runtime.server.models import OneModel
from hotcold.runtime.server.origins import as_origin
from hotcold.runtime.server.wire import Refusal

PAGE = "https://page.invalid"
KEY = {"Authorization": "Bearer secret"}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def openais(error):
    assert error.keys() == {"error"}
    return error["error"]["message"]


def anthropics(error):
    assert (error["type"], error["error"].keys()) == ("error", {"type", "message"})
    return error["error"]["message"]


def ollamas(error):
    assert isinstance(error["error"], str)
    return error["error"]


@dataclass
class Api:
    path: str
    body: dict
    message_in: Callable[[dict], str]
    alive: bytes  # what only its keep-alive has
    last_words: Callable[[dict], str] | None = None  # of a stream, if they have another shape

    def refusal(self, reply, status):
        assert reply.status == status, reply.text
        return self.message_in(json.loads(reply.text))


APIS = [
    Api("/v1/chat/completions", CHAT, openais, b":\n"),
    Api(
        "/v1/responses",
        {"model": "tiny", "input": "Hi", "max_output_tokens": 2},
        openais,
        b"event: response.in_progress\n",
        lambda event: event["response"]["error"]["message"],
    ),
    Api("/v1/messages", CHAT, anthropics, b"event: ping\n"),
    Api("/api/chat", CHAT | {"options": {"num_predict": 2}}, ollamas, b'""},"done":false}\n'),
]
each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)


@pytest.fixture(scope="module")
def client(prepared):
    service = Loader(threads=1, slots=1, max_queue=0).load("tiny", prepared("llama-relu").bundle)
    with serve_models(OneModel(service), "secret", origins=[PAGE]) as client:
        client.service = service
        yield client


@pytest.fixture(autouse=True)
def at_rest(client):
    """Or a step for the test before could take up a request that is meant to be held back."""
    scheduler = client.service.runner.scheduler
    wait_until(lambda: not (client.service.exchanges or scheduler.waiting or scheduler.running))


@each_api
def test_refusals_have_the_apis_shape(client, api, monkeypatch):
    assert "key" in api.refusal(client(api.path, api.body), 401)
    assert "key" in api.refusal(client(api.path, api.body, **{"X-Api-Key": "wrong"}), 401)
    assert "Host" in api.refusal(client(api.path, api.body, Host="other.invalid", **KEY), 403)
    assert "origin" in api.refusal(client(api.path, api.body, Origin=PAGE + ":1", **KEY), 403)
    assert "no POST" in api.refusal(client(api.path + "/nothing", {}, **KEY), 404)
    assert "no GET" in api.refusal(client(api.path, **KEY), 405)
    assert "JSON" in api.refusal(client(api.path, b"[", **KEY), 400)
    monkeypatch.setattr(visits, "LARGEST_BODY", 10)
    assert "larger" in api.refusal(client(api.path, api.body, **KEY), 413)


@each_api
def test_either_header_may_have_the_key(client, api):
    for headers in (KEY, {"X-Api-Key": "secret", "Authorization": "Bearer anothers"}):
        assert client(api.path, api.body, **headers).status == 200


@each_api
def test_a_full_queue_refuses_until_a_client_leaves(client, api):
    with held_back(client):
        with closing(client.send(api.path, api.body | {"stream": True}, **KEY)):
            wait_until(lambda: client.service.exchanges)
            (generation,) = client.service.runner.scheduler.waiting
            assert "full" in api.refusal(client(api.path, api.body, **KEY), 429)
        wait_until(lambda: generation.cancelled)
        second = client.send(api.path, api.body, **KEY)
        wait_until(lambda: client.service.exchanges)
    assert receive(second).status == 200


@each_api
def test_a_silent_stream_is_kept_alive_and_can_end_in_an_error(client, api, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.005)
    with held_back(client):
        stream = client.send(api.path, api.body | {"stream": True}, **KEY).getresponse()
        for _ in range(3):
            assert any(line.endswith(api.alive) for line in stream)
        wait_until(lambda: client.service.exchanges)
        (one,) = client.service.exchanges
        one._loop.call_soon_threadsafe(one.visit.end, Refusal("Cut short.", 503))
        last = json.loads(stream.read().strip().splitlines()[-1].removeprefix(b"data: "))
    assert (api.last_words or api.message_in)(last) == "Cut short."


def test_only_a_named_page_is_admitted(client):
    def preflight(origin):
        asks = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asks["Access-Control-Request-Headers"] = "x-api-key, content-type"
        return client("/v1/messages", method="OPTIONS", **asks)

    allowed = preflight(PAGE)
    assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "x-api-key" in allowed.headers["access-control-allow-headers"]
    for headers, status in ((KEY, 200), ({}, 401)):  # it still needs the key, and is told so
        reply = client("/api/tags", Origin=PAGE, **headers)
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, PAGE)
    for origin in (PAGE + ".other.invalid", PAGE.replace("https", "http"), "null"):
        refused = preflight(origin)
        assert (refused.status, refused.headers["access-control-allow-origin"]) == (403, None)
    assert client("/props?model=tiny", **KEY, **{"Sec-Fetch-Site": "cross-site"}).error(403)


def test_an_origin_is_written_as_browsers_do():
    assert as_origin("HTTP://Localhost:80/") == "http://localhost"
    for origin in ("https://localhost:80", "http://[::1]:3000", "chrome-extension://abc"):
        assert as_origin(origin) == origin
    for wrong in ("*", "null", "localhost:3000", "http://*.a", "http://a/b", "http://a:b", ""):
        with pytest.raises(HotcoldError, match="origin"):
            as_origin(wrong)
