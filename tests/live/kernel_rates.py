"""The CPU kernels alone, on synthetic weights, for docs/measurements.md: `make bench-kernels`.

Within a table the cases take turns, and each figure is the median of the rounds.
"""

import mmap
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import torch
from hotcold.predictors import fixed_point
from hotcold.runtime.backends.cpu.combining import scratch_floats
from hotcold.runtime.backends.cpu.kernels import kernel
from hotcold.runtime.backends.cpu.linear import PROMPT_ROWS
from hotcold.runtime.backends.cpu.records import address_of, aligned_zeros
from hotcold.runtime.backends.cpu.workspace import as_input
from hotcold.runtime.jit.native import WORDS
from hotcold.runtime.model.blocks import CHUNK
from hotcold.runtime.model.formats import GROUP, blocks_in, encode, row_bytes

ROUNDS, THREADS, WIDTH, NEURONS, MAPPED_BYTES = 15, 2, 2048, 8192, 384 * 10**6
rng = np.random.default_rng(0)


def run(name, format, *arguments):
    words = [address_of(each) if isinstance(each, np.ndarray) else each for each in arguments]
    kernel(name, format).run(*words, *[0] * (WORDS - len(words)))


class Rows:
    """Some rows of a matrix, with one thread's buffers for multiplying them."""

    def __init__(self, matrix, format, width, listed, tokens=1):
        self.format, self.width, self.tokens = format, width, tokens
        self.matrix = matrix, matrix.strides[0], blocks_in(width)
        self.listed = listed.astype(np.int32)
        self.bytes = len(listed) * matrix.strides[0]
        self.inputs = aligned_zeros(tokens, as_input(width) + 16)
        self.inputs[:, :width] = rng.normal(size=(tokens, width))
        for row in self.inputs:
            run("pack_input", "f16", row, blocks_in(width))
        self.factors = rng.normal(size=(tokens, len(listed) + 16)).astype(np.float32)
        self.outputs = aligned_zeros(tokens, max(width, len(listed)) + 16)
        self.scratch = aligned_zeros(1, scratch_floats(tokens))

    def dot(self, step=None):
        inputs = self.inputs, self.inputs.strides[0], self.tokens
        outputs = self.outputs, self.outputs.strides[0]
        for rows in self.listed.reshape(-1, step or len(self.listed)):
            run("dot", self.format, *self.matrix, rows, len(rows), *inputs, *outputs)

    def add(self):
        rows = *self.matrix, self.listed, len(self.listed)
        run("add", self.format, *rows, self.factors, self.outputs)

    def combine(self):
        rows = *self.matrix, self.listed, len(self.listed)
        factors = self.factors, self.factors.strides[0], self.tokens
        outputs = self.outputs, self.outputs.strides[0], self.scratch
        for group in range(self.width // GROUP):
            run("combine", self.format, *rows, group, *factors, *outputs)


def random_matrix(rows, width, format):
    some = encode(rng.normal(size=(64, width)).astype(np.float32), format)
    return np.tile(some, (rows // len(some), 1))


def race(title, cases):
    """A case is an amount of work, and a function for each thread that does its part."""
    rates = defaultdict(list)
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS + 1):
            for name, (amount, parts) in cases.items():
                start = time.perf_counter()
                list(pool.map(lambda part: part(), parts))
                rates[name].append(amount / (time.perf_counter() - start) / 1e9)
    print(f"\n{title}")
    for name, (_warm_up, *found) in rates.items():
        print(f"  {name}: {median(found):.1f} ({min(found):.1f}-{max(found):.1f})", flush=True)


def formats_in_cache():
    cases = {}
    for format in "q4_0", "nl4", "q3", "nl3", "nl2":
        rows = Rows(random_matrix(128, WIDTH, format), format, WIDTH, np.arange(2**17) % 128)
        cases[f"{format} products"] = rows.bytes, [rows.dot]
        cases[f"{format} weighted sum"] = rows.bytes, [rows.add]
    race(f"GB/s on one thread, of rows of {WIDTH:,} weights in its cache", cases)


def scattered_rows(format, width):
    size, cases = row_bytes(width, format), {}
    with tempfile.TemporaryFile() as file:
        random_matrix(MAPPED_BYTES // size, width, format).tofile(file)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    matrix = np.frombuffer(mapped, np.uint8).reshape(-1, size)
    for title, method in ("products", Rows.dot), ("weighted sum", Rows.add):
        for share in 1, 0.7, 0.4, 0.1:
            wanted = np.flatnonzero(rng.random(len(matrix)) < share)
            parts = [Rows(matrix, format, width, own) for own in np.array_split(wanted, THREADS)]
            cases[f"{title}, {share:.0%}"] = len(wanted) * size, [partial(method, p) for p in parts]
    race(f"GB/s on {THREADS} threads, of the wanted {format} rows of {size:,} bytes", cases)


def prompts():
    matrix, every = random_matrix(NEURONS, WIDTH, "q4_0"), np.arange(NEURONS)
    parts = [Rows(matrix, "q4_0", WIDTH, every, CHUNK) for _ in range(THREADS)]
    products = THREADS * CHUNK * NEURONS * WIDTH
    cases = {
        "gate, up and attention": (products, [partial(p.dot, PROMPT_ROWS) for p in parts]),
        "down": (products, [p.combine for p in parts]),
    }
    race(f"Billions of multiplications a second on {THREADS} threads, for a q4_0 prompt", cases)


def preparing():
    torch.set_num_threads(1)
    x, weight = torch.randn(2048, WIDTH), torch.randn(NEURONS, WIDTH)
    products = len(x) * weight.numel()
    cases = {
        "16-bit integers": (products, [partial(fixed_point.multiply, x, weight)]),
        "torch's float32": (products, [partial(torch.mm, x, weight.T)]),
    }
    race("Billions of multiplications a second on one thread, for preparing", cases)


if __name__ == "__main__":
    formats_in_cache()
    for format, width in ("q4_0", 1024), ("q4_0", 2048), ("q8_0", 1024), ("q3", 2048):
        scattered_rows(format, width)
    prompts()
    preparing()
