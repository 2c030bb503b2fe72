"""Measures the rates in a hardware profile, with the runtime's own blocks on random weights."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from ...runtime.backends.cpu.backend import CpuBackend
from ...runtime.backends.gpu import driver
from ...runtime.backends.gpu.hybrid import HybridBackend
from ...runtime.jit.target import choose_threads
from ...runtime.loading.checking import allowed_paths
from ...runtime.loading.gpus import gpus_at_hand
from ...runtime.model.backend import Backend
from ...runtime.model.batch import Batch
from ...runtime.model.blocks import CHUNK, AttentionSpec, FeedForwardSpec, NormSpec, RotarySpec
from ...runtime.model.cache import Cache
from ...runtime.model.formats import encode
from ...runtime.model.spec import LayerSpec, ModelSpec
from ...runtime.model.weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, Norm
from ...runtime.placement.budget import find_hardware
from ...runtime.placement.gpu_memory import SLACK, scratch_bytes
from ...runtime.system.disk_speed import disk_speed
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ...runtime.system.progress import notify
from ...solver.cost import Choice, Cut
from ...solver.hardware import DEFAULT_PROFILE, MIB, PROFILES, Hardware

SHAPE = (4096, 14336, 6)  # width, neurons and layers: 600 MB, far more than any cache
_RUNS = 8  # of streamed weights, so that their copies overlap as in a prompt
_REPEATS = 9
_LAZY_BYTES = 32 * MIB  # for what the driver loads only on first use


def check_output(path: Path | None) -> None:
    if path and user_path(path).exists():
        try:
            find_hardware(str(path))
        except HotcoldError:
            raise HotcoldError(f"{path} is not a hardware profile. Name a new file.") from None


def measure_machine(threads: int | None) -> Hardware:
    (width, neurons, layers), threads = SHAPE, choose_threads(threads)
    notify("Measuring. Keep the machine otherwise idle.")
    ffns = [_random_ffn(width, neurons) for _ in range(layers)]
    size, cpu = (
        sum(ffn.dense_bytes for ffn in ffns),
        CpuBackend(_spec(width, neurons), CHUNK, threads),
    )
    small = CpuBackend(_spec(64, 64), CHUNK, threads)
    profile = replace(
        PROFILES[DEFAULT_PROFILE],
        name=f"measured CPU, with {DEFAULT_PROFILE} figures for the GPU",
        vram_bytes=0,
        cpu_bytes_per_second=size / _seconds(_runner(cpu, ffns, width, 1)),
        cpu_multiplies_per_second=3
        * width
        * neurons
        * 48
        / _seconds(_runner(cpu, ffns[:1], width, 48)),
        layer_seconds=_empty_layer_seconds(small),
    )
    try:
        profile = replace(profile, disk=disk_speed(afresh=True))
    except HotcoldError as reason:
        notify(f"The disk was not measured. {reason}")
    try:
        in_use = vram_in_use()
        card = driver.find_cards([0])[0]
        context_bytes = vram_in_use() - in_use
        _usable_paths()
    except driver.CudaUnavailable as reason:
        notify(f"The GPU's figures are {DEFAULT_PROFILE}'s, not measured. {reason}")
        return profile

    hybrid = _all_on_gpu(cpu, size + layers * (4 * width + SLACK), profile)
    work, hidden, gate = hybrid.workspaces[0], np.ones((1, width), np.float32), ffns[0].gate
    rows = min(neurons, work.uploader.run_rows(gate.matrix))
    token = _batch(Cache({}, CHUNK), 1)

    def transfer() -> None:
        for _ in range(_RUNS):
            work.uploader.stream(gate.matrix, slice(0, rows))
        work.gpu.synchronize()

    def round_trip() -> None:
        work.bus.upload(token, hidden)
        work.bus.start_download(token)
        work.bus.finish_download()

    return replace(
        profile,
        name=f"measured {card.name}",
        vram_bytes=card.total_bytes,
        reserve_bytes=context_bytes + _LAZY_BYTES if context_bytes > 0 else profile.reserve_bytes,
        gpu_layer_seconds=_empty_layer_seconds(_all_on_gpu(small, _LAZY_BYTES, profile)),
        gpu_bytes_per_second=size / _seconds(_runner(hybrid, ffns, width, 1)),
        transfer_bytes_per_second=_RUNS * rows * gate.matrix.row_bytes / _seconds(transfer),
        sync_seconds=_seconds(round_trip, repeats=101),
    )


def vram_in_use() -> int:
    """On all cards, asked from outside so that no context is made. Zero if that fails."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        return MIB * sum(map(int, subprocess.check_output(command, timeout=20).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0


def _usable_paths() -> frozenset[str]:
    """On the first GPU, as in a run. Raises CudaUnavailable if that fails its check."""
    return gpus_at_hand((1,), None).verdicts[0].fast & allowed_paths()


def _all_on_gpu(cpu: CpuBackend, weight_bytes: int, hardware: Hardware) -> HybridBackend:
    neurons = cpu.spec.ffns[0].neurons
    choice = Choice(True, Cut(neurons, neurons))
    return HybridBackend(
        cpu, [choice], {0: weight_bytes + scratch_bytes(cpu.spec, CHUNK)}, hardware, _usable_paths()
    )


def _seconds(action: Callable[[], None], repeats: int = _REPEATS) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def _spec(width: int, neurons: int) -> ModelSpec:
    norm, rotary = NormSpec(kind="rms", epsilon=1e-5), RotarySpec(size=8)
    blocks = (
        AttentionSpec(
            hidden=width, norm=norm, heads=8, kv_heads=8, head_size=8, scale=1.0, rotary=rotary
        ),
        FeedForwardSpec(hidden=width, norm=norm, neurons=neurons, activation="relu", gated=True),
    )
    return ModelSpec(
        vocabulary=1,
        hidden=width,
        max_context=CHUNK,
        tied_head=True,
        final_norm=norm,
        decoder=(LayerSpec(blocks=blocks),),
    )


def _random_linear(rows: int, width: int) -> Linear:
    some = encode(np.random.default_rng(0).standard_normal((64, width)) / width, "q4_0")
    return Linear(Matrix(np.resize(some, (rows, some.shape[1])), "q4_0", width))


def _random_ffn(width: int, neurons: int) -> FeedForwardWeights:
    gate, up, down = (_random_linear(neurons, width) for _ in range(3))
    (spec,) = _spec(width, neurons).ffns
    return FeedForwardWeights(spec, Norm(spec.norm, np.ones(width, np.float32)), gate, up, down)


def _batch(cache: Cache, tokens: int) -> Batch:
    return Batch.prefill(cache, [0] * tokens) if tokens > 1 else Batch.decode({cache: [0]}, True)


def _runner(
    backend: Backend, ffns: list[FeedForwardWeights], width: int, tokens: int
) -> Callable[[], None]:
    blocks = [backend.device(0).feed_forward(ffn) for ffn in ffns]
    hidden = np.random.default_rng(0).standard_normal((tokens, width))
    batch = _batch(Cache({}, CHUNK), tokens)

    def run() -> None:
        backend.load(batch, hidden)
        for block in blocks:
            block.compute(batch)
        backend.synchronize()

    return run


def _empty_layer_seconds(backend: Backend, layers: int = 16) -> float:
    """A layer so small that only its fixed costs show."""
    device, ffn, (spec,) = backend.device(0), _random_ffn(64, 64), _spec(64, 64).attentions
    weights = AttentionWeights(spec, ffn.norm, _random_linear(192, 64), _random_linear(64, 64))
    attention, block = device.attention(weights), device.feed_forward(ffn)
    batch = _batch(Cache({weights.name: (spec, attention.new_state())}, CHUNK), 1)

    def token() -> None:
        backend.load(batch, np.ones((1, 64)))
        for _ in range(layers):
            attention.attend(batch)
            block.compute(batch)
        backend.synchronize()

    return _seconds(token, repeats=21) / layers
