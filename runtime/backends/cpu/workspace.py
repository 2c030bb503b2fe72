"""The buffers and threads that all of a model's blocks share."""

from collections.abc import Callable

import numpy as np

from ...jit.native import Native
from ...model.backend import SPARE_BUFFERS
from ...model.batch import BATCH, Batch
from ...model.blocks import CHUNK, STRIPE, AttentionSpec, FeedForwardSpec, RotarySpec
from ...model.formats import GROUP
from ...model.kv import padded_size
from ...model.spec import ModelSpec
from . import attention, experts, feed_forward, linear, prefilling, records
from .combining import scratch_floats
from .groups import INPUT_BYTES_PER_GROUP
from .kernels import kernel
from .pool import Pool
from .records import Structure, address_of, aligned_zeros

BufferShapes = dict[str, tuple[int, int]]


def padded(width: int) -> int:
    return -(-width // GROUP) * GROUP


def as_input(width: int) -> int:
    """Words, with its eight-bit form."""
    return padded(width) // GROUP * INPUT_BYTES_PER_GROUP // 4


def _for_attention(spec: AttentionSpec, context: int, threads: int) -> BufferShapes:
    width = padded_size(spec.head_size)
    return {
        "inputs": (CHUNK, as_input(spec.query_rows)),
        "qkv": (CHUNK, spec.qkv_rows),
        "head": (threads, width),
        "shares": (threads, spec.capacity(context)),
        "scratch": (threads, attention.tile_floats(width)),
    }


def _for_ffn(spec: FeedForwardSpec, threads: int) -> BufferShapes:
    portions = feed_forward.count_portions(spec.routed_neurons, spec.hidden)
    per_portion = spec.neurons // portions + STRIPE
    if spec.experts:
        per_portion = spec.experts.routed * (spec.expert_width // portions + experts.STRIPE)
    slots, visits = BATCH * portions, CHUNK * spec.routed_neurons // spec.expert_width
    return {
        "activations": (visits, spec.expert_width),
        "visitors": (1, visits),
        "first_visits": (1, spec.expert_count + 2),
        "sums": (threads, CHUNK * GROUP),
        "router_logits": (CHUNK, spec.expert_count),
        "routing": (CHUNK, spec.expert_count),
        "features": (BATCH, as_input(spec.neurons)),
        "scores": (BATCH, spec.neurons),
        "gates": (BATCH, spec.neurons),
        "counts": (slots, 3),
        "selected": (slots, per_portion),
        "kept": (slots, per_portion),
        "factors": (slots, per_portion),
        "partial_sums": (slots, padded(spec.hidden)),
        "scratch": (threads, BATCH * (per_portion + 32)),
        "located": (threads, max(per_portion, spec.expert_width)),
    }


def _for_steps(spec: ModelSpec) -> BufferShapes:
    rows, width = CHUNK if spec.scratch_width else 1, spec.scratch_width
    spare = zip(SPARE_BUFFERS, (spec.hidden, spec.hidden, width, width), strict=True)
    return {name: (rows, count) for name, count in spare} | {"inputs": (rows, as_input(width))}


def _buffer_shapes(spec: ModelSpec, context: int, threads: int) -> BufferShapes:
    """The largest that any block asks for."""
    shapes = {
        "hidden": (CHUNK, spec.hidden),
        "inputs": (CHUNK, as_input(spec.hidden)),
        "held": (CHUNK if any(layer.parallel for layer in spec.decoder) else 1, spec.hidden),
        "logits": (BATCH, spec.vocabulary),
        "scratch": (threads, max(scratch_floats(CHUNK), 2 * CHUNK * linear.PROMPT_ROWS)),
    }
    asked = [_for_steps(spec)] + [_for_attention(a, context, threads) for a in set(spec.attentions)]
    asked += [_for_ffn(b, threads) for b in set(spec.blocks) if isinstance(b, FeedForwardSpec)]
    for own in asked:
        for name, (rows, count) in own.items():
            most_rows, most = shapes.get(name, (0, 0))
            shapes[name] = max(rows, most_rows), max(count, most)
    shapes["gathered"] = threads, CHUNK * (shapes["inputs"][1] + 32) * spec.has_experts
    # One more cache line takes the kernels' overrun, and keeps rows from sharing cache sets.
    return {name: (rows, count + 16) for name, (rows, count) in shapes.items()}


def _function_addresses(spec: ModelSpec) -> dict[str, int]:
    functions = {
        "pack_input": kernel("pack_input"),
        "prepare_input": linear.prepare_input,
        "project_rows": linear.project_rows,
        "prepare_heads": attention.prepare_heads,
        "attend_token": attention.attend_token,
        "attend_tile": attention.attend_tile,
        "multiply_tile": kernel("multiply_tile"),
        "advance_softmax": kernel("advance_softmax"),
        "run_portion": feed_forward.run_portion,
        "sum_portions": feed_forward.sum_portions,
        "activate_neurons": prefilling.activate_neurons,
        "combine_columns": prefilling.combine_columns,
    }
    if spec.has_experts:
        functions |= {
            "score_experts": experts.score_experts,
            "route_token": experts.route_token,
            "score_portion": feed_forward.score_portion,
        }
    return {name: function.address for name, function in functions.items()}


class Workspace:
    def __init__(self, spec: ModelSpec, context: int, threads: int) -> None:
        self.context, self.pool = context, Pool(threads)
        shapes = _buffer_shapes(spec, context, threads)
        self.buffers = {name: aligned_zeros(*shape) for name, shape in shapes.items()}
        self.hidden = self.buffers["hidden"][:, : spec.hidden]
        self.positions, self.states, self.source_lengths = np.zeros((3, CHUNK), np.int64)
        rows = (count for name, (_, count) in shapes.items() if name != "gathered")
        every_row = np.arange(max(rows), dtype=np.int32)
        self._tables: dict[RotarySpec, np.ndarray] = {}
        self._rings: dict[int, np.ndarray] = {}
        self._structure = Structure(
            records.WORKSPACE,
            owner=every_row,
            pool=self.pool.address,
            threads=threads,
            width=spec.hidden,
            every_row=address_of(every_row),
            positions=address_of(self.positions),
            states=address_of(self.states),
            source_lengths=address_of(self.source_lengths),
            functions=_function_addresses(spec),
            **{name: (address_of(rows), rows.strides[0]) for name, rows in self.buffers.items()},
        )

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        rows, decoding, fields = len(batch), batch.mode != "prefill", self._structure.fields
        if not 0 < rows <= (BATCH if decoding else CHUNK):
            raise IndexError(f"a batch of {rows} tokens does not fit the buffers")
        positions, caches = batch.positions, batch.caches
        ends = positions if decoding else (positions[0], positions[-1])
        if not 0 <= min(ends) <= max(ends) < self.context:
            raise IndexError(f"positions up to {max(ends) + 1} are outside the cache")
        self.hidden[:rows] = hidden
        if decoding:
            for row, cache in enumerate(caches):
                self.positions[row], self.source_lengths[row] = positions[row], cache.source_length
        else:  # of one sequence
            self.positions[:rows] = np.arange(positions[0], positions[0] + rows)
            self.source_lengths[:rows] = caches[0].source_length
        fields["tokens"], fields["decoding"] = rows, decoding

    def read(self) -> np.ndarray:
        return self.hidden[: self._structure.fields["tokens"]].copy()

    def list_states(self, batch: Batch, name: str) -> None:
        """For the block that runs next."""
        if batch.mode == "prefill":  # of one sequence
            self.states[: len(batch)] = batch.caches[0].states[name].address
            return
        for row, cache in enumerate(batch.caches):
            self.states[row] = cache.states[name].address

    def rotary_table(self, rotary: RotarySpec | None) -> np.ndarray | None:
        if rotary and rotary not in self._tables:
            self._tables[rotary] = rotary.table(self.context)
        return self._tables[rotary] if rotary else None

    def ring(self, capacity: int) -> np.ndarray:
        """A state's rows in order, from wherever a window starts."""
        rows = np.arange(2 * capacity + 16, dtype=np.int32) % capacity
        return self._rings.setdefault(capacity, rows)

    def bind(self, function: Native, block: Structure) -> Callable[..., None]:
        """A block's native function, with the workspace and the block as its first arguments."""
        run, wake, work = function.run, self.pool.wake, self._structure.address

        def bound(*arguments: int) -> None:
            wake()
            run(work, block.address, *arguments)

        return bound
