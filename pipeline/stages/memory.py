"""The RAM that preparing a model takes, from its spec alone, and refusing too little."""

import os

from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.mixers import LAYER_TABLE
from ...runtime.model.precision import Weights
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.placement.budget import show_size
from ...runtime.placement.layout import stored_bytes
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from ...runtime.system.ram_limits import ram_ceiling
from ..calibration.samples import SHARD_TOKENS
from ..estimates import (
    MOST_MAPPED,
    is_calibrated,
    matrix_weights,
    predictor_weights,
    shortlists,
    streams_experts,
    streams_table,
)

_LIBRARY_BYTES, _RANKING_TABLES = 7 * 10**8, 26
# The least that fits, from measured peaks. Most of the libraries is code, which can be paged out.
_LEAST_LIBRARY_BYTES, _LEAST_SHARE = 3 * 10**8, 0.8
_TINY_MATRIX, _SIDE_BY_SIDE_BYTES, _MOST_UNRETURNED = 2**19, 2**31, 2**30
_SWITCH = "HOTCOLD_RAM_CHECK"


def check_ram(need: int, remedy: str = "") -> None:
    """Refuse only what is well short of `need`, since that is an estimate."""
    ceiling = ram_ceiling()
    if ceiling.bytes >= need:
        return
    short = f"This needs about {show_size(need)} of RAM, and can have {show_size(ceiling.bytes)}."
    least = _LEAST_LIBRARY_BYTES + _LEAST_SHARE * (need - _LIBRARY_BYTES)
    if ceiling.bytes < least and os.environ.get(_SWITCH) != "off":
        raise HotcoldError(
            f"{short} {ceiling.remedy}{remedy} The need is an estimate: to try anyway, set "
            f"{_SWITCH}=off."
        )
    notify(f"{short} It may just fit. If not, a rerun goes on from where it stopped.")


def memory_bytes(spec: ModelSpec, weights: Weights, tokens: int = SHARD_TOKENS) -> int:
    """At the peak of all the stages."""
    return max(stage_memory(spec, weights, tokens).values())


def stage_memory(
    spec: ModelSpec, weights: Weights = "q8_0", tokens: int = SHARD_TOKENS, on_gpu: bool = False
) -> dict[str, int]:
    """At the peaks of "trace", "train" and "bundle".

    The system may take back a bundle's pages, so a small model's do not count.
    """
    if on_gpu:  # the RAM has little but the part that is on its way there
        reading = _LIBRARY_BYTES + max(_held_bytes(spec, part) for part in _unlike_parts(spec))
        return {"trace": reading, "train": reading, "bundle": dense_memory(spec, weights)}
    head = 4 * spec.vocabulary * spec.hidden * (not streams_table(spec.vocabulary, spec.hidden))
    screen = head * bool(shortlists(spec))
    copies = screen + head * (weights == "mixed")
    shared, logits = _held_bytes(spec, SHARED), 3 * 4 * min(512, tokens) * spec.vocabulary
    states = 8 * 4 * min(SHARD_TOKENS, tokens) * spec.hidden
    layer = max(_held_bytes(spec, part) for part in _unlike_parts(spec) if part != SHARED) + states
    train = [shared + copies + max(layer, logits)]
    bundle = [shared + max(layer, logits), _writing_bytes(spec, SHARED, weights) + copies]
    if weights == "mixed":
        train.append(shared + screen + _backward_bytes(spec, tokens))
    elif is_calibrated(weights):
        bundle.append(shared + _backward_bytes(spec, tokens))
    for part in _unlike_parts(spec):
        bundle.append(_writing_bytes(spec, part, weights))
        if part != SHARED and (ffn := spec.layer(part).ffn):
            train.append(_held_bytes(spec, part) + _fitting_bytes(ffn, tokens))
            if streams_experts(ffn):
                stored = stored_bytes(part, spec.tensors(part), weights)
                bundle.append(shared + logits // 2 + MOST_MAPPED + stored // 2)
    training = max(train) + _unreturned_bytes(spec, max(train))
    peaks = {"trace": shared + layer, "train": training, "bundle": max(bundle)}
    return {stage: _LIBRARY_BYTES + peak for stage, peak in peaks.items()}


def layers_at_once(spec: ModelSpec) -> int:
    """How many may be fitted side by side. Tiny ones would only wait for the interpreter."""
    if max(ffn.hidden * ffn.neurons for ffn in spec.ffns) < _TINY_MATRIX:
        return 1
    needs = (
        _held_bytes(spec, p) + _fitting_bytes(spec.ffn(p), SHARD_TOKENS) for p in spec.ffn_parts
    )
    return max(1, min(_SIDE_BY_SIDE_BYTES, ram_ceiling().bytes // 2) // max(needs))


def dense_memory(spec: ModelSpec, weights: Weights) -> int:
    """With no calibration."""
    return _LIBRARY_BYTES + max(_writing_bytes(spec, part, weights) for part in _unlike_parts(spec))


def _unreturned_bytes(spec: ModelSpec, used: int) -> int:
    """Freed tensors that the heap keeps. Streaming trims it."""
    if streams_table(spec.vocabulary, spec.hidden) or any(map(streams_experts, spec.ffns)):
        return 0
    return min(used // 2, _MOST_UNRETURNED)


def _unlike_parts(spec: ModelSpec) -> list[str]:
    return [SHARED, *{spec.layer(part): part for part in spec.decoder_parts}.values()]


def _writing_bytes(spec: ModelSpec, part: str, weights: Weights) -> int:
    """A layer's matrices are copied in turn, to put their neurons in order."""
    stored = stored_bytes(part, spec.tensors(part), weights)
    return _held_bytes(spec, part) + stored + stored // 2 * (part != SHARED)


def _held_bytes(spec: ModelSpec, part: str) -> int:
    """Of what is not streamed."""
    shapes, ffn = spec.tensors(part), None if part == SHARED else spec.layer(part).ffn
    streamed = set(ffn.rows(0)) if ffn and streams_experts(ffn) else set()
    streamed |= {
        n for n in shapes.keys() & {EMBEDDING, HEAD, LAYER_TABLE} if streams_table(*shapes[n])
    }
    return 4 * matrix_weights({name: shapes[name] for name in shapes.keys() - streamed})


def _backward_bytes(spec: ModelSpec, tokens: int) -> int:
    """A layer with its Hessians, and what its forward pass leaves for the backward one."""
    held = max(_held_bytes(spec, part) for part in _unlike_parts(spec) if part != SHARED)
    values = 20 * spec.hidden + 8 * max(ffn.routed_neurons for ffn in spec.ffns)
    return held + 4 * (6 * spec.hidden**2 + min(2048, tokens) * values)


def _fitting_bytes(ffn: FeedForwardSpec, tokens: int) -> int:
    """Tables of tokens by neurons; or some of them, beside a predictor and its optimiser."""
    ranked = 2048 if ffn.exact_zeros or ffn.experts else 512
    table = 4 * min(ranked, tokens // 2) * ffn.routed_neurons
    predictor = 4 * predictor_weights(ffn, ffn.neurons)
    return max(_RANKING_TABLES * table, _RANKING_TABLES // 3 * table + 6 * predictor)
