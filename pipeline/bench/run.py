"""The benchmark: engines take turns, round after round, and the medians are reported."""

import platform
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import psutil

from ...data.sources import checked_sources
from ...runtime.architecture import Architecture
from ...runtime.bundle import Bundle
from ...runtime.choosing import Chooser, Devices
from ...runtime.cpu.target import KERNELS, choose_threads
from ...runtime.disk.speed import disk_speed
from ...runtime.errors import HotcoldError
from ...runtime.files import cache_root
from ...runtime.manifest import Weights
from ...runtime.memory import PROCESS_BYTES, ram_at_hand
from ...runtime.placement import kv_bytes, stored_bytes
from ...runtime.planning import parse_size, show_size
from ...runtime.progress import notify, progress
from ..estimates import SCORED_TOKENS
from ..solving import check_weights
from .bandwidth import BUFFER_BYTES, Bandwidth
from .engine import Job, Timing
from .quality import Exam, set_exams
from .worker import ENGINES, Worker
from .workload import Lengths, Workload, random_workload, text_workload

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint

OWN_ENGINES = ("hotcold", "hotcold-dense")
_RANDOM = "hotcold-random"  # joins them when some neurons are on the disk
_OWN_FORMAT = "llama.cpp:"  # as in llama.cpp:Q4_K_M
_SETTLE_SECONDS = 0.2  # for the last engine's threads to stop spinning


def bench(
    bundle: Path | None,
    *,
    synthetic: str | None = None,
    weights: str | None = None,
    layers: int | None = None,
    data: Sequence[str] = (),
    reference: str | None = None,
    scored: int = SCORED_TOKENS,
    peers: Sequence[str] = (),
    powerinfer: Path | None = None,
    lengths: Lengths,
    rounds: int = 5,
    threads: int | None = None,
    devices: Devices,
) -> dict[str, Any]:
    if (bundle is None) == (synthetic is None):
        raise HotcoldError("Give either a bundle or --synthetic 7b.")
    if (bundle and (weights or layers)) or (synthetic and data):
        raise HotcoldError("--weights and --layers go with --synthetic, and --data with a bundle.")
    if reference and not data:
        raise HotcoldError("--reference scores a bundle on text. Give a bundle, and --data.")
    data = checked_sources(data)
    peers = list(dict.fromkeys([*peers, *["powerinfer"] * bool(powerinfer)]))
    _check_peers(peers, powerinfer, synthetic, weights, reference)
    ram = None if devices.ram_budget is None else parse_size(devices.ram_budget, "RAM budget")
    if ram is not None and peers:
        raise HotcoldError("The peers cannot be held to a RAM budget. Leave out one or the other.")
    folder, threads = cache_root() / "bench", choose_threads(threads)
    if bundle:
        opened = Bundle(bundle)
        _check_size(opened.architecture, opened.manifest.weights, lengths, peers, ram)
        workload = text_workload(opened, data[0] if data else None, lengths)
    else:
        from .synthetic import shape_architecture, synthetic_bundle  # imports torch

        shape, format = str(synthetic).lower(), check_weights(weights) or "q4_0"
        if format == "mixed":
            raise HotcoldError("Mixed weights need calibration. Choose f16, q8_0 or q4_0.")
        planned = shape_architecture(shape, layers)
        if planned.experts and "powerinfer" in peers:
            raise HotcoldError(
                "PowerInfer's `main` runs no experts. Compare with --peer llama.cpp."
            )
        _check_size(planned, format, lengths, peers, ram)
        opened = synthetic_bundle(folder, shape, format, layers)
        workload = random_workload(opened.architecture.vocabulary, lengths)

    if synthetic or reference or "llama.cpp" in peers:
        notify(f"Synthetic weights, peers' files and reference logits are kept in {folder}.")
    checkpoint, exams = None, []
    if reference:
        from ..float_reference import open_reference  # imports torch

        checkpoint = open_reference(reference, opened.manifest)
        exams = set_exams(folder, opened, checkpoint, data, scored)
    if ram is None:  # not the budget that it was solved for, since the peers have none
        devices = replace(devices, ram_budget=f"{psutil.virtual_memory().total}B")
    binary = powerinfer and powerinfer.resolve()
    jobs = {
        name: Job(
            opened.folder,
            workload,
            threads,
            _peer_file(folder, opened, checkpoint, name),
            binary,
            devices,
        )
        for name in [*OWN_ENGINES, *peers]
    }
    if ram is not None:
        jobs |= _random_job(folder, opened, jobs["hotcold"])
    # Engines that do not fit side by side finish one after another.
    apart = ram is not None and len(jobs) * (ram + PROCESS_BYTES) > ram_at_hand()
    results, bandwidth = _take_turns(jobs, workload, exams, rounds, threads, apart)
    model = opened.architecture
    caches = model.layers * (1 + model.has_encoder)
    return {
        "model": opened.manifest.model,
        "synthetic": bool(synthetic),
        "weights": opened.manifest.weights,
        "processor": _processor_name(),
        "kernels": KERNELS,
        "threads": threads,
        "rounds": rounds,
        "depth": len(workload.earlier),
        "prompt_tokens": workload.prefilled,
        "decoded_tokens": len(workload.decoded),
        "bundle_bytes": opened.bytes,
        "kv_cache_bytes": caches * kv_bytes(model, workload.context),
        "read_bytes_per_second": bandwidth,
        "results": results,
    }


def _random_job(folder: Path, bundle: Bundle, job: Job) -> dict[str, Job]:
    """None if it all fits in RAM, or needs a GPU to fit at all."""
    chooser = Chooser(bundle, job.workload.context, 1, job.devices)
    if chooser.fits_in_ram:
        return {}
    if not chooser.budget.hardware.disk:
        disk_speed(afresh=True)
    try:
        placement = chooser.without_gpu()
    except HotcoldError:
        return {}
    from .shuffled import shuffled_bundle  # imports torch

    assert placement
    return {_RANDOM: replace(job, bundle=shuffled_bundle(folder, bundle, placement))}


def _check_peers(
    peers: list[str],
    powerinfer: Path | None,
    synthetic: str | None,
    weights: str | None,
    reference: str | None,
) -> None:
    formats = [peer.removeprefix(_OWN_FORMAT) for peer in peers if peer.startswith(_OWN_FORMAT)]
    peers = ["llama.cpp" if peer.startswith(_OWN_FORMAT) else peer for peer in peers]
    if formats and not reference:
        raise HotcoldError(
            "llama.cpp makes its own formats from the float model. Give --reference."
        )
    known = [name for name in ENGINES if name not in (*OWN_ENGINES, _RANDOM)]
    if unknown := [name for name in peers if name not in known]:
        raise HotcoldError(f"{unknown[0]!r} is not a peer. Choose from {', '.join(known)}.")
    if "llama.cpp" in peers and not find_spec("llama_cpp"):
        raise HotcoldError(
            "That peer needs the llama_cpp package. Install the bench extra: "
            "pip install '.[bench]' in hotcold's folder."
        )
    if "llama.cpp" in peers:
        from .llama_cpp_peer import checked_features

        checked_features()
    for format in formats:
        from .llama_cpp_formats import check_format

        check_format(format)
    if "powerinfer" in peers:
        if powerinfer is None or not shutil.which(powerinfer.resolve()):
            raise HotcoldError("Build PowerInfer, and point to its `main` with --powerinfer PATH.")
        if not synthetic or check_weights(weights) == "q8_0":
            raise HotcoldError(
                "PowerInfer runs neither trained hotcold predictors nor q8_0. "
                "Compare it with --synthetic, at q4_0 or f16."
            )


def _check_size(
    model: Architecture, weights: Weights, lengths: Lengths, peers: list[str], ram: int | None
) -> None:
    """An engine whose weights are paged out would be measuring the disk."""
    if lengths.total > model.max_context:
        raise HotcoldError(
            f"--depth, --prompt-tokens and -n come to {lengths.total:,} tokens, more than this "
            f"model's context of {model.max_context:,}. Lower them."
        )
    stored = sum(stored_bytes(part, model.shapes(part), weights) for part in model.parts)
    needed = stored
    for peer in peers:
        if bits := re.search(r":\D*(\d+)", peer):  # with about one more for scales
            needed += model.parameters * (int(bits[1]) + 1) // 8
        else:  # transformers holds float32 and bfloat16
            needed += 6 * model.parameters if peer == "transformers" else stored
    needed += BUFFER_BYTES + 2 * (1 + len(peers)) * model.layers * kv_bytes(model, lengths.total)
    needed = needed if ram is None else min(needed, ram + BUFFER_BYTES)
    if needed > (available := psutil.virtual_memory().available):
        raise HotcoldError(
            f"These engines need {show_size(needed)} at once, and {show_size(available)} is free. "
            "Use fewer peers, a --ram-budget, or --synthetic with fewer --layers."
        )


def _peer_file(
    folder: Path, bundle: Bundle, reference: "Checkpoint | None", engine: str
) -> Path | None:
    name, _, format = engine.partition(":")
    if name not in ("llama.cpp", "powerinfer"):
        return None
    from .gguf_files import check_shape, write_gguf

    if format and reference:
        from .llama_cpp_formats import quantized_file

        check_shape(reference.architecture, name)
        return quantized_file(folder, reference, format)
    check_shape(bundle.architecture, name)
    path = folder / f"{bundle.manifest.fingerprint}.{name}.gguf"
    if not path.is_file():
        write_gguf(bundle.architecture, bundle.parts, path, powerinfer=name == "powerinfer")
    return path


def _take_turns(
    jobs: dict[str, Job],
    workload: Workload,
    exams: list[Exam],
    rounds: int,
    threads: int,
    apart: bool,
) -> tuple[list[dict[str, Any]], float]:
    bandwidth, rates, results = Bandwidth(threads), list[float](), []
    vram: tuple[int, ...] | None = None
    waiting = list(jobs)
    with progress("Measuring", (rounds + 1) * len(jobs)) as advance:
        while waiting:
            with ExitStack() as stack:
                timings: dict[Worker, list[dict[str, Timing]]] = {}
                # On a GPU each engine needs the whole budget, so they cannot be loaded together.
                while waiting and not ((vram or apart) and timings):
                    worker = Worker(waiting.pop(0))
                    stack.enter_context(worker.process)
                    taken = worker.start(replace(jobs[worker.name], vram_bytes=vram))
                    vram, timings[worker] = vram or taken, []
                    if taken and _RANDOM in waiting:  # it has no GPU, so it would show nothing
                        waiting.remove(_RANDOM)
                        advance(rounds + 1)
                    worker.run()  # to warm up
                    advance(1)
                for _ in range(rounds):
                    for worker, own in timings.items():
                        time.sleep(_SETTLE_SECONDS)
                        own.append(worker.run())
                        advance(1)
                    time.sleep(_SETTLE_SECONDS)
                    rates.append(bandwidth.measure())
                for worker, own in timings.items():
                    facts = worker.facts() | {"quality": _quality(worker, exams)}
                    results.append(_summarize(worker.name, own, workload, facts))
    return results, median(rates)


def _quality(worker: Worker, exams: list[Exam]) -> list[dict[str, Any]]:
    found = []
    for exam in exams:
        notify(f"Scoring {worker.name} on {exam.source}.")
        if marked := worker.score(exam):
            measures = ("tokens", "kl", "top1_agreement", "perplexity", "reference_perplexity")
            found.append({"data": exam.source} | {key: getattr(marked, key) for key in measures})
    return found


def _summarize(
    name: str, rounds: list[dict[str, Timing]], workload: Workload, facts: dict[str, Any]
) -> dict[str, Any]:
    result: dict[str, Any] = {"engine": name}
    for measure, rate in (
        ("decode", lambda timing: 1 / timing.token_seconds),
        ("prefill", lambda timing: workload.prefilled / timing.prefill_seconds),
    ):
        rates = {setting: [rate(one[setting]) for one in rounds] for setting in rounds[0]}
        best = max(rates, key=lambda setting: median(rates[setting]))
        result[f"{measure}_tokens_per_second"] = median(rates[best])
        result[f"{measure}_range"] = [min(rates[best]), max(rates[best])]
        result[f"{measure}_setting"] = best
    result["settings_in_memory"] = len(rounds[0])
    result["first_token_seconds"] = workload.prefilled / result["prefill_tokens_per_second"]
    if "bytes_per_token" in facts:
        result["bytes_per_second"] = facts["bytes_per_token"] * result["decode_tokens_per_second"]
    return result | facts


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return found[1] if found else platform.processor() or platform.machine()
