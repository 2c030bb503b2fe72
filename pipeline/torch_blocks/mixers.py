"""Convolutions and recurrent heads. A sequence goes in chunks, each a few matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from ...predictors.ffn import Tensors
from ...runtime.model.mixers import DeltaNetSpec, MixerSpec, RecurrentSpec

_CHUNK = 64


def mix(spec: MixerSpec, layer: Tensors, inputs: Tensor, lengths: list[int]) -> Tensor:
    """All that lies between a mixer's two projections."""
    return torch.cat([_mix_sequence(spec, layer, own) for own in inputs.split(lengths)])


def _mix_sequence(spec: MixerSpec, layer: Tensors, inputs: Tensor) -> Tensor:
    if not isinstance(spec, RecurrentSpec):
        before, after, values = inputs.chunk(3, 1)
        return after * _convolve(layer, before * values)
    convolved, gates, by_head = inputs.tensor_split([spec.channels, spec.channels + spec.inner], 1)
    outputs = _recur(spec, layer, functional.silu(_convolve(layer, convolved)), by_head)
    gates, gates_last = functional.silu(gates), isinstance(spec, DeltaNetSpec)
    groups = (outputs if gates_last else outputs * gates).unflatten(1, (-1, spec.norm_size))
    groups = functional.rms_norm(groups, [spec.norm_size], eps=spec.norm.epsilon)
    return groups.flatten(1) * layer["mixer.inner_norm.gain"] * (gates if gates_last else 1)


def _convolve(layer: Tensors, inputs: Tensor) -> Tensor:
    taps = layer["mixer.convolution"]
    padded, total = functional.pad(inputs, (0, 0, len(taps) - 1, 0)), torch.zeros_like(inputs)
    for first, tap in enumerate(taps):
        total = total.addcmul(padded[first : first + len(inputs)], tap)
    return total + layer.get("mixer.convolution.bias", 0)


def _recur(spec: RecurrentSpec, layer: Tensors, inputs: Tensor, by_head: Tensor) -> Tensor:
    """Within, tensors are [heads, tokens, size]."""
    grouped, values = inputs.tensor_split([-spec.inner], 1)
    both = grouped.unflatten(1, (2, spec.groups, -1)).permute(1, 2, 0, 3)
    values = values.unflatten(1, (spec.heads, -1)).transpose(0, 1)
    steps, strengths = by_head.tensor_split([spec.heads], 1)
    steps = functional.softplus(steps + layer["mixer.step_bias"])
    log_decays, corrects = (
        (-layer["mixer.rates"] * steps).T[..., None],
        isinstance(spec, DeltaNetSpec),
    )
    if corrects:
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(spec.heads // spec.groups, 1)
    strengths = (strengths.sigmoid() if corrects else steps).T[..., None]
    state, outputs = inputs.new_zeros(spec.heads, spec.key_size, spec.value_size), []
    pieces = (each.split(_CHUNK, 1) for each in (queries, keys, values, strengths, log_decays))
    for query, key, value, strength, log_decay in zip(*pieces, strict=True):
        # Summed from each token on, since a difference of two long sums would lose the small terms.
        between = (
            log_decay.expand(-1, -1, key.shape[1]).tril(-1).cumsum(1).clamp(min=-40).exp().tril()
        )
        since_start = log_decay.cumsum(1).clamp(min=-40).exp()
        written = strength * value
        if corrects:  # each token writes only what the state, and the tokens before it, lack
            overlaps = (strength * (key @ key.mT) * between).tril(-1)
            lacking = written - strength * since_start * (key @ state)
            written = torch.linalg.solve_triangular(
                overlaps, lacking, upper=False, unitriangular=True
            )
        outputs.append(since_start * (query @ state) + (query @ key.mT * between) @ written)
        state = since_start[:, -1:] * state + (key.mT * between[:, -1:]) @ written
    result = torch.cat(outputs, 1)
    if corrects:
        result = result / spec.key_size**0.5
    else:
        result = result + layer["mixer.skips"][:, None, None] * values
    return result.transpose(0, 1).flatten(1)
