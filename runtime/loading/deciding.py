"""Deciding where a bundle runs on this machine. Nothing is allocated here."""

from dataclasses import dataclass, field

from ..backends.gpu.driver import Card, CudaUnavailable
from ..backends.gpu.mixers import check_mixer
from ..backends.gpu.paths import ALL_FAST
from ..backends.gpu.source import WIDEST_HEAD
from ..bundle.reader import Bundle
from ..model.mixers import MixerSpec
from ..model.weights import FeedForwardWeights
from ..placement.budget import parse_budgets
from ..placement.stored import Placement
from ..system.errors import HotcoldError
from .checking import PATHS_VARIABLE, allowed_paths
from .gpus import gpus_at_hand
from .placements import Chooser

_WIDEST_INPUT = 12_000  # as floats, it must fit 48 KiB of shared memory


@dataclass(frozen=True)
class Share:
    """Of one GPU. Both sizes include the reserve."""

    card: Card
    needed: int
    free: int


@dataclass(frozen=True)
class Decision:
    placement: Placement | None  # None if all of it is in RAM
    gpus: list[Share] = field(default_factory=list)  # every card, if any is needed
    remark: str = ""  # why a GPU, or some path on it, goes unused
    fast: frozenset[str] = frozenset()  # the paths that every card in use has passed


def check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise HotcoldError(f"{device!r} is not a device. Choose auto, cpu or cuda.")


def decide(chooser: Chooser) -> Decision:
    devices = chooser.devices
    check_device(devices.device)
    budgets = None if devices.vram_budget is None else parse_budgets(devices.vram_budget)
    if devices.device == "cpu" or (devices.device == "auto" and budgets and not any(budgets)):
        return Decision(chooser.without_gpu())
    allowed = allowed_paths()
    try:
        _check_supported(chooser.bundle)
        gpus = gpus_at_hand(budgets, chooser.hardware)
    except CudaUnavailable as reason:
        if devices.device == "cuda":
            raise
        return Decision(chooser.without_gpu(), remark=str(reason))
    shipped = None if budgets or chooser.hardware else chooser.shipped(gpus.free)
    placement = shipped or chooser.solved(gpus.budgets, gpus.hardware)
    vram = chooser.vram_needed(placement)
    if not vram and devices.device == "cuda" and devices.vram_budget is None:
        raise HotcoldError("Too little VRAM is free. Close other programs, or give --device cpu.")
    if not vram:
        too_small = f"The VRAM budget is too small to gain anything. {gpus.warnings}"
        return Decision(chooser.without_gpu(), remark=too_small.strip())
    shares = [Share(card, vram.get(gpu, 0), gpus.free[gpu]) for gpu, card in enumerate(gpus.cards)]
    fast, remark = allowed.intersection(*(gpus.verdicts[gpu].fast for gpu in vram)), gpus.warnings
    if allowed != ALL_FAST:
        remark += (
            f" With {PATHS_VARIABLE}, its fast paths are: {', '.join(sorted(fast)) or 'none'}."
        )
    return Decision(placement, shares, remark.strip(), fast)


def _check_supported(bundle: Bundle) -> None:
    spec, weights = bundle.spec, bundle.weights
    widths = [spec.hidden, *(selector.width or 0 for selector in bundle.layout.selectors)]
    for mixer in (block for block in spec.blocks if isinstance(block, MixerSpec)):
        check_mixer(mixer)
    blocks = [block for layer in weights.encoder + weights.decoder for block in layer]
    mixed = any(
        len({m.matrix.format == "f16" for m in (ffn.gate, ffn.up, ffn.down) if m}) > 1
        for ffn in blocks
        if isinstance(ffn, FeedForwardWeights)
    )
    widest_head = max(attention.head_size for attention in spec.attentions)
    if widest_head > WIDEST_HEAD or max(widths) > _WIDEST_INPUT or mixed:
        raise CudaUnavailable(
            f"The CUDA kernels take heads up to {WIDEST_HEAD} wide, layers up to "
            f"{_WIDEST_INPUT:,}, and no FFN partly in f16. Use --device cpu for this model."
        )
