"""Deciding where a bundle runs on this machine. Nothing is allocated here."""

from dataclasses import dataclass, field

from ...solver.hardware import DEFAULT_PROFILE, MIB, PROFILES, Hardware
from ..backends.gpu import driver
from ..backends.gpu.driver import Card, CudaUnavailable
from ..backends.gpu.mixers import check_mixer
from ..backends.gpu.source import WIDEST_HEAD
from ..bundle.reader import Bundle
from ..model.mixers import MixerSpec
from ..model.weights import FeedForwardWeights
from ..placement.budget import parse_budgets
from ..placement.stored import Placement
from ..system.errors import HotcoldError
from .placements import Chooser

_DISPLAY_HEADROOM = 512 * MIB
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
    why_no_gpu: str = ""


def check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise HotcoldError(f"{device!r} is not a device. Choose auto, cpu or cuda.")


def decide(chooser: Chooser) -> Decision:
    devices = chooser.devices
    check_device(devices.device)
    budgets = None if devices.vram_budget is None else parse_budgets(devices.vram_budget)
    if devices.device == "cpu" or (devices.device == "auto" and budgets and not any(budgets)):
        return Decision(chooser.without_gpu())
    try:
        _check_supported(chooser.bundle)
        cards = driver.find_cards([gpu for gpu, size in enumerate(budgets or ()) if size] or None)
    except CudaUnavailable as reason:
        if devices.device == "cuda":
            raise
        return Decision(chooser.without_gpu(), why_no_gpu=str(reason))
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
        too_small = "The VRAM budget is too small to gain anything."
        return Decision(chooser.without_gpu(), why_no_gpu=too_small)
    shares = [Share(card, vram.get(gpu, 0), free[gpu]) for gpu, card in enumerate(cards)]
    return Decision(placement, shares)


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


def _profile_of(card: Card) -> Hardware:
    words = card.name.lower().replace(" ", "")
    named = (profile for name, profile in PROFILES.items() if name.replace("-", "") in words)
    return next(named, PROFILES[DEFAULT_PROFILE])
