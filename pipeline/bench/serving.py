"""What HTTP costs one stream, and what batching gains for several."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from ...runtime.bundle.reader import Bundle
from ...runtime.engine import Engine
from ...runtime.generate.sampling import BANNED, Sampling
from ...runtime.jit.target import choose_threads
from ...runtime.loading.placements import Devices
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import track
from .workload import Lengths, text_workload


@dataclass(frozen=True)
class Served:
    process: subprocess.Popen[str]
    port: int  # on 127.0.0.1


@contextmanager
def serving(bundle: Path, *options: object) -> Iterator[Served]:
    """`hotcold serve` in a process of its own, on a free port."""
    command = [sys.executable, "-m", "hotcold.cli", "serve", bundle, "--port", 0, *options]
    environment = {name: text for name, text in os.environ.items() if name != "HOTCOLD_API_KEY"}
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as log,
        subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=log,
            encoding="utf-8",
            env=environment,
        ) as process,
    ):
        try:
            assert process.stdout
            if not (ready := process.stdout.readline()):
                log.seek(0)
                raise HotcoldError(f"The server did not start. {log.read().strip()[-300:]}")
            yield Served(process, int(ready.rpartition(":")[2]))
        finally:
            process.terminate()


def bench_server(
    folder: Path,
    *,
    streams: int,
    prompt_tokens: int,
    tokens: int,
    rounds: int,
    dense: bool,
    threads: int | None,
) -> dict[str, Any]:
    """On the CPU. The three cases take turns, and each ratio is taken within a round."""
    bundle, context = Bundle(folder), prompt_tokens + tokens
    # A text that may not end soon repeats itself, and drafts would flatter every figure.
    devices = Devices(device="cpu")
    engine = Engine(folder, threads=threads, context=context, devices=devices, speculate="off")
    workload = text_workload(bundle, None, Lengths(0, streams * prompt_tokens, 1))
    text = workload.source or workload.prompt
    prompts = [text[i * prompt_tokens : (i + 1) * prompt_tokens] for i in range(streams)]
    endless = Sampling(logit_bias=dict.fromkeys(bundle.tokenizer.settings.end_tokens, BANNED))
    options = ["--device", "cpu", "-c", context, "--slots", streams, "-t", choose_threads(threads)]
    options += ["--speculate", "off"]

    measured = []
    with serving(folder, *options, *["--dense"] * dense) as server:
        for _ in track(range(rounds + 1), "Measuring"):
            alone = engine.generate(prompts[0], max_tokens=tokens, sampling=endless, dense=dense)
            one, many = (_speed(server.port, some, tokens) for some in (prompts[:1], prompts))
            measured.append((alone.tokens_per_second, one, many))
    del measured[0]  # it warms up, and leaves the prompts in the slots: only decoding is timed
    alone_speed, one_speed, many_speed = map(median, zip(*measured, strict=True))
    return {
        "model": bundle.manifest.model,
        "weights": bundle.manifest.weights,
        "dense": dense,
        "threads": choose_threads(threads),
        "streams": streams,
        "prompt_tokens": prompt_tokens,
        "decoded_tokens": tokens,
        "rounds": rounds,
        "generate_tokens_per_second": alone_speed,
        "one_stream_tokens_per_second": one_speed,
        "all_streams_tokens_per_second": many_speed,
        "http_ratio": median(one / alone for alone, one, _ in measured),
        "batching_ratio": median(many / one for _, one, many in measured),
    }


def _speed(port: int, prompts: list[list[int]], tokens: int) -> float:
    """In total, as the clients see it: from the first token of any to the last of all."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        firsts, lasts = zip(*pool.map(partial(_stream, port, tokens), prompts), strict=True)
    return len(prompts) * (tokens - 1) / (max(lasts) - min(firsts))


def _stream(port: int, tokens: int, prompt: list[int]) -> tuple[float, float]:
    """When its first and last tokens came. This route sends an event for every token."""
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/completion", json.dumps(body | {"stream": True}))
        lines = connection.getresponse()
        times = [time.perf_counter() for line in lines if b'"stop":false' in line]
    if len(times) != tokens:
        raise HotcoldError(f"The server sent {len(times)} of {tokens} tokens. Try `hotcold serve`.")
    return times[0], times[-1]
