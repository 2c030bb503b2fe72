"""What `bench` refuses before it starts."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil

from ...runtime.model.precision import Weights
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import show_size
from ...runtime.placement.layout import stored_bytes
from ...runtime.system.errors import HotcoldError
from ..stages.solving import check_weights
from .bandwidth import BUFFER_BYTES
from .worker import ENGINES, OWN_ENGINES, RANDOM
from .workload import Lengths

_OWN_FORMAT = "llama.cpp:"  # as in llama.cpp:Q4_K_M


def check_peers(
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
    known = [name for name in ENGINES if name not in (*OWN_ENGINES, RANDOM)]
    if unknown := [name for name in peers if name not in known]:
        raise HotcoldError(f"{unknown[0]!r} is not a peer. Choose from {', '.join(known)}.")
    if "llama.cpp" in peers:
        if not find_spec("llama_cpp"):
            raise HotcoldError(
                "That peer needs the llama_cpp package. Install the bench extra: "
                "pip install '.[bench]' in hotcold's folder."
            )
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


def check_size(
    spec: ModelSpec, weights: Weights, lengths: Lengths, peers: list[str], ram: int | None
) -> None:
    """An engine whose weights are paged out would be measuring the disk."""
    if lengths.total > spec.max_context:
        raise HotcoldError(
            f"--depth, --prompt-tokens and -n come to {lengths.total:,} tokens, more than this "
            f"model's context of {spec.max_context:,}. Lower them."
        )
    stored = sum(stored_bytes(part, spec.tensors(part), weights) for part in spec.parts)
    needed = stored
    for peer in peers:
        if bits := re.search(r":\D*(\d+)", peer):  # with about one more for scales
            needed += spec.parameters * (int(bits[1]) + 1) // 8
        else:  # transformers holds float32 and bfloat16
            needed += 6 * spec.parameters if peer == "transformers" else stored
    needed += BUFFER_BYTES + 2 * (1 + len(peers)) * spec.state_bytes(lengths.total)
    needed = needed if ram is None else min(needed, ram + BUFFER_BYTES)
    if needed > (available := psutil.virtual_memory().available):
        raise HotcoldError(
            f"These engines need {show_size(needed)} at once, and {show_size(available)} is free. "
            "Use fewer peers, a --ram-budget, or --synthetic with fewer --layers."
        )
