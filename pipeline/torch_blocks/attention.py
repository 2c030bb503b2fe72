"""Attention, between its two projections. Heads are [1, heads, tokens, head_size]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...predictors.ffn import Tensors, linear, normalize
from ...runtime.model.blocks import AttentionSpec, CrossAttentionSpec


def positions_in(lengths: list[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])


def self_attention(
    spec: AttentionSpec,
    layer: Tensors,
    qkv: Tensor,
    lengths: list[int],
    position_bias: Tensor | None,
    borrowed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Its result, and each token's keys and values, which another layer may borrow."""
    sizes = [spec.query_rows, spec.key_rows, spec.key_rows, spec.query_rows * spec.gated]
    *parts, gates = qkv.split(sizes, 1)
    queries, keys, values = _normalized(spec, layer, parts)
    positions = positions_in(lengths)
    if spec.rotary:
        table = torch.from_numpy(spec.rotary.table(max(lengths)))[positions].to(qkv.device)
        queries, keys = (_rotate(spec, part, table) for part in (queries, keys))
    if spec.score_growth:
        growth = torch.from_numpy(spec.scales(positions.numpy()) / spec.scale)
        queries = queries * growth.to(queries)[:, None]
    held = torch.cat([keys, values], 1) if borrowed is None else borrowed
    keys, values = held.chunk(2, 1)
    only_causal = spec.causal and not (spec.max_distance or spec.window or _is_unusual(spec))
    bias = None if only_causal else _bias(spec, max(lengths), position_bias, qkv.device)
    mixed = _attend(spec, layer, queries, keys, values, lengths, lengths, bias)
    return mixed * gates.sigmoid() if spec.gated else mixed, held


def cross_attention(
    spec: CrossAttentionSpec,
    layer: Tensors,
    project: Callable[[Tensors], Tensor],
    lengths: list[int],
    memory: Tensor,
    source_lengths: list[int],
) -> Tensor:
    """`project` multiplies the input, and is given only the queries' rows."""
    name = f"{spec.name}.qkv"
    names = layer.keys() & {f"{name}.weight", f"{name}.bias"}
    queries = project({n: layer[n][: spec.query_rows] for n in names})
    held = linear({n: layer[n][spec.query_rows :] for n in names}, name, memory)
    queries, keys, values = _normalized(spec, layer, [queries, *held.chunk(2, 1)])
    return _attend(spec, layer, queries, keys, values, lengths, source_lengths, None)


def _bias(spec: AttentionSpec, length: int, table: Tensor | None, device: torch.device) -> Tensor:
    steps = torch.arange(length, device=device)
    distance = steps - steps[:, None]
    bias = torch.zeros(1, 1, length, length, device=device)
    if reach := spec.max_distance:
        assert table is not None
        bias = bias + table[:, distance.clamp(-reach, reach) + reach]
    if spec.causal:
        bias = bias.masked_fill(distance > 0, -torch.inf)
    return bias.masked_fill(distance <= -spec.window, -torch.inf) if spec.window else bias


def _normalized(spec: AttentionSpec, layer: Tensors, parts: list[Tensor]) -> list[Tensor]:
    """Each token's queries, keys and values."""
    for index, kind in enumerate(("query", "key", "value")):
        if (gain := layer.get(f"{spec.name}.{kind}_norm.gain")) is not None:
            runs = parts[index].unflatten(1, (-1, len(gain)))
            parts[index] = normalize(spec.norm, layer, f"{spec.name}.{kind}_norm", runs).flatten(1)
    return parts


def _rotate(spec: AttentionSpec, x: Tensor, table: Tensor) -> Tensor:
    heads = x.unflatten(1, (x.shape[1] // spec.head_size, spec.head_size))
    cos, sin = table[:, None].chunk(2, -1)
    first, second, rest = heads.tensor_split([cos.shape[-1], table.shape[-1]], -1)
    return torch.cat(
        [(first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin), rest],
        -1,
    ).flatten(1)


def _attend(
    spec: AttentionSpec,
    layer: Tensors,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_lengths: list[int],
    key_lengths: list[int],
    bias: Tensor | None,
) -> Tensor:
    def by_sequence(x: Tensor, lengths: list[int]) -> list[Tensor]:
        return x.unflatten(1, (-1, spec.head_size)).transpose(0, 1)[None].split(lengths, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own = None if bias is None else bias[..., : q.shape[2], : k.shape[2]]
        if _is_unusual(spec):
            return _attend_plainly(spec, layer.get(f"{spec.name}.sinks"), q, k, v, own)
        return functional.scaled_dot_product_attention(
            q, k, v, own, is_causal=spec.causal and own is None, scale=spec.scale, enable_gqa=True
        )

    held = (by_sequence(x, key_lengths) for x in (keys, values))
    mixed = list(map(attend, by_sequence(queries, query_lengths), *held))
    return torch.cat(mixed, 2)[0].transpose(0, 1).flatten(1)


def _is_unusual(spec: AttentionSpec) -> bool:
    return bool(spec.sinks or spec.score_cap)


def _attend_plainly(
    spec: AttentionSpec, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> Tensor:
    k, v = (x.repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (k, v))
    scores = q @ k.mT * spec.scale
    if spec.score_cap:
        scores = spec.score_cap * (scores / spec.score_cap).tanh()
    scores = scores if bias is None else scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v
