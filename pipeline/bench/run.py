"""The benchmark: what each engine is given, and the report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ...data.sources import checked_sources
from ...runtime.bundle.reader import Bundle
from ...runtime.jit.target import KERNELS, choose_threads, processor_name
from ...runtime.loading.placements import Chooser, Devices
from ...runtime.model.kv import check_kv
from ...runtime.placement.budget import parse_size
from ...runtime.system.disk_speed import disk_speed
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import cache_root
from ...runtime.system.progress import notify
from ...runtime.system.ram import PROCESS_BYTES, ram_at_hand
from ..estimates import SCORED_TOKENS
from ..stages.solving import check_uncalibrated_weights
from .checks import check_peers, check_size
from .curve import against_peers
from .engine import Job
from .lineup import line_up
from .peer_files import PeerFiles
from .quality import set_exams
from .rounds import take_turns
from .worker import OWN_ENGINES, RANDOM
from .workload import Lengths, random_workload, text_workload


def bench(
    bundle: Path | None,
    *,
    synthetic: str | None = None,
    weights: str | None = None,
    layers: int | None = None,
    data: Sequence[str] = (),
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    reference: str | None = None,
    scored: int = SCORED_TOKENS,
    peers: Sequence[str] = (),
    powerinfer: Path | None = None,
    llama_benches: Sequence[str] = (),
    ggufs: Sequence[Path] = (),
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
    sources = checked_sources(data, column, encoding)
    lineup = line_up(peers, powerinfer, llama_benches, ggufs)
    check_peers(lineup, synthetic, weights, reference)
    ram = None if devices.ram_budget is None else parse_size(devices.ram_budget, "RAM budget")
    if ram is not None and lineup:
        raise HotcoldError("The peers cannot be held to a RAM budget. Leave out one or the other.")
    folder, threads = cache_root() / "bench", choose_threads(threads)
    if bundle:
        opened = Bundle(bundle)
        check_size(opened.spec, opened.manifest.weights, lengths, lineup, ram)
        workload = text_workload(opened, sources[0] if sources else None, lengths)
    else:
        from .synthetic import shape_spec, synthetic_bundle  # imports torch

        shape, format = str(synthetic).lower(), check_uncalibrated_weights(weights) or "q4_0"
        planned = shape_spec(shape, layers)
        if planned.has_experts and any(peer.kind == "powerinfer" for peer in lineup):
            raise HotcoldError(
                "PowerInfer's `main` runs no experts. Compare with --peer llama.cpp."
            )
        check_size(planned, format, lengths, lineup, ram)
        opened = synthetic_bundle(folder, shape, format, layers)
        workload = random_workload(opened.spec.vocabulary, lengths)

    if synthetic or reference or any(peer.runs_gguf and not peer.gguf for peer in lineup):
        notify(f"Synthetic weights, peers' files and reference logits are kept in {folder}.")
    checkpoint = None
    if reference:
        from ..evaluation.against_float import open_reference  # imports torch

        checkpoint = open_reference(reference, opened.manifest)
    files = PeerFiles(folder, opened, checkpoint)
    files.check(lineup, workload)
    exams = set_exams(folder, opened, checkpoint, sources, scored) if checkpoint else []
    if ram is None:  # not the budget that it was solved for, since the peers have none
        devices = replace(devices, ram_budget=f"{psutil.virtual_memory().total}B")
    job, given = Job(opened.folder, workload, threads, devices=devices), files.make(lineup, exams)
    jobs = dict.fromkeys(OWN_ENGINES, job)
    for peer in lineup:
        path = given[peer.name].path if peer.name in given else None
        jobs[peer.name] = replace(job, kind=peer.kind, peer_file=path, binary=peer.program)
    if ram is not None:
        jobs |= _random_job(folder, opened, jobs["hotcold"])
    # Engines that do not fit side by side finish one after another.
    apart = ram is not None and len(jobs) * (ram + PROCESS_BYTES) > ram_at_hand()
    results, bandwidth = take_turns(jobs, workload, exams, rounds, threads, apart)
    kv = check_kv(devices.kv or opened.placement.kv)
    facts = {file: file.facts(folder, job, exams) for file in dict.fromkeys(given.values())}
    for result in (result for result in results if result["engine"] in given):
        result |= facts[given[result["engine"]]]
    return {
        "model": opened.manifest.model,
        "synthetic": bool(synthetic),
        "weights": opened.manifest.weights,
        "processor": processor_name(),
        "kernels": KERNELS,
        "threads": threads,
        "rounds": rounds,
        "depth": len(workload.earlier),
        "prompt_tokens": workload.prefilled,
        "decoded_tokens": len(workload.decoded),
        "bundle_bytes": opened.bytes,
        "kv_cache_bytes": opened.spec.with_kv(kv).state_bytes(workload.context),
        "kv": kv,
        "read_bytes_per_second": bandwidth,
        "results": results,
        "against_peers": against_peers(results),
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
    return {RANDOM: replace(job, bundle=shuffled_bundle(folder, bundle, placement))}
