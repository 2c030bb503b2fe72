"""An order of an FFN's neurons in which neighbours tend to be needed for the same tokens.

Neighbours come from the disk in one read. They are sought only among neurons that are about equally
hot, so that a placement is still a cut.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_BANDS, _NARROWEST_BAND = 16, 64
_MEMORY = 0.5  # how much the neuron before the last counts, since a read can bridge a short gap


def places_by_company(heat: np.ndarray, needed: Tensor) -> np.ndarray | None:
    """Each neuron's place, from masks [tokens, neurons]. None if there is nothing to gain."""
    if len(heat) < _BANDS * _NARROWEST_BAND or needed.all():
        return None
    bands = np.array_split(np.argsort(-heat, kind="stable"), _BANDS)
    by_neuron = needed.T.contiguous()
    chains = [band[_chain(by_neuron[torch.from_numpy(band)])] for band in bands]
    return np.argsort(np.concatenate(chains))


def _chain(needed: Tensor) -> list[int]:
    """Of masks [neurons, tokens]: always on to the one that correlates best with the last few."""
    masks = needed.float()
    centred = functional.normalize(masks.sub_(masks.mean(1, keepdim=True)))
    correlations, chain = (centred @ centred.T).numpy(), [0]
    pull = np.zeros(len(correlations))
    while len(chain) < len(pull):
        pull = _MEMORY * pull + correlations[chain[-1]]
        pull[chain[-1]] = -np.inf
        chain.append(int(pull.argmax()))
    return chain
