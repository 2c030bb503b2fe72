"""Deciding where a bundle runs on this machine, and loading it there."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from ..solver.cost import all_in_ram, total_cost, vram_by_gpu
from ..solver.hardware import DEFAULT_PROFILE, MIB, PROFILES, Hardware
from ..solver.strategies import Objective
from .bundle import Bundle
from .cpu.backend import CpuBackend
from .cpu.target import choose_threads
from .cuda import driver
from .cuda.driver import Card, CudaUnavailable
from .cuda.source import WIDEST_HEAD
from .errors import HotcoldError
from .files import cache_root, write_json
from .formats import widened
from .memory import ram_at_hand
from .model import Model
from .placement import Layout, Placement, read_placement
from .planning import (
    Budget,
    check_objective,
    find_hardware,
    parse_budgets,
    parse_size,
    place,
    show_size,
    with_disk_if_needed,
)

_DISPLAY_HEADROOM = 512 * MIB
_WIDEST_INPUT = 12_000  # as floats, it must fit 48 KiB of shared memory


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Where to run. With no budget: as it was solved if that fits, else in the free memory."""

    device: str = "auto"
    vram_budget: str | float | None = None
    ram_budget: str | float | None = None
    hardware: str | None = None
    objective: Objective = "time"
    reset_gpu_index: bool = False  # solve again, whatever was shipped or cached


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
    if devices.device not in ("auto", "cpu", "cuda"):
        raise HotcoldError(f"{devices.device!r} is not a device. Choose auto, cpu or cuda.")
    check_objective(devices.objective)
    budgets = None if devices.vram_budget is None else parse_budgets(devices.vram_budget)
    hardware = find_hardware(devices.hardware) if devices.hardware else None
    layout, threads = bundle.layout, choose_threads(threads)
    if dense and devices.device == "cpu":  # a GPU is given the predictors in any case
        layout = replace(Layout.dense(layout.model), narrowed=layout.narrowed)
    no_gpu = Budget((0,), None, hardware or PROFILES[DEFAULT_PROFILE], context, slots)
    no_gpu = _with_ram(no_gpu, bundle, devices)

    def on_cpu(reason: str) -> Loaded:
        problem = layout.problem(bundle.manifest.weights, context, slots, no_gpu.hardware)
        fits = all_in_ram(problem).ram_bytes <= (no_gpu.ram_limit or 0)
        placement = None if fits else _solved(bundle, layout, no_gpu, devices)
        cpu, disk_notice = _host(bundle, context, threads, placement)
        notice = " ".join(filter(None, ["Running wholly on the CPU.", disk_notice, reason]))
        return Loaded(Model(bundle.weights, cpu), placement, notice)

    if devices.device == "cpu" or (devices.device == "auto" and budgets and not any(budgets)):
        return on_cpu("")
    try:
        _check_supported(bundle)
        cards = driver.find_cards([gpu for gpu, size in enumerate(budgets or ()) if size] or None)
    except CudaUnavailable as reason:
        if devices.device == "cuda":
            raise
        return on_cpu(str(reason))
    if budgets and len(budgets) > len(cards):
        raise HotcoldError(
            f"{len(budgets)} VRAM budgets for {len(cards)} GPU. Give at most one for each."
        )

    # A budget includes the reserve, which opening the card has already taken from what is free.
    profile = hardware or _profile_of(max(cards, key=lambda card: card.total_bytes))
    spare = (card.free_bytes - _DISPLAY_HEADROOM for card in cards)
    free = tuple(size + profile.reserve_bytes if size > 0 else 0 for size in spare)
    as_solved = not (budgets or hardware or devices.ram_budget is not None)
    placement = _shipped(bundle, replace(no_gpu, vram=free), devices) if as_solved else None
    if placement is None:
        # Rounded down, so that the display's changing needs do not defeat the cache.
        budgets = budgets or tuple(size - size % (128 * MIB) for size in free)
        placement = _solved(
            bundle, layout, replace(no_gpu, vram=budgets, hardware=profile), devices
        )
    vram = _vram_needed(bundle, placement)
    if not vram and devices.device == "cuda" and devices.vram_budget is None:
        raise HotcoldError("Too little VRAM is free. Close other programs, or give --device cpu.")
    if not vram:
        return on_cpu("The VRAM budget is too small to gain anything.")
    used = " and ".join(f"{show_size(size)} of {cards[gpu].name}" for gpu, size in vram.items())
    cpu, disk_notice = _host(bundle, context, threads, placement)
    model = _on_gpus(bundle, cpu, placement, vram, cards, free)
    return Loaded(model, placement, f"Using {used}. {disk_notice}".strip())


def _with_ram(budget: Budget, bundle: Bundle, devices: Devices) -> Budget:
    """A budget given now wins. The one that it was solved for holds only if that much is free."""
    if devices.ram_budget is not None:
        return replace(budget, ram=parse_size(devices.ram_budget, "RAM budget"))
    shipped, at_hand = bundle.placement.ram_budget, ram_at_hand()
    if shipped is not None and shipped <= at_hand:
        return replace(budget, ram=shipped)
    return replace(budget, ram_at_hand=at_hand)


def spare_slots(bundle: Bundle, context: int, devices: Devices, slots: int) -> bool:
    """Whether so many KV caches can be had without taking RAM from the weights."""
    budget = _with_ram(
        Budget((0,), None, bundle.placement.hardware, context, slots), bundle, devices
    )
    problem = bundle.layout.problem(bundle.manifest.weights, context, slots, budget.hardware)
    return all_in_ram(problem).ram_bytes <= (budget.ram_limit or 0)


def _host(
    bundle: Bundle, context: int, threads: int, placement: Placement | None
) -> tuple[CpuBackend, str]:
    """The CPU's backend, and what to say of the disk."""
    if not placement or not placement.spills:
        return CpuBackend(bundle.architecture, context, threads), ""
    from .disk.backend import DiskBackend

    backend = DiskBackend(bundle, placement, threads)
    size = total_cost(bundle.layout.problem_of(placement), placement.choices).disk_bytes
    return backend, (
        f"To stay within {show_size(placement.ram_limit or 0)} of RAM, {show_size(size)} of "
        f"neurons are read from the disk{'' if backend.is_direct else ', without direct I/O'}."
    )


def _check_supported(bundle: Bundle) -> None:
    model = bundle.architecture
    widths = [model.hidden, model.heads * model.head_size]
    widths += [selector.width or 0 for selector in bundle.layout.selectors]
    ffns = [layer.ffn for layer in bundle.weights.encoder + bundle.weights.decoder]
    mixed = any(
        len({widened(m.matrix.format) for m in (f.gate, f.up, f.down) if m}) > 1 for f in ffns
    )
    if model.head_size > WIDEST_HEAD or max(widths) > _WIDEST_INPUT or mixed:
        raise CudaUnavailable(
            f"The CUDA kernels take heads up to {WIDEST_HEAD} wide, layers up to "
            f"{_WIDEST_INPUT:,}, and one format for each FFN. Use --device cpu for this model."
        )


def _profile_of(card: Card) -> Hardware:
    words = card.name.lower().replace(" ", "")
    named = (profile for name, profile in PROFILES.items() if name.replace("-", "") in words)
    return next(named, PROFILES[DEFAULT_PROFILE])


def _vram_needed(bundle: Bundle, placement: Placement) -> dict[int, int]:
    return vram_by_gpu(bundle.layout.problem_of(placement), placement.choices)


def _fits(bundle: Bundle, layout: Layout, placement: Placement, budget: Budget) -> bool:
    ram = total_cost(layout.problem_of(placement), placement.choices).ram_bytes
    limits, needed = budget.vram, _vram_needed(bundle, placement).items()
    return ram <= (budget.ram_limit or 0) and all(
        gpu < len(limits) and size <= limits[gpu] for gpu, size in needed
    )


def _shipped(bundle: Bundle, free: Budget, devices: Devices) -> Placement | None:
    """A bundle that was solved with no budget states no wish, so it does not count. Nor does one
    that was solved for a disk, which need not be this one."""
    placement = msgspec.structs.replace(bundle.placement, context=free.context, slots=free.slots)
    if not any(placement.vram_budgets) or placement.spills:
        return None
    limits = free, replace(free, vram=placement.vram_budgets)
    fits = all(_fits(bundle, bundle.layout, placement, limit) for limit in limits)
    return (
        placement if fits and devices.objective == "time" and not devices.reset_gpu_index else None
    )


def _solved(bundle: Bundle, layout: Layout, budget: Budget, devices: Devices) -> Placement:
    weights = bundle.manifest.weights
    problem = layout.problem(weights, budget.context or 1, budget.slots, budget.hardware)
    hardware = with_disk_if_needed(problem, budget, afresh=devices.reset_gpu_index)
    budget = replace(budget, hardware=hardware)
    # RAM that is plenty changes nothing, so it must not defeat the cache.
    inputs = budget if hardware.disk else replace(budget, ram_at_hand=None)
    key = (bundle.manifest.fingerprint, layout is bundle.layout, inputs, devices.objective)
    name = hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32]
    path = cache_root() / "placements" / f"{name}.json"
    if not devices.reset_gpu_index:
        with suppress(HotcoldError, OSError):
            cached = read_placement(path, bundle.architecture)
            if cached.context == budget.context and _fits(bundle, layout, cached, budget):
                return cached
    placement = place(layout, weights, budget, devices.objective)
    with suppress(OSError):
        write_json(path, placement)
    return placement


def _on_gpus(
    bundle: Bundle,
    cpu: CpuBackend,
    placement: Placement,
    vram: dict[int, int],
    cards: list[Card],
    free: tuple[int, ...],
) -> Model:
    from .cuda.hybrid import HybridBackend

    planned = {gpu: size - placement.hardware.reserve_bytes for gpu, size in vram.items()}
    # Checked first too, since Windows would quietly page the excess out to RAM.
    if all(size <= cards[gpu].free_bytes for gpu, size in planned.items()):
        with suppress(driver.load().cupy.cuda.memory.OutOfMemoryError):
            backend = HybridBackend(cpu, placement.choices, planned, placement.hardware)
            return Model(bundle.weights, backend)
    # Another program may have taken some since, so never suggest what has just failed.
    fitting = (min(size, vram.get(gpu, size) * 9 // 10) // MIB for gpu, size in enumerate(free))
    raise HotcoldError(
        f"Out of GPU memory: this placement needs {show_size(sum(vram.values()))}. Close other "
        f"programs that use the GPU, or give --vram-budget {','.join(f'{n}MiB' for n in fitting)}."
    )
