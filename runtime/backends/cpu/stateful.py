"""Attention and the mixers, with what they keep of each sequence, bound to their native code."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...model.batch import Batch
from ...model.blocks import AttentionSpec
from ...model.formats import blocks_in
from ...model.kv import kv_row_bytes, padded_size
from ...model.mixers import RecurrentSpec
from ...model.weights import AttentionWeights, MixerWeights
from . import attention, mixers, records
from .kernels import head_kernel, kernel
from .records import Structure, address_of, aligned_zeros, matrix_fields, norm_fields
from .workspace import Workspace


class _KeysAndValues:
    def __init__(self, heads: int, capacity: int, stride: int) -> None:
        memory = aligned_zeros(1, size := 2 * heads * capacity * stride, np.uint8)[0, :size]
        self.rows, self.address = memory.reshape(-1, capacity, stride), address_of(memory)

    def copy_from(self, other: _KeysAndValues, length: int) -> None:
        self.load(other.rows[:, :length])

    def save(self, length: int) -> np.ndarray:
        return self.read_rows(0, length)

    def load(self, saved: np.ndarray) -> None:
        self.write_rows(0, saved)

    def read_rows(self, first: int, count: int) -> np.ndarray:
        return self.rows[:, first : first + count].copy()

    def write_rows(self, first: int, rows: np.ndarray) -> None:
        self.rows[:, first : first + rows.shape[1]] = rows


def _head_kernels(spec: AttentionSpec) -> dict[str, int]:
    own = partial(head_kernel, format=spec.kv, width=padded_size(spec.head_size))
    kernels = {"store": own("store"), "expand": own("expand")}
    if spec.kv == "f16":
        kernels |= {"score": kernel("dot"), "mix": kernel("add")}
    else:
        kernels |= {"score": own("score"), "mix": own("mix"), "hadamard": own("rotate")}
    return {name: function.address for name, function in kernels.items()}


class CpuAttention:
    def __init__(self, work: Workspace, weights: AttentionWeights) -> None:
        spec, (query_norm, key_norm, value_norm) = weights.spec, weights.head_norms
        capacity, stride = spec.capacity(work.context), kv_row_bytes(spec.head_size, spec.kv)
        self.shape = spec.kv_heads, capacity, stride
        block = Structure(
            records.ATTENTION,
            owner=weights,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            causal=spec.causal,
            window=spec.window,
            key_rows=spec.key_rows,
            gated=spec.gated,
            sinks=address_of(weights.sinks),
            scale=spec.scale,
            score_cap=spec.score_cap,
            score_growth=spec.score_growth,
            growth_period=spec.growth_period,
            rotary=address_of(work.rotary_table(spec.rotary)),
            rotated=spec.rotated,
            position_bias=address_of(weights.position_bias),
            max_distance=spec.max_distance,
            deferred=weights.deferred,
            head_stride=stride * capacity,
            stride=stride,
            width=padded_size(spec.head_size),
            blocks=blocks_in(spec.head_size),
            **_head_kernels(spec),
            capacity=capacity,
            ring=address_of(work.ring(capacity)),
            norm=norm_fields(weights.norm),
            query_norm=norm_fields(query_norm),
            key_norm=norm_fields(key_norm),
            value_norm=norm_fields(value_norm),
            qkv=matrix_fields(weights.qkv, "dot"),
            output=matrix_fields(weights.output, "dot"),
        )
        self.work, self.name, self.stores = work, weights.name, spec.causal and spec.lender is None
        self.run = work.bind(attention.run_attention, block)
        if weights.deferred:
            self.add_held = work.bind(attention.finish_attention, block)

    def new_state(self) -> _KeysAndValues:
        return _KeysAndValues(*self.shape)

    def store(self, batch: Batch) -> None:
        self.work.list_states(batch, self.name)
        self.run(True, False)

    def attend(self, batch: Batch) -> None:
        self.work.list_states(batch, self.name)
        self.run(self.stores, True)

    def finish(self, batch: Batch) -> None:
        self.add_held()


class _Floats:
    def __init__(self, count: int) -> None:
        self.floats = aligned_zeros(1, count)[0]
        self.address = address_of(self.floats)

    def copy_from(self, other: _Floats, length: int) -> None:
        self.load(other.floats)

    def save(self, length: int) -> np.ndarray:
        return self.floats.copy()

    def load(self, saved: np.ndarray) -> None:
        self.floats[:] = saved


class CpuMixer:
    def __init__(self, work: Workspace, weights: MixerWeights) -> None:
        spec, fields = weights.spec, {"convolve_channels": mixers.convolve_channels.address}
        sizes = ["taps", "channels"]
        if isinstance(spec, RecurrentSpec):
            sizes += ["heads", "groups", "key_size", "value_size", "norm_size"]
            fields |= {"scan_head": mixers.scan_head.address}
            fields |= {"gate_token": mixers.gate_token.address}
        vectors = ("convolution", "convolution_bias", "step_bias", "rates", "skips", "inner_gain")
        fields |= {name: getattr(spec, name) for name in sizes}
        fields |= {name: address_of(getattr(weights, name)) for name in vectors}
        block = Structure(records.MIXER, owner=weights, epsilon=spec.norm.epsilon, **fields)
        self.work, self.weights, self.run = work, weights, work.bind(mixers.run_mixer, block)

    def new_state(self) -> _Floats:
        return _Floats(self.weights.spec.state_floats)

    def mix(self, batch: Batch) -> None:
        self.work.list_states(batch, self.weights.name)
        self.run()
