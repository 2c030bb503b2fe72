"""Deciding where a bundle runs on this machine, and loading it there."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..solver.cost import vram_by_gpu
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
from .model import Model
from .placement import Placement, read_placement
from .planning import Budget, check_objective, find_hardware, parse_budgets, place, show_size

_DISPLAY_HEADROOM = 512 * MIB
_WIDEST_INPUT = 12_000  # as floats, it must fit 48 KiB of shared memory


@dataclass(frozen=True, kw_only=True)
class Devices:
    """Where to run. With no budget: as it was solved if that fits, else in the free VRAM."""

    device: str = "auto"
    vram_budget: str | float | None = None
    hardware: str | None = None
    objective: Objective = "time"
    reset_gpu_index: bool = False  # solve again, whatever was shipped or cached


@dataclass(frozen=True)
class Loaded:
    model: Model
    placement: Placement | None  # None if all of it is on the CPU
    notice: str  # where it runs, and why


def load(
    bundle: Bundle, context: int, threads: int | None, devices: Devices, slots: int = 1
) -> Loaded:
    if devices.device not in ("auto", "cpu", "cuda"):
        raise HotcoldError(f"{devices.device!r} is not a device. Choose auto, cpu or cuda.")
    check_objective(devices.objective)
    budgets = None if devices.vram_budget is None else parse_budgets(devices.vram_budget)
    hardware = find_hardware(devices.hardware) if devices.hardware else None
    cpu = CpuBackend(bundle.architecture, context, choose_threads(threads))

    def on_cpu(reason: str) -> Loaded:
        return Loaded(
            Model(bundle.weights, cpu), None, f"Running wholly on the CPU. {reason}".strip()
        )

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
    placement = None if budgets or hardware else _shipped(bundle, context, slots, free, devices)
    if placement is None:
        # Rounded down, so that the display's changing needs do not defeat the cache.
        budgets = budgets or tuple(size - size % (128 * MIB) for size in free)
        budget = Budget(budgets, None, profile, context, slots)
        placement = _solved(bundle, budget, devices)
    vram = _vram_needed(bundle, placement)
    if not vram and devices.device == "cuda" and devices.vram_budget is None:
        raise HotcoldError("Too little VRAM is free. Close other programs, or give --device cpu.")
    if not vram:
        return on_cpu("The VRAM budget is too small to gain anything.")
    used = " and ".join(f"{show_size(size)} of {cards[gpu].name}" for gpu, size in vram.items())
    return Loaded(_on_gpus(bundle, cpu, placement, vram, cards, free), placement, f"Using {used}.")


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


def _fits(bundle: Bundle, placement: Placement, limits: tuple[int, ...]) -> bool:
    needed = _vram_needed(bundle, placement).items()
    return all(gpu < len(limits) and size <= limits[gpu] for gpu, size in needed)


def _shipped(
    bundle: Bundle, context: int, slots: int, free: tuple[int, ...], devices: Devices
) -> Placement | None:
    """A bundle that was solved with no budget states no wish, so it does not count."""
    placement = msgspec.structs.replace(bundle.placement, context=context, slots=slots)
    wanted = any(placement.vram_budgets) and devices.objective == "time"
    fits = _fits(bundle, placement, free) and _fits(bundle, placement, placement.vram_budgets)
    return placement if wanted and fits and not devices.reset_gpu_index else None


def _solved(bundle: Bundle, budget: Budget, devices: Devices) -> Placement:
    inputs = msgspec.json.encode((bundle.manifest.fingerprint, budget, devices.objective))
    path = cache_root() / "placements" / f"{hashlib.sha256(inputs).hexdigest()[:32]}.json"
    if not devices.reset_gpu_index:
        with suppress(HotcoldError, OSError):
            cached = read_placement(path, bundle.architecture)
            if _fits(bundle, cached, budget.vram):
                return cached
    placement = place(bundle.layout, bundle.manifest.weights, budget, devices.objective)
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
