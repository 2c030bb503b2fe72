"""An order of an FFN's neurons in which neighbours tend to be needed for the same tokens.

Neighbours come from the disk in one read. They are sought only among neurons that are about equally
hot, so that a placement is still a cut.
"""

import numpy as np

_BANDS, _NARROWEST_BAND = 16, 64
_MEMORY = 0.5  # how much the neuron before the last counts, since a read can bridge a short gap


def places_by_company(heat: np.ndarray, needed: np.ndarray) -> np.ndarray | None:
    """Each neuron's place, from masks [tokens, neurons]. None if there is nothing to gain."""
    if len(heat) < _BANDS * _NARROWEST_BAND or needed.all():
        return None
    bands = np.array_split(np.argsort(-heat, kind="stable"), _BANDS)
    return np.argsort(np.concatenate([band[_chain(needed[:, band])] for band in bands]))


def _chain(needed: np.ndarray) -> list[int]:
    """From the first, always on to the one that correlates best with the last few."""
    centred = needed.astype(np.float32) - needed.mean(0, dtype=np.float32)
    centred /= np.linalg.norm(centred, axis=0) + 1e-9
    correlations, chain = centred.T @ centred, [0]
    pull = np.zeros(len(correlations))
    while len(chain) < len(pull):
        pull = _MEMORY * pull + correlations[chain[-1]]
        pull[chain[-1]] = -np.inf
        chain.append(int(pull.argmax()))
    return chain
