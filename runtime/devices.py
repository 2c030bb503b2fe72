"""Deciding where a bundle runs on this machine, and loading it there."""

from contextlib import suppress
from dataclasses import dataclass

from ..solver.cost import total_cost
from ..solver.hardware import DEFAULT_PROFILE, MIB, PROFILES, Hardware
from .bundle import Bundle
from .choosing import Chooser, Devices
from .cpu.backend import CpuBackend
from .cpu.target import choose_threads
from .cuda import driver
from .cuda.driver import Card, CudaUnavailable
from .cuda.source import WIDEST_HEAD
from .errors import HotcoldError
from .model.formats import widened
from .model.forward import Model
from .model.weights import FeedForwardWeights
from .placement import Placement
from .planning import (
    parse_budgets,
    show_size,
)

_DISPLAY_HEADROOM = 512 * MIB
_WIDEST_INPUT = 12_000  # as floats, it must fit 48 KiB of shared memory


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
    bundle.check_unchanged()
    try:
        return _load(bundle, context, threads, devices, slots, dense)
    finally:
        bundle.check_unchanged()  # which would be the true cause of any error


def _load(
    bundle: Bundle, context: int, threads: int | None, devices: Devices, slots: int, dense: bool
) -> Loaded:
    if devices.device not in ("auto", "cpu", "cuda"):
        raise HotcoldError(f"{devices.device!r} is not a device. Choose auto, cpu or cuda.")
    budgets = None if devices.vram_budget is None else parse_budgets(devices.vram_budget)
    # A GPU is given the predictors in any case.
    chooser = Chooser(bundle, context, slots, devices, dense and devices.device == "cpu")
    threads = choose_threads(threads)

    def on_cpu(reason: str) -> Loaded:
        placement = chooser.without_gpu()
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
    profile = chooser.hardware or _profile_of(max(cards, key=lambda card: card.total_bytes))
    spare = (card.free_bytes - _DISPLAY_HEADROOM for card in cards)
    free = tuple(size + profile.reserve_bytes if size > 0 else 0 for size in spare)
    placement = None if budgets or chooser.hardware else chooser.shipped(free)
    if placement is None:
        # Rounded down, so that the display's changing needs do not defeat the cache.
        budgets = budgets or tuple(size - size % (128 * MIB) for size in free)
        placement = chooser.solved(budgets, profile)
    vram = chooser.vram_needed(placement)
    if not vram and devices.device == "cuda" and devices.vram_budget is None:
        raise HotcoldError("Too little VRAM is free. Close other programs, or give --device cpu.")
    if not vram:
        return on_cpu("The VRAM budget is too small to gain anything.")
    used = " and ".join(f"{show_size(size)} of {cards[gpu].name}" for gpu, size in vram.items())
    cpu, disk_notice = _host(bundle, context, threads, placement)
    model = _on_gpus(bundle, cpu, placement, vram, cards, free)
    return Loaded(model, placement, f"Using {used}. {disk_notice}".strip())


def _host(
    bundle: Bundle, context: int, threads: int, placement: Placement | None
) -> tuple[CpuBackend, str]:
    """The CPU's backend, and what to say of the disk."""
    if not placement or not placement.spills:
        return CpuBackend(bundle.spec, context, threads), ""
    from .disk.backend import DiskBackend

    backend = DiskBackend(bundle, placement, threads)
    size = total_cost(bundle.layout.problem_of(placement), placement.choices).disk_bytes
    return backend, (
        f"To stay within {show_size(placement.ram_limit or 0)} of RAM, {show_size(size)} of "
        f"neurons are read from the disk{'' if backend.is_direct else ', without direct I/O'}."
    )


def _check_supported(bundle: Bundle) -> None:
    spec, weights = bundle.spec, bundle.weights
    widths = [spec.hidden, *(attention.query_rows for attention in spec.attentions)]
    widths += [selector.width or 0 for selector in bundle.layout.selectors]
    blocks = [block for layer in weights.encoder + weights.decoder for block in layer]
    mixed = any(
        len({widened(m.matrix.format) for m in (ffn.gate, ffn.up, ffn.down) if m}) > 1
        for ffn in blocks
        if isinstance(ffn, FeedForwardWeights)
    )
    widest_head = max(attention.head_size for attention in spec.attentions)
    if widest_head > WIDEST_HEAD or max(widths) > _WIDEST_INPUT or mixed:
        raise CudaUnavailable(
            f"The CUDA kernels take heads up to {WIDEST_HEAD} wide, layers up to "
            f"{_WIDEST_INPUT:,}, and one format for each FFN. Use --device cpu for this model."
        )


def _profile_of(card: Card) -> Hardware:
    words = card.name.lower().replace(" ", "")
    named = (profile for name, profile in PROFILES.items() if name.replace("-", "") in words)
    return next(named, PROFILES[DEFAULT_PROFILE])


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
