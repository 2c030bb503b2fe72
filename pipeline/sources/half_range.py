"""Exact rescalings that bring a bfloat16 or float32 layer within float16's range.

The runtime's activations are float32, but its weights, their scales and the KV cache are float16.
Each step moves a power of two between two tensors, and does nothing to a layer that already fits.
"""

from collections.abc import Callable
from itertools import zip_longest

import torch
from torch import Tensor

from ...predictors.ffn import Tensors
from ...predictors.streamed import AnyMatrix, by_row, changed, in_memory_order, pieces
from ...runtime.model.blocks import DOWN, GATE, ROUTER, SEGMENT, UP, AttentionSpec, FeedForwardSpec
from ...runtime.model.spec import LayerSpec

_LARGEST = torch.finfo(torch.float16).max
_CACHED_BOUND = 1024.0  # what a rescaled key or value stays within


def fit_half_range(spec: LayerSpec, layer: Tensors, neurons_fit: Callable[[], bool]) -> None:
    """Replaces tensors of `layer`, and leaves what it computes unchanged.

    `neurons_fit` may know that its FFN needs nothing, which saves reading streamed experts.
    """
    for block in spec.blocks:
        match block:
            case AttentionSpec():
                _fit_cache(block, layer)
                if block is spec.attention:  # keys from an encoder do not pass this norm
                    _move_into_norm(layer, "attention.norm", ["attention.qkv.weight"])
            case FeedForwardSpec() if not block.outer and not neurons_fit():
                if block.gated and block.activation != "clamped":
                    _balance_neurons(layer)
                routers = [ROUTER] if block.experts and not block.experts.early else []
                _move_into_norm(layer, "ffn.norm", [GATE] + [UP] * block.gated + routers)


def overflows(*matrices: AnyMatrix) -> bool:
    """Streamed ones are read side by side."""
    ends = (
        end
        for together in zip_longest(*map(pieces, matrices))
        for _, piece in filter(None, together)
        for end in in_memory_order(piece).aminmax()
    )
    return any(_LARGEST < abs(end) < torch.inf for end in ends)


def _power_of_two(sizes: Tensor) -> Tensor:
    return sizes.log2().round().exp2()


def _scale_rows(layer: Tensors, linear: str, factors: Tensor) -> None:
    name = f"{linear}.weight"
    layer[name] = changed(layer[name], lambda piece, rows: piece * factors[rows, None])
    if f"{linear}.bias" in layer:
        layer[f"{linear}.bias"] = layer[f"{linear}.bias"] * factors


def _fit_cache(spec: AttentionSpec, layer: Tensors) -> None:
    """Smaller keys are made up for by the queries, and smaller values by the output matrix."""
    block, queries, keys = spec.name, spec.query_rows, spec.kv_heads * spec.head_size
    if spec.value_norm or spec.lender is not None:  # both are small after their norms
        return
    own = slice(queries, queries + 2 * keys)
    rows = layer[f"{block}.qkv.weight"][own]
    # A standardised input is no longer than the root of its width, which bounds any row's result.
    own_norm = block == "attention" and "attention.norm.gain" in layer
    gained = rows * layer["attention.norm.gain"] if own_norm else rows
    bounds = gained.norm(dim=1) * spec.hidden**0.5
    if own_norm and "attention.norm.bias" in layer:
        bounds += (rows @ layer["attention.norm.bias"]).abs()
    if f"{block}.qkv.bias" in layer:
        bounds += layer[f"{block}.qkv.bias"][own].abs()
    gain = spec.rotary.gain if spec.rotary else 1.0
    key_bound = bounds[:keys].max() * 2**0.5 * gain  # a rotation mixes two of them
    key, value = (
        float(_power_of_two(bound / _CACHED_BOUND)) if _LARGEST < bound < torch.inf else 1.0
        for bound in (key_bound, bounds[keys:].max())
    )
    key = 1.0 if spec.head_norms else key  # their norm has made the keys small
    if key != 1 or value != 1:
        sizes = torch.tensor([queries, keys, keys, queries * spec.gated])
        factors = torch.tensor([key, 1 / key, 1 / value, 1]).repeat_interleave(sizes)
        _scale_rows(layer, f"{block}.qkv", factors)
        layer[f"{block}.output.weight"] = layer[f"{block}.output.weight"] * value


def _balance_neurons(layer: Tensors) -> None:
    """Make each neuron's up and down rows about equally large."""
    up, down = layer[UP], layer[DOWN]
    if overflows(up, down):
        downs, ups = (by_row(matrix, lambda rows: rows.abs().amax(1)) for matrix in (down, up))
        ratios = downs / ups
        factors = _power_of_two(ratios.sqrt()).where(ratios.isfinite() & (ratios > 0), 1.0)
        _scale_rows(layer, f"{SEGMENT}.up", factors)
        layer[DOWN] = changed(down, lambda piece, rows: piece / factors[rows, None])


def _move_into_norm(layer: Tensors, norm: str, names: list[str]) -> None:
    """The norm's gain is float32, so it can take the size of the columns that it feeds."""
    if f"{norm}.gain" in layer and overflows(*(layer[name] for name in names)):
        every = (piece for name in names for _, piece in pieces(layer[name]))
        sizes = torch.stack([piece.abs().amax(0) for piece in every]).amax(0)
        factors = _power_of_two(sizes.clamp(min=1))
        for name in names:
            layer[name] = changed(layer[name], lambda piece, _: piece / factors)
        for name in layer.keys() & {f"{norm}.gain", f"{norm}.bias"}:
            layer[name] = layer[name] * factors
