"""Causal attention for transformers on a CPU, where torch's own took over twice as long."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IN_STRIPS = "hotcold_in_strips"
_STRIP = 128  # queries; a strip skips the keys after it, and its scores stay in the cache


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [windows, heads, tokens, head_size], and gives tokens before heads."""
    if mask is not None:  # more than plain causality, such as a sliding window
        return sdpa_attention_forward(module, queries, keys, values, mask, **options)
    count, past = queries.shape[2], keys.shape[2] - queries.shape[2]
    scale = options.get("scaling") or queries.shape[3] ** -0.5
    grouped = (queries * scale).to(values.dtype).unflatten(1, (keys.shape[1], -1))
    keys, values = keys.to(values.dtype).contiguous(), values.contiguous()
    strips = []
    for start in range(0, count, _STRIP):
        strip = grouped[:, :, :, start : start + _STRIP]
        shape, end = strip.shape[2:4], past + start + strip.shape[3]
        future = strip.new_full((shape[1], end), -torch.inf).triu(past + start + 1)
        scores = (strip.flatten(2, 3) @ keys[:, :, :end].mT).unflatten(2, shape) + future
        strips.append((scores.softmax(-1).flatten(2, 3) @ values[:, :, :end]).unflatten(2, shape))
    return torch.cat(strips, 3).flatten(1, 2).transpose(1, 2).contiguous(), None


AttentionInterface.register(IN_STRIPS, _attend)
AttentionMaskInterface.register(IN_STRIPS, sdpa_mask)
