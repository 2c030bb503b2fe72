"""What `bench` refuses before it starts."""

import re
import shutil
from importlib.util import find_spec

import psutil

from ...runtime.model.precision import Weights
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import show_size
from ...runtime.placement.layout import stored_bytes
from ...runtime.system.errors import HotcoldError
from ..stages.solving import check_weights
from .bandwidth import BUFFER_BYTES
from .gguf_contents import read_contents
from .lineup import LIBRARY, PROGRAM, Peer
from .llama_bench_program import Program
from .machine_code import checked_instructions
from .workload import Lengths


def check_peers(
    peers: list[Peer], synthetic: str | None, weights: str | None, reference: str | None
) -> None:
    formats, kinds = [peer.format for peer in peers if peer.format], {peer.kind for peer in peers}
    if formats and not reference:
        raise HotcoldError(
            "llama.cpp makes its own formats from the float model. Give --reference."
        )
    if (formats or LIBRARY in kinds) and not find_spec("llama_cpp"):
        raise HotcoldError(
            "That peer needs the llama_cpp package. Install the bench extra: "
            "pip install '.[bench]' in hotcold's folder."
        )
    if LIBRARY in kinds:
        from .llama_cpp_peer import checked_features

        checked_features()
    for format in formats:
        from .llama_cpp_formats import check_format

        check_format(format)
    for program in {peer.program for peer in peers if peer.program and peer.kind == PROGRAM}:
        checked_instructions(program)
        Program(program)
    for path in {peer.gguf for peer in peers if peer.gguf}:
        read_contents(path)
    for binary in (peer.program for peer in peers if peer.kind == "powerinfer"):
        if binary is None or not shutil.which(binary):
            raise HotcoldError("Build PowerInfer, and point to its `main` with --powerinfer PATH.")
        if not synthetic or check_weights(weights) not in (None, "q4_0", "f16"):
            raise HotcoldError(
                "PowerInfer runs neither trained hotcold predictors nor q8_0 and the like. "
                "Compare it with --synthetic, at q4_0 or f16."
            )


def check_size(
    spec: ModelSpec, weights: Weights, lengths: Lengths, peers: list[Peer], ram: int | None
) -> None:
    """An engine whose weights are paged out would be measuring the disk."""
    if lengths.total > spec.max_context:
        raise HotcoldError(
            f"--depth, --prompt-tokens and -n come to {lengths.total:,} tokens, more than this "
            f"model's context of {spec.max_context:,}. Lower them."
        )
    stored = sum(stored_bytes(part, spec.tensors(part), weights) for part in spec.parts)
    # A llama-bench holds its weights only during its own turn.
    passing = [_peer_size(peer, spec, stored) for peer in peers if peer.kind == PROGRAM]
    resident = [_peer_size(peer, spec, stored) for peer in peers if peer.kind != PROGRAM]
    needed = stored + sum(resident) + max(passing, default=0)
    needed += BUFFER_BYTES + 2 * (1 + len(resident) + bool(passing)) * spec.state_bytes(
        lengths.total
    )
    needed = needed if ram is None else min(needed, ram + BUFFER_BYTES)
    if needed > (available := psutil.virtual_memory().available):
        raise HotcoldError(
            f"These engines need {show_size(needed)} at once, and {show_size(available)} is free. "
            "Use fewer peers, a --ram-budget, or --synthetic with fewer --layers."
        )


def _peer_size(peer: Peer, spec: ModelSpec, stored: int) -> int:
    if peer.gguf:
        return sum(read_contents(peer.gguf).sizes.values())
    if bits := re.search(r"\d+", peer.format):  # with about one more for scales
        return spec.parameters * (int(bits[0]) + 1) // 8
    return 6 * spec.parameters if peer.kind == "transformers" else stored  # float32 and bfloat16
