"""How often each neuron's rows are read on the traced text, which says where it should live."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...predictors.ffn import FeedForward, Inputs, Selection
from ...predictors.neighbours import places_by_company
from ...predictors.options import is_crowded
from ...runtime.model.blocks import FeedForwardSpec

_CROWDED_TOKENS = 512  # of each shard


class Counted(NamedTuple):
    selected: Tensor
    kept: Tensor
    summed: Tensor
    places: np.ndarray | None = None  # each neuron's, if not simply the hottest first


def count_routed(ffn: FeedForwardSpec, inputs: Iterator[Inputs]) -> Counted:
    """How often each neuron's expert is routed."""
    if not ffn.experts:
        return Counted(*(torch.ones(ffn.neurons),) * 3)
    visits = torch.stack([shard.routing.visits for shard in inputs]).sum(0).cpu()
    counts = visits.repeat_interleave(ffn.expert_width)
    return Counted(*(_shares(counts, visits, int(visits.sum()) // ffn.experts.routed),) * 3)


def count_selected(ffn: FeedForward, selection: Selection, inputs: Iterator[Inputs]) -> Counted:
    if is_crowded(ffn.spec):
        inputs = (shard.thinned(len(shard) // _CROWDED_TOKENS) for shard in inputs)
    needed = []  # the neurons that each token would need from a disk
    counts, visits, total = torch.zeros(3, ffn.spec.neurons), torch.zeros(1), 0
    for shard in inputs:
        for x, routing in ffn.chunks(shard):
            if selection.contribution_thresholds is None:
                selected, kept = selection.masks(x, routing, ffn.gates(x, routing))
                summed = kept
            else:
                gates, ups = ffn.gates_and_ups(x, routing)
                selected, kept = selection.masks(x, routing, gates)
                summed = selection.summed(kept, routing, gates * ups)
            counts += torch.stack([routing.total(m) for m in (selected, kept, summed)]).cpu()
            visits, total = visits + routing.visits.cpu(), total + len(x)
            if not ffn.spec.experts:
                needed.append((selected if selection.predictor else kept).cpu())
    shares = _shares(counts, visits, total)
    places = places_by_company(shares.sum(0).numpy(), torch.cat(needed)) if needed else None
    return Counted(shares[0], shares[1], shares[2], places)


def _shares(counts: Tensor, visits: Tensor, tokens: int) -> Tensor:
    """Other text will reach an expert that none of these did, so it counts as read once, whole."""
    unseen = (visits == 0).repeat_interleave(counts.shape[-1] // len(visits))
    return (counts + unseen) / tokens
