"""Clients that hang up, fall silent, send too much or never read."""

import json
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from clients import Client, held_back, receive, serve, wait_until
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.server import connections, listening, models, service, visits

SHORT = {"prompt": "a", "n_predict": 2}
ENDLESS = {"prompt": "a", "n_predict": 200, "ignore_eos": True}
POST = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def folder(prepared):
    return prepared("llama-relu").bundle


@pytest.fixture
def client(folder):
    with serve(folder, slots=1, max_queue=5) as client:
        yield client


@pytest.fixture
def connect(client):
    with ExitStack() as stack:

        def connect(sent=b""):
            raw = stack.enter_context(socket.socket())
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            raw.settimeout(120)
            raw.connect(("127.0.0.1", client.port))
            raw.sendall(sent)
            return raw

        yield connect


def is_closed(raw):
    with suppress(ConnectionError):
        return raw.recv(1) == b""
    return True


def under_way(client):
    return client.server._visits._visits.copy()


def stall_grammars(client, monkeypatch):
    """Compiling lasts until it is cancelled. Returns the grammars that were begun."""
    begun, compile_it = [], client.service.runner.constraint

    def constraint(gbnf, schema, cancelled):
        begun.append(gbnf)
        assert cancelled.wait(120)
        return compile_it(gbnf, schema, cancelled)

    monkeypatch.setattr(client.service.runner, "constraint", constraint)
    return begun


def test_grammars_of_clients_that_have_gone_are_not_compiled(client, monkeypatch):
    begun = stall_grammars(client, monkeypatch)
    sent = [client.send("/completion", SHORT | {"grammar": f'root ::= "{i}"'}) for i in range(6)]
    wait_until(lambda: client.service._preparing == 6 and begun)
    assert client("/completion", SHORT).error(429)
    first = sent.pop(int(begun[0][-2]))
    for connection in sent:
        connection.close()
    wait_until(lambda: len(under_way(client)) == 1)
    assert len(client("/completion", SHORT | {"prompt": ["a"] * 5}).json) == 5
    first.close()
    wait_until(lambda: not under_way(client))
    monkeypatch.undo()
    assert client("/completion", SHORT | {"grammar": 'root ::= "b"'}).json["content"] == "b"
    assert len(begun) == 1
    assert client.metric("hotcold_requests_total", status="499") == 6


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": "some words " * 20_000}),
        ("/completion", {"prompt": ["a", "b", "c"]}),
        ("/v1/completions", {"prompt": ["a", "b", "c"]}),
    ],
)
def test_tokenising_stops_when_its_client_goes(client, monkeypatch, path, body):
    tokenizer, calls, go_on = client.service.runner.tokenizer, [], threading.Event()
    encode = tokenizer.encode
    assert client("/completion", SHORT).status == 200  # the tokenizer has then probed itself

    def slowly(text, *more, **named):
        calls.append(text)
        go_on.wait(120)
        return encode(text, *more, **named)

    monkeypatch.setattr(tokenizer, "encode", slowly)
    with closing(client.send(path, body)), closing(client.send(path, body)):
        wait_until(lambda: calls and len(under_way(client)) == 2)
    wait_until(lambda: not under_way(client))
    go_on.set()
    last = {"content": "z", "prompt": "z", "n_predict": 1, "unknown": body}  # in the same queue
    assert client(path, last).status == 200
    assert calls[1:] == ["z"]


def test_a_place_is_free_before_the_models_next_step(client, connect):
    scheduler = client.service.runner.scheduler
    body = json.dumps(ENDLESS | {"prompt": ["a"] * 6}).encode()
    with held_back(client):
        raw = connect(POST % len(body) + body)
        wait_until(lambda: scheduler.load == 6)
        raw.sendall(b"GET /health HTTP/1.1\r\n" * 5000)  # the hang-up comes behind these
        raw.close()
        wait_until(lambda: not client.service.exchanges)
        waiting = client.send("/completion", SHORT | {"prompt": ["b"] * 6, "n_predict": 1})
        wait_until(lambda: scheduler.load == 12)
    assert len(receive(waiting).json) == 6
    assert scheduler.totals.decoded_tokens == 0


def test_shutting_down_is_a_503_in_every_queue(client, connect, monkeypatch):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 0)
    stall_grammars(client, monkeypatch)
    sent = [client.send("/completion", SHORT | {"grammar": f'root ::= "{i}"'}) for i in range(3)]
    sent.append(client.send("/tokenize", b"{", **{"Content-Length": "9"}))
    connect(b"GET /hea")
    wait_until(lambda: len(under_way(client)) == 4)
    client.server.should_exit = True
    assert all("shutting down" in receive(one).error(503)["message"] for one in sent)


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHo", POST % 9 + b"{"])
def test_connections_that_wait_give_way(client, connect, sent):
    client.server._connections.most = 8
    with held_back(client):
        answered = client.send("/completion", SHORT)
        wait_until(lambda: client.service.exchanges)
        idle = [connect(sent) for _ in range(30)]
        assert client("/health").status == 200
        assert is_closed(idle[0])
        assert len(client.server._connections.open) <= 8
    assert receive(answered).status == 200


def test_requests_under_way_leave_connections_for_health(client):
    client.server._connections.most = 4
    with held_back(client):
        sent = [client.send("/completion", SHORT) for _ in range(3)]
        wait_until(lambda: len(client.service.exchanges) == 3)
        assert client("/completion", SHORT).error(429)["code"] == "server_busy"
        assert client("/health").status == 200
    assert {receive(one).status for one in sent} == {200}


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on files")
@pytest.mark.parametrize(("soft", "hard", "most"), [(1024, 1024, 512), (256, 9999, 1000)])
def test_connections_fit_the_limit_on_files(monkeypatch, soft, hard, most):
    limits = [(soft, hard)]
    monkeypatch.setattr("resource.getrlimit", lambda _: limits[-1])
    monkeypatch.setattr("resource.setrlimit", lambda _, new: limits.append(new))
    assert connections.Connections().most == most
    assert limits[-1] == (2 * most, hard)


def test_slow_heads_and_bodies_time_out(client, connect, monkeypatch):
    late = client.send("/completion", b"{", **{"Content-Length": "9"})
    with held_back(client):
        answered = client.send("/completion", SHORT)
        wait_until(lambda: client.service.exchanges and len(under_way(client)) == 2)
        idle = [connect(), connect(b"GET /hea")]
        with monkeypatch.context() as patch:
            patch.setattr(connections, "HEAD_SECONDS", 0)
            patch.setattr(visits, "BODY_SECONDS", 0)
            assert all(map(is_closed, idle))
            assert receive(late).error(408)
    assert receive(answered).status == 200


def test_headers_are_bounded(client):
    assert client("/health", Cookie="a" * 30_000).status == 200
    assert client("/health", **{f"H{i}": "a" for i in range(201)}).error(431)
    assert client("/health", Cookie="a" * 66_000).status in (400, 431)


def test_unfinished_bodies_share_a_budget_and_give_way(client, monkeypatch):
    monkeypatch.setattr(visits, "MOST_HELD", 350_000)
    length = {"Content-Length": "100001"}
    sent = [client.send("/tokenize", b" " * 100_000, **length) for _ in range(8)]
    wait_until(lambda: client.metric("hotcold_requests_total", status="429") == 5)
    wait_until(lambda: sum(len(visit.body) for visit in under_way(client)) == 300_000)
    for visit in under_way(client):
        visit.heard -= 1000
    monkeypatch.setattr(visits, "_SILENT_SECONDS", 100)
    assert client("/completion", SHORT | {"unknown": " " * 300_000}).status == 200
    assert {receive(one).error(429)["code"] for one in sent} == {"server_busy"}


@pytest.mark.parametrize(("limit", "left"), [("MOST_UNREAD", 1), ("UNREAD_SECONDS", 0)])
def test_replies_that_nobody_reads_are_dropped(client, connect, monkeypatch, limit, left):
    def unread():
        return sum(one.unread > 0 for one in client.server._connections.open.copy())

    client.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = json.dumps({"content": "a 1," * 20_000, "with_pieces": True}).encode()
    for _ in range(3):
        connect(POST.replace(b"completion", b"tokenize") % len(body) + body)
    wait_until(lambda: unread() == 3)
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 1000)
    monkeypatch.setattr(connections, limit, 0)
    wait_until(lambda: unread() == left)


def test_log_probabilities_that_wait_are_bounded(client, monkeypatch):
    monkeypatch.setattr(models, "MOST_SCORES", 100)
    with held_back(client) as steps:
        connection = client.send("/completion", ENDLESS | {"n_probs": 20})
        steps.release(5)
        assert receive(connection).error()["param"] == "logprobs"
    assert client("/completion", ENDLESS).status == 200


def test_all_is_a_503_while_the_model_loads(folder):
    with listening.listen("127.0.0.1", 0) as listener:
        server, client = listening.Server(None, listener), Client(listener.getsockname()[1])
        with server.in_background():
            for path, body in (("/health", None), ("/props", None), ("/completion", SHORT)):
                assert "loading" in client(path, body).error(503)["message"]
            runner = Runner(folder, threads=1)
            loaded = service.Service(runner, runner.chat_format(None, {}), "tiny", 1, False)
            server.open(models.OneModel(loaded))
            assert client("/health").json == {"status": "ok"}


def test_a_load_that_fails_ends_the_command(hotcold, tmp_path):
    hotcold("serve", tmp_path, "--port", 0).assert_refused(str(tmp_path))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the write")
def test_a_changed_bundle_is_a_503_and_ends_the_command(hotcold, bundle, monkeypatch):
    replies, opened, path = [], listening.Server.open, bundle / "shared.safetensors"

    def ask(server, one):
        opened(server, one)
        service = one.service
        client = Client(server._listener.getsockname()[1], service)
        with held_back(client):
            sent = client.send("/completion", SHORT)
            wait_until(lambda: service.exchanges)
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        replies.append(receive(sent))

    monkeypatch.setattr(listening.Server, "open", ask)
    result = hotcold("serve", bundle, "--port", 0, "-t", 1)
    message = replies[0].error(503)["message"]
    assert f"{path} was written over" in message
    assert result.status == 1
    assert result.err.endswith(f"hotcold: {message}\n")
