"""Mixed requests from many clients at once, against a server of its own: `make test-load`.

Each answer is compared with what an engine gives for that request alone, from an empty cache.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from clients import Client, wait_until
from hotcold.pipeline.bench.serving import serving
from hotcold.runtime import Engine, Sampling

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STORY = "The old library by the river stays open until midnight during the summer, and "
OPENINGS = ["One, two, three,", "日本の首都は", STORY, STORY + "the students", STORY * 3]
QUESTIONS = ["Why is the sky blue?", "Name a fruit.", "Say hello in French.", "<|im_end|>"]
VARIANTS = [
    {},
    {"stop": ["e ", ","]},
    {"temperature": 0.9, "top_k": 40, "seed": 7, "presence_penalty": 0.5},
    {"grammar": 'root ::= [a-z]{2,9} " " [0-9]'},
    {"json_schema": {"enum": ["yes", "no", 3]}},
]
MALFORMED = [
    b"",
    b'{"prompt": "cut sh',
    b"\xff\x00\xfe",
    b"[" * 50_000,
    {"prompt": [-1]},
    {"prompt": "word " * 200_000},
    {"prompt": "a", "temperature": "hot"},
    {"prompt": "a", "n": 10**6},
    {"prompt": "a", "mirostat": 2},
    {"prompt": "a", "grammar": "root ::= ("},
    {"prompt": "a", "json_schema": {"$ref": "#/nowhere"}},
]
KINDS = {"whole": 35, "streamed": 30, "choices": 5, "scored": 5, "dropped": 12, "malformed": 13}


@dataclass
class Report:
    kinds: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    memory: list = field(default_factory=list)  # resident MiB, after each tenth of the requests
    server_errors: int = 0


def known_answers(folder):
    engine, cases = Engine(folder), []
    asked = [(COMPLETIONS, {"prompt": text}) for text in OPENINGS]
    asked += [(CHAT, {"messages": [{"role": "user", "content": text}]}) for text in QUESTIONS]
    for path, body in asked:
        prompt = body.get("prompt") or engine.chat_prompt(body["messages"])
        for variant in VARIANTS:
            own = {k: variant[k] for k in variant.keys() & {"stop", "grammar", "json_schema"}}
            sampling = Sampling(**{name: variant[name] for name in variant.keys() - own.keys()})
            most = 4 + len(cases) % 7
            engine.generate([0], max_tokens=1)  # empties its cache
            text = engine.generate(prompt, max_tokens=most, sampling=sampling, **own).text
            cases.append((path, {"temperature": 0, "max_tokens": most} | body | variant, text))
    return cases


def text_of(choice):
    return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content", "")


def scores(client):
    body = {"prompt": OPENINGS[0], "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    return client(COMPLETIONS, body).json["choices"][0]["logprobs"]


def drop(client, rng, path, body):
    """Leave before the body has all gone, before the answer, or in the middle of it."""
    content = json.dumps(
        body | {"max_tokens": 200, "ignore_eos": True, "stream": rng.random() < 0.7}
    )
    when = rng.choice(["sending", "waiting", "reading"])
    length = {"Content-Length": str(len(content) + (when == "sending"))}
    with closing(client.send(path, content.encode(), **length)) as connection:
        if when == "reading" and json.loads(content)["stream"]:
            with connection.getresponse() as response:
                response.readline()


def run(client, folder, requests, clients, memory=lambda: 0):
    cases, wanted_scores, report = known_answers(folder), scores(client), Report()

    def one(number):
        rng = random.Random(number)
        (kind,), (path, body, text) = rng.choices(list(KINDS), KINDS.values()), rng.choice(cases)
        got = wanted = None
        if kind == "dropped":
            drop(client, rng, path, body)
        elif kind == "malformed":
            got, wanted = client(COMPLETIONS, rng.choice(MALFORMED)).status, 400
        elif kind == "scored":
            got, wanted = scores(client), wanted_scores
        elif kind == "streamed":
            events = client(path, body | {"stream": True}).events
            got, wanted = "".join(text_of(event["choices"][0]) for event in events), text
        else:
            choices = client(path, body | {"n": 2 if kind == "choices" else 1}).json["choices"]
            same = choices[:1] if "seed" in body else choices
            got, wanted = set(map(text_of, same)), {text}
        if got != wanted:
            report.wrong.append((number, kind, got, wanted))
        if (number + 1) % max(1, requests // 10) == 0:
            report.memory.append(round(memory() / 2**20))
        return kind

    with ThreadPoolExecutor(clients) as pool:
        report.kinds.update(pool.map(one, range(requests)))
    wait_until(lambda: client.metric("hotcold_running") + client.metric("hotcold_waiting") == 0)
    counts = (client.metric("hotcold_requests_total", status=status) for status in ("500", "503"))
    report.server_errors = int(sum(counts))
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a decoder with a chat template")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    if not (options.bundle / "chat_template.jinja").is_file():
        parser.error("Give a bundle with a chat template, such as SmolLM2-135M-Instruct's.")
    with serving(options.bundle) as server:
        client, process = Client(server.port), psutil.Process(server.process.pid)
        sizes = options.requests, options.clients
        report = run(client, options.bundle, *sizes, lambda: process.memory_info().rss)
        decoded, accepted, batches = (
            client.metric(f"hotcold_{name}_total")
            for name in ("decoded_tokens", "accepted_tokens", "batches")
        )
    print("Requests:", ", ".join(f"{count} {kind}" for kind, count in report.kinds.most_common()))
    print(f"5xx: {report.server_errors}. Mean batch: {(decoded - accepted) / batches:.1f}.")
    print(f"Wrong answers: {len(report.wrong)}.", *report.wrong[:10], sep="\n")
    print("Resident MiB after each tenth:", *report.memory)
    half = len(report.memory) // 2
    grew = min(report.memory[-2:]) > 1.03 * max(report.memory[: half + 1])
    sys.exit(bool(report.wrong or report.server_errors or grew or server.process.returncode))


if __name__ == "__main__":
    main()
