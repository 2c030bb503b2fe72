"""Keys, limits, keep-alive and cancelling, on Responses and on Messages."""

import json
from contextlib import closing

import anthropic
import openai
import pytest
from clients import held_back, receive, wait_until
from dictated import anthropic_sdk, serve_dictated
from hotcold.runtime.server import exchange, listening, visits

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    RESPONSES: {"model": "any", "input": "Hi"},
    MESSAGES: {"model": "any", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]},
}
COUNTING = {RESPONSES: f"{RESPONSES}/input_tokens", MESSAGES: f"{MESSAGES}/count_tokens"}
KEY, STREAM = {"x-api-key": "secret"}, {"stream": True}

pytestmark = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_dictated(tmp_path_factory, slots=1, max_queue=0, api_key="secret") as client:
        yield client


def error_type(path, reply, status):
    """If the error has its API's shape."""
    if path == RESPONSES:
        return reply.error(status)["type"]
    body = json.loads(reply.text)
    assert (reply.status, body.keys(), body["type"]) == (status, {"type", "error"}, "error")
    assert body["error"].keys() == {"type", "message"}
    return body["error"]["type"]


def stream(client, path, key="secret"):
    if path == RESPONSES:
        return client.sdk(key).responses.stream(**BODIES[path])
    return anthropic_sdk(client, auth_token=key).messages.stream(**BODIES[path])


def test_a_key_is_needed(client, path):
    for route in (path, COUNTING[path]):
        assert error_type(path, client(route, BODIES[path]), 401) == "authentication_error"
        assert client(route, BODIES[path], **KEY).status == 200
    wrong = stream(client, path, "wrong")
    with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)), wrong:
        pass


def test_refusals_before_the_route_have_its_shape(client, path, monkeypatch):
    body, its_own = BODIES[path], path == MESSAGES
    assert error_type(path, client(path, body, Origin="null", **KEY), 403) == "permission_error"
    assert error_type(path, client(path, b"[", **KEY), 400) == "invalid_request_error"
    missing = error_type(path, client(f"{path}/a", body, **KEY), 404)
    assert missing == ("not_found_error" if its_own else "invalid_request_error")
    monkeypatch.setattr(visits, "LARGEST_BODY", 10)
    large = error_type(path, client(path, body, **KEY), 413)
    assert large == ("request_too_large" if its_own else "invalid_request_error")


@pytest.mark.parametrize("fields", [{}, STREAM])
def test_a_full_queue_has_room_once_a_client_hangs_up(client, path, fields):
    body, scheduler = BODIES[path] | fields, client.service.runner.scheduler
    decoded = scheduler.totals.decoded_tokens
    with held_back(client):
        with closing(client.send(path, body, **KEY)):
            wait_until(lambda: client.service.exchanges)
            assert error_type(path, client(path, body, **KEY), 429) == "rate_limit_error"
        wait_until(lambda: not client.service.exchanges and not scheduler.wanted)
    wait_until(lambda: not scheduler.load)
    assert scheduler.totals.decoded_tokens == decoded
    assert client(path, body, **KEY).status == 200


def test_a_silent_stream_is_kept_alive_by_events(client, path, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.01)
    sign = b"event: response.in_progress\n" if path == RESPONSES else b"event: ping\n"
    with held_back(client), closing(client.send(path, BODIES[path] | STREAM, **KEY)) as connection:
        signs = (line for line in connection.getresponse() if line == sign)
        assert [next(signs) for _ in range(3)]
    wait_until(lambda: not client.service.exchanges)
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 1e-4)  # then they come anywhere
    with stream(client, path) as events:
        if path == RESPONSES:
            assert events.get_final_response().output_text == client.says
        else:
            assert events.get_final_text() == client.says


def test_a_failure_in_a_stream_is_raised_by_the_sdk(client, path, monkeypatch):
    monkeypatch.setattr(client, "says", None)  # which breaks the sampler
    raised = pytest.raises((openai.APIError, anthropic.APIError), match="The server failed")
    with raised, stream(client, path) as events:
        events.until_done()


def test_shutting_down_ends_a_stream_in_its_own_words(tmp_path_factory, path, monkeypatch):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 0)
    with serve_dictated(tmp_path_factory) as client, held_back(client):
        connection = client.send(path, BODIES[path] | STREAM)
        wait_until(lambda: client.service.exchanges)
        client.server.should_exit = True
        first, *_, last = receive(connection).events
    if path == RESPONSES:
        assert (last["type"], last["response"]["id"]) == (
            "response.failed",
            first["response"]["id"],
        )
        assert last["response"]["error"]["code"] == "server_error"
    else:
        assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
