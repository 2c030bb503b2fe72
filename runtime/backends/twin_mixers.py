"""The NumPy twin of the mixers, a token at a time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model.batch import Batch
from ..model.mixers import DeltaNetSpec, RecurrentSpec
from ..model.weights import MixerWeights


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


@dataclass
class FloatState:
    floats: np.ndarray

    def copy_from(self, other: FloatState, length: int) -> None:
        self.load(other.floats)

    def save(self, length: int) -> np.ndarray:
        return self.floats.copy()

    def load(self, saved: np.ndarray) -> None:
        self.floats[:] = saved


@dataclass
class ReferenceMixer:
    buffers: dict[str, np.ndarray]
    weights: MixerWeights

    def new_state(self) -> FloatState:
        return FloatState(np.zeros(self.weights.spec.state_floats, np.float32))

    def mix(self, batch: Batch) -> None:
        outputs, rows = [], zip(batch.caches, batch.positions, self.buffers["first"], strict=True)
        for cache, position, inputs in rows:
            state = cache.states[self.weights.name].floats
            if position == 0:
                state[:] = 0
            outputs.append(self._step(state, inputs))
        self.buffers["second"] = np.array(outputs, np.float32)

    def _step(self, state: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        spec = self.weights.spec
        history, matrices = np.split(state, [(spec.taps - 1) * spec.channels])
        if not isinstance(spec, RecurrentSpec):
            before, after, values = np.split(inputs, 3)
            return after * self._convolve(history, before * values)
        convolved = self._convolve(history, inputs[: spec.channels])
        gates, steps, strengths = np.split(
            inputs[spec.channels :], [spec.inner, spec.inner + spec.heads]
        )
        outputs = self._recur(spec, matrices, convolved * sigmoid(convolved), steps, strengths)
        gates, gates_last = gates * sigmoid(gates), isinstance(spec, DeltaNetSpec)
        groups = (outputs if gates_last else outputs * gates).reshape(-1, spec.norm_size)
        groups = groups / np.sqrt((groups**2).mean(1, keepdims=True) + spec.norm.epsilon)
        return groups.ravel() * self.weights.inner_gain * (gates if gates_last else 1)

    def _convolve(self, history: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        seen = np.concatenate([history, inputs]).reshape(-1, len(inputs))
        history[:] = seen[1:].ravel()
        bias = self.weights.convolution_bias
        return (seen * self.weights.convolution).sum(0) + (0 if bias is None else bias)

    def _recur(
        self,
        spec: RecurrentSpec,
        matrices: np.ndarray,
        inputs: np.ndarray,
        steps: np.ndarray,
        strengths: np.ndarray,
    ) -> np.ndarray:
        weights, shape = self.weights, (spec.heads, spec.key_size, spec.value_size)
        assert weights.step_bias is not None and weights.rates is not None
        state = matrices[: np.prod(shape)].reshape(shape)
        grouped = inputs[: -spec.inner].reshape(2, spec.groups, -1)
        queries, keys = both = grouped.repeat(spec.heads // spec.groups, 1)
        values = inputs[-spec.inner :].reshape(spec.heads, -1)
        steps = np.logaddexp(0, steps + weights.step_bias)
        state *= np.exp(-weights.rates * steps)[:, None, None]
        if weights.skips is None:
            queries, keys = both / np.sqrt((both**2).sum(-1, keepdims=True) + 1e-6)
            queries, skipped = queries / spec.key_size**0.5, 0
            written = sigmoid(strengths)[:, None] * (values - np.einsum("hk,hkv->hv", keys, state))
        else:
            written, skipped = steps[:, None] * values, weights.skips[:, None] * values
        state += keys[:, :, None] * written[:, None]
        return (np.einsum("hk,hkv->hv", queries, state) + skipped).ravel()
