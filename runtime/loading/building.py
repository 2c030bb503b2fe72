"""From an open bundle to a model that runs: decide where, then build the backend for that."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ...solver.cost import Segment, total_cost
from ...solver.hardware import MIB
from ..backends.cpu.backend import CpuBackend
from ..backends.gpu import driver
from ..bundle.reader import Bundle
from ..jit.target import choose_threads
from ..model.forward import Model
from ..model.weights import ModelWeights
from ..placement.budget import show_size
from ..placement.stored import Placement
from ..system.errors import HotcoldError
from .deciding import Share, decide
from .placements import Chooser, Devices


@dataclass(frozen=True)
class Loaded:
    model: Model
    placement: Placement | None  # None if all of it is in RAM
    notice: str  # where it runs, and why


def load(
    bundle: Bundle,
    context: int,
    threads: int | None,
    devices: Devices,
    slots: int = 1,
    dense: bool = False,
) -> Loaded:
    """With `dense`, it is placed for computing every neuron."""
    threads = choose_threads(threads)
    bundle.check_unchanged()
    try:
        # A GPU is given the predictors in any case.
        chooser = Chooser(bundle, context, slots, devices, dense and devices.device == "cpu")
        decision = decide(chooser)
        placement, gpus = decision.placement, decision.gpus
        host, of_disk = _host(bundle, context, threads, placement, devices.adapt)
        weights = bundle.weights_for(chooser.budget.kv)
        if placement and gpus:
            steps = bundle.layout.problem_of(placement).steps
            shares = [_chosen_shares(step.segment) if step.segment else None for step in steps]
            model = _on_gpus(weights, host, placement, gpus, decision.fast, shares, devices.adapt)
            used = (f"{show_size(gpu.needed)} of {gpu.card.name}" for gpu in gpus if gpu.needed)
            where = f"Using {' and '.join(used)}."
        else:
            model, where = Model(weights, host), "Running wholly on the CPU."
    finally:
        bundle.check_unchanged()  # which would be the true cause of any error
    return Loaded(model, placement, " ".join(filter(None, [where, of_disk, decision.remark])))


def _host(
    bundle: Bundle, context: int, threads: int, placement: Placement | None, adapt: bool
) -> tuple[CpuBackend, str]:
    """The CPU's backend, and what to say of the disk."""
    if not placement or not placement.spills:
        return CpuBackend(bundle.spec, context, threads), ""
    from ..backends.disk.backend import DiskBackend

    backend = DiskBackend(bundle, placement, threads, adapt)
    size = total_cost(bundle.layout.problem_of(placement), placement.choices).disk_bytes
    return backend, (
        f"To stay within {show_size(placement.ram_limit or 0)} of RAM, {show_size(size)} of "
        f"neurons are read from the disk{'' if backend.is_direct else ', without direct I/O'}."
    )


def _chosen_shares(segment: Segment) -> np.ndarray:
    """How often each neuron's expert is routed, or without experts how often it is selected."""
    return segment.routed if isinstance(segment.routed, np.ndarray) else segment.selected


def _on_gpus(
    weights: ModelWeights,
    host: CpuBackend,
    placement: Placement,
    gpus: list[Share],
    fast: frozenset[str],
    shares: list[np.ndarray | None],
    adapt: bool,
) -> Model:
    from ..backends.gpu.hybrid import HybridBackend

    reserve = placement.hardware.reserve_bytes
    planned = {index: gpu.needed - reserve for index, gpu in enumerate(gpus) if gpu.needed}
    # Checked first too, since Windows would quietly page the excess out to RAM.
    if all(size <= gpus[index].card.free_bytes for index, size in planned.items()):
        with suppress(driver.load().cupy.cuda.memory.OutOfMemoryError):
            backend = HybridBackend(
                host, placement.choices, planned, placement.hardware, fast, shares, adapt
            )
            return Model(weights, backend)
    # Another program may have taken some since, so never suggest what has just failed.
    fitting = (min(gpu.free, (gpu.needed or gpu.free) * 9 // 10) // MIB for gpu in gpus)
    needed = show_size(sum(gpu.needed for gpu in gpus))
    raise HotcoldError(
        f"Out of GPU memory: this placement needs {needed}. Close other programs that use the "
        f"GPU, or give --vram-budget {','.join(f'{n}MiB' for n in fitting)}."
    )
