"""A server on a thread of the tests' own process, and plain ways to call one."""

import gc
import http.client
import json
import re
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.server.listening import Server, listen
from hotcold.runtime.server.models import Models, OneModel
from hotcold.runtime.server.service import Service
from hotcold.runtime.server.stored_models import StoredModels
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.text)

    @property
    def events(self):
        assert self.headers["content-type"].startswith("text/event-stream"), self.text
        events = re.findall(r"^data: (.*)", self.text, re.MULTILINE)
        return [json.loads(event) for event in events if event != "[DONE]"]

    def error(self, status=400):
        assert self.status == status, self.text
        error = json.loads(self.text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert "\n" not in error["message"]
        return error


@dataclass
class Client:
    port: int
    service: Service | None = None
    server: Server | None = None
    models: Models | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def sdk(self, api_key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=direct)

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, with its reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def __call__(self, path, body=None, **headers):
        return receive(self.send(path, body, **headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def wait_until(condition):
    deadline = time.monotonic() + 120  # only so that a fault does not hang the tests
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve(
    bundle, slots=3, max_queue=16, template=None, api_key=None, hosts=(), context=None, devices=None
):
    runner = Runner(bundle, threads=1, context=context, devices=devices, slots=slots)
    service = Service(runner, runner.chat_format(template, {}), "tiny", max_queue, dense=False)
    with serve_models(OneModel(service), api_key, hosts) as client:
        client.service = service
        yield client


@contextmanager
def serve_models(models, api_key=None, hosts=(), origins=()):
    with listen("127.0.0.1", 0) as listener:
        server = Server(models, listener, api_key, hosts, origins)
        with server.in_background():
            yield Client(listener.getsockname()[1], None, server, models)


@contextmanager
def serve_store(loader):
    gc.freeze()  # or each unloading would look through all of torch
    try:
        with serve_models(StoredModels(loader)) as client:
            yield client
    finally:
        gc.unfreeze()


@contextmanager
def held_back(client):
    """The model takes a step only for each `release()` of what this yields, until the end."""
    scheduler, permits, over = client.service.runner.scheduler, threading.Semaphore(0), False
    step = scheduler.step

    def step_when_allowed():
        if not over:
            permits.acquire()
        step()

    scheduler.step = step_when_allowed
    try:
        yield permits
    finally:
        over = True
        del scheduler.step
        permits.release()
