"""The steps that measure. Each times the plain path too, and compares the two paths' logits."""

import os
import time
from dataclasses import dataclass, replace
from statistics import median
from unittest import mock

import msgspec
import numpy as np
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.runtime import Devices
from hotcold.runtime.backends.gpu import driver, rates
from hotcold.runtime.loading import building
from hotcold.runtime.loading.checking import PATHS_VARIABLE
from hotcold.runtime.loading.gpus import gpus_at_hand
from hotcold.runtime.loading.trials import PLAIN, difference
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.placement.budget import show_size
from hotcold.runtime.placement.layout import stored_bytes
from hotcold.runtime.system.files import write_json
from hotcold.solver.cost import total_cost, vram_by_gpu, whole_on
from hotcold.solver.hardware import MIB

from .step import Skipped

WEIGHTS, STREAMS = "q4_0", 4
PATHS = {"fast": "", "plain": PLAIN}
_MOST_DIFFERENCE = 0.03  # between the paths' logits, over their length


@dataclass(frozen=True)
class Sizes:
    shape: str
    short: int  # positions before decoding
    long: int
    prompt: int
    warming: int  # decoded tokens that are not timed, since graphs are captured in them
    timed: int
    prompts: int
    copied_bytes: int
    matrix_side: int

    def context(self, positions):
        return positions + self.warming + self.timed + 2


REAL = Sizes("7b", 128, 8000, 512, 8, 64, 5, 2**30, 8192)
TINY = Sizes("tiny", 3, 9, 12, 2, 1, 1, MIB, 32)


class Bench:
    """The synthetic model, loaded as a user's would be."""

    def __init__(self, step):
        self.step, self.sizes = step, TINY if step.rehearsal else REAL
        self.bundle = synthetic_bundle(step.folder / "models", self.sizes.shape, WEIGHTS, None)
        gpus = gpus_at_hand((1,), None)
        self.hardware, self.free, self.profile = gpus.hardware, gpus.free[0], None
        if step.rehearsal:  # so that a tiny model is worth placing as a large one is
            free = dict.fromkeys(("sync_seconds", "gpu_layer_seconds", "reserve_bytes"), 0)
            self.hardware = msgspec.structs.replace(self.hardware, **free)
            write_json(path := step.folder / "models/hardware.json", self.hardware)
            self.profile = str(path)
        self.random = np.random.default_rng(0)
        step.note(model=self.bundle.manifest.model, weights=WEIGHTS)
        step.note(fast_paths=sorted(gpus.verdicts[0].fast))

    def budget(self, context, slots, half):
        """For all of it, or for the KV cache, the buffers and half of the dense model."""
        spec = self.bundle.spec
        problem = self.bundle.layout.problem(WEIGHTS, context, slots, self.hardware)
        if not half:
            return total_cost(problem, [whole_on(s, True) for s in problem.steps]).vram_bytes + MIB
        size = sum(stored_bytes(part, spec.tensors(part), WEIGHTS) for part in spec.parts)
        return problem.gpu_overhead + slots * spec.state_bytes(context) + size // 2

    def load(self, path, context, slots=1, half=False, objective=None):
        driver.release_memory(0)
        if (budget := self.budget(context, slots, half)) > self.free:
            raise Skipped(f"It needs {show_size(budget)} of free VRAM.")
        devices = Devices(device="cuda", vram_budget=f"{budget}B", hardware=self.profile)
        devices = replace(devices, objective=objective or ("time" if half else "layers"))
        with mock.patch.dict(os.environ, {PATHS_VARIABLE: PATHS[path]}):
            loaded = building.load(self.bundle, context, None, devices, slots)
        neurons = [ffn.neurons for ffn in self.bundle.spec.ffns]
        assert loaded.placement and loaded.placement.uses_gpu, loaded.notice
        assert half or loaded.placement.gpu_neurons == neurons, "not all of it is on the card"
        self.random = np.random.default_rng(0)  # so that each path is given the same tokens
        return loaded

    def tokens(self, count):
        """Random ones, since a model that chose its own would repeat itself."""
        return self.random.integers(3, self.bundle.spec.vocabulary, count).tolist()

    def filled(self, model, positions):
        model.prefill(cache := model.new_cache(), self.tokens(positions))
        return cache

    def step_seconds(self, model, caches, dense=False):
        """For one more token of each, from the token to its logits in RAM."""

        def decode():
            model.forward(Batch.decode({cache: self.tokens(1) for cache in caches}, dense))

        lengths = [cache.length for cache in caches]
        seconds = typical_seconds(decode, self.sizes.warming, self.sizes.timed)
        for cache, length in zip(caches, lengths, strict=True):
            cache.truncate(length)
        return seconds

    def dense_logits(self, model, caches):
        """Dense, since a neuron that is selected on one path alone would blur a comparison."""
        return model.forward(Batch.decode({cache: [3] for cache in caches}, dense=True)).copy()

    def compare(self, name, fast, plain):
        error = difference(fast, plain)
        self.step.note(**{name: round(error, 5) if np.isfinite(error) else None})
        self.step.require(error < _MOST_DIFFERENCE, f"the paths' logits differ by {error:.0%}")


def typical_seconds(action, warming, timed):
    times = []
    for _ in range(warming + timed):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times[warming:])


def on_each_path(measure):
    """One after the other, so that only one model is on the card."""
    return [measure(path) for path in PATHS]


def bytes_read(bench, model, cache):
    """For a sparse token: the rows that were truly selected, and the keys and values."""
    read, length = [], cache.length

    def counting(operation, batch):
        operation.run(batch)
        read.append(operation.read(batch))

    for token in bench.tokens(bench.sizes.warming):
        model.decode(cache, token, intercept=counting)
    cache.truncate(length)
    return sum(read) / bench.sizes.warming


def decode(step):
    bench = Bench(step)
    copying = rates.copy_bandwidth(0, min(bench.sizes.copied_bytes, bench.free // 4))
    step.speeds(copy_bytes_per_second=copying)
    for name, positions in (("short", bench.sizes.short), ("long", bench.sizes.long)):

        def measure(path, name=name, positions=positions):
            model = bench.load(path, bench.sizes.context(positions)).model
            cache = bench.filled(model, positions)
            seconds, read = bench.step_seconds(model, [cache]), bytes_read(bench, model, cache)
            figures = {"tokens_per_second": 1 / seconds, "share_of_copy": read / seconds / copying}
            figures["dense_tokens_per_second"] = 1 / bench.step_seconds(model, [cache], dense=True)
            step.note(**{f"{name}_context": positions, f"{name}_bytes_per_token": round(read)})
            step.speeds(**{f"{name}_{path}_{key}": value for key, value in figures.items()})
            return figures["share_of_copy"], bench.dense_logits(model, [cache])

        (share, fast), (_, plain) = on_each_path(measure)
        bench.compare(f"{name}_logits_difference", fast, plain)
        step.target(f"{name}_share_of_copy_bandwidth", share, 0.6)


def prefill(step):
    bench = Bench(step)
    sizes, spec = bench.sizes, bench.bundle.spec
    peak = rates.half_product_rate(0, sizes.matrix_side)
    # The head takes only the last token, and attention's own products are not counted.
    shapes = (shape for part in spec.decoder_parts for shape in spec.tensors(part).values())
    multiplies = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    step.note(prompt_tokens=sizes.prompt, multiplies_per_token=multiplies)
    step.speeds(float16_multiplies_per_second=peak)

    def measure(path):
        model = bench.load(path, sizes.prompt).model
        cache, tokens, logits = model.new_cache(), bench.tokens(sizes.prompt), []

        def run():
            cache.truncate(0)
            logits[:] = [model.prefill(cache, tokens).copy()]

        speed = sizes.prompt / typical_seconds(run, 1, sizes.prompts)
        step.speeds(**{f"{path}_tokens_per_second": speed})
        return speed, np.array(logits)

    (speed, fast), (_, plain) = on_each_path(measure)
    bench.compare("logits_difference", fast, plain)
    step.target("share_of_float16_rate", speed * multiplies / peak, 0.4)


def streams(step):
    bench = Bench(step)

    def measure(path):
        model = bench.load(path, bench.sizes.context(bench.sizes.short), STREAMS).model
        caches = [bench.filled(model, bench.sizes.short) for _ in range(STREAMS)]
        one, four = (len(own) / bench.step_seconds(model, own) for own in (caches[:1], caches))
        step.speeds(
            **{f"{path}_one_tokens_per_second": one, f"{path}_four_tokens_per_second": four}
        )
        return four / one, bench.dense_logits(model, caches)

    (gain, fast), (_, plain) = on_each_path(measure)
    bench.compare("logits_difference", fast, plain)
    step.target("four_streams_over_one", gain, 2.2)


def split(step):
    bench = Bench(step)
    sizes, context = bench.sizes, bench.sizes.context(bench.sizes.prompt)
    step.note(vram_budget=bench.budget(context, 1, half=True))

    def measure(path, dense=False):
        model = bench.load(path, context, half=True, objective="layers" if dense else "time").model
        cache, tokens = bench.filled(model, sizes.prompt), bench.tokens(sizes.prompt)

        def run():
            cache.truncate(0)
            model.prefill(cache, tokens)

        prompts = sizes.prompt / typical_seconds(run, 0, 1)
        cache.truncate(sizes.short)
        speed, name = 1 / bench.step_seconds(model, [cache], dense), "dense" if dense else path
        step.speeds(**{f"{name}_tokens_per_second": speed})
        step.speeds(**{f"{name}_prefill_tokens_per_second": prompts})
        return speed, bench.dense_logits(model, [cache])

    (speed, fast), (_, plain) = on_each_path(measure)
    bench.compare("logits_difference", fast, plain)
    step.target("sparse_over_dense_by_layers", speed / measure("fast", dense=True)[0], 4)


def memory(step):
    """As the driver counts it, so that graphs and kernels that load late are included."""
    bench = Bench(step)
    sizes, runtime = bench.sizes, driver.load().cupy.cuda.runtime
    driver.release_memory(0)
    before = runtime.memGetInfo()[0]
    step.note(context_bytes=step.context_bytes or None)

    def measure(path, half):
        loaded = bench.load(path, sizes.context(sizes.long), 2, half)
        model, placement, free = loaded.model, loaded.placement, []
        caches = [bench.filled(model, length) for length in (sizes.long, sizes.short)]
        for own, dense in ((caches[:1], False), (caches, False), (caches, True)):
            free.append(runtime.memGetInfo()[0])
            bench.step_seconds(model, own, dense)
        taken = before - min(*free, runtime.memGetInfo()[0]) + step.context_bytes
        (planned,) = vram_by_gpu(
            bench.bundle.layout.problem_of(placement), placement.choices
        ).values()
        name = f"{'half' if half else 'whole'}_{path}"
        step.note(**{name: {"allocated_bytes": taken, "planned_bytes": planned}})
        if taken > planned:
            step.missed.append(f"{name} takes {show_size(taken - planned)} more than its plan")

    for half in (False, True):
        for path in PATHS:
            measure(path, half)
