"""The cost model: the bytes that a choice takes and the time that it costs for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
from msgspec import Struct

from .buffer import buffer_bytes
from .hardware import Disk, Hardware

# A row that does not follow the last one read takes longer, since the processor has fetched
# ahead in vain: by the time for this many bytes, but at least half its own.
JUMP_BYTES = 1152
_CACHED_ROW_BYTES = 512  # a model with shorter rows mostly stays in the processor's cache
SPILL_SECONDS = 500e-6  # planning a layer's reads from the disk, and waiting for the first
_TOTALLED = 256  # neurons whose costs on the disk are kept as one sum

Share = TypeVar("Share", float, np.ndarray)


def read_cost(frequency: Share, row_bytes: float, routed: Share | float = 1.0) -> Share:
    """The time, counted in streamed bytes, for a row that is read for this share of tokens.

    A row's neighbours are its expert's, so only the tokens `routed` to that can make it a jump.
    """
    jump = max(JUMP_BYTES, row_bytes / 2) if row_bytes >= _CACHED_ROW_BYTES else row_bytes
    return frequency * (row_bytes + jump * (1 - frequency / routed))


def disk_cost(frequency: np.ndarray, record_bytes: int, disk: Disk) -> np.ndarray:
    """As `read_cost`. A read also pays for the gap after it, unless starting anew costs less."""
    idle = 1 - frequency
    return record_bytes * (frequency + idle * (1 - idle ** (disk.gap_bytes / record_bytes)))


@dataclass(frozen=True)
class Segment:
    """FFN neurons, hottest first."""

    selected: np.ndarray  # how often each one's gate row is read
    kept: np.ndarray  # how often its other rows are
    row_bytes: int  # of a gate row
    other_rows: int  # down, and up if the FFN is gated
    vector_bytes: int = 0  # its norm, biases and thresholds, on any GPU that works on it
    other_bytes: int | None = None  # of its other rows together, if in other formats
    routed: np.ndarray | float = 1.0  # how often each one's expert is
    summed: np.ndarray | None = None  # how often its down row is read, if not whenever it is kept

    @property
    def neuron_bytes(self) -> tuple[int, int]:
        """Of a neuron's gate row, and of its other rows together."""
        return self.row_bytes, self.other_bytes or self.other_rows * self.row_bytes

    @property
    def neurons(self) -> int:
        return len(self.selected)

    @cached_property
    def gate_costs(self) -> np.ndarray:
        """Entry n is the cost of the first n neurons."""
        costs = read_cost(self.selected.astype(float), self.neuron_bytes[0], self.routed)
        return np.append(0.0, costs.cumsum())

    @cached_property
    def other_costs(self) -> np.ndarray:
        row_bytes = self.neuron_bytes[1] / self.other_rows
        up, down = (
            read_cost(frequency.astype(float), row_bytes, self.routed)
            for frequency in (self.kept, self.kept if self.summed is None else self.summed)
        )
        return np.append(0.0, ((self.other_rows - 1) * up + down).cumsum())

    def record_bytes(self, with_gate: bool) -> int:
        """What the disk holds of one neuron."""
        return with_gate * self.neuron_bytes[0] + self.neuron_bytes[1]

    def disk_frequencies(self, spill: "Spill") -> np.ndarray:
        """How often each neuron on the disk is needed."""
        frequencies = self.selected if spill.gates else self.kept
        return frequencies[self.neurons - spill.neurons :].astype(float)

    def disk_read_cost(self, spill: "Spill", disk: Disk) -> float:
        """A layer of experts can have a million neurons, and hundreds of choices to price."""

        def costs(neurons: slice) -> np.ndarray:
            needed = (self.selected if spill.gates else self.kept)[neurons].astype(float)
            if spill.cached:  # as if one token said nothing of the next, which understates the hits
                needed *= 1 - needed * (1 - needed)
            routed = np.broadcast_to(self.routed, self.neurons)[neurons]
            within = np.minimum(1, needed / routed)  # a neuron's neighbours are its expert's
            return routed * disk_cost(within, self.record_bytes(spill.gates), disk)

        key, totals = (spill.gates, spill.cached > 0, disk), self._disk_totals
        if key not in totals:
            totals[key] = np.add.reduceat(costs(slice(None)), range(0, self.neurons, _TOTALLED))
        first = self.neurons - spill.neurons
        whole = -(-first // _TOTALLED)
        return float(costs(slice(first, whole * _TOTALLED)).sum() + totals[key][whole:].sum())

    @cached_property
    def _disk_totals(self) -> dict[tuple[bool, bool, Disk], np.ndarray]:
        return {}


@dataclass(frozen=True)
class Step:
    """A layer, the head or an encoder: dense parts that stay together, and any FFN neurons."""

    name: str
    vram_bytes: int  # of the dense parts, if they are on the GPU
    ram_bytes: int  # if they are not
    read_bytes: float
    segment: Segment | None = None
    shortcut_bytes: int = 0  # how many more a GPU reads, since it has no coarse copies
    lender: int | None = None  # the step whose state it reads, so that they must share a device


@dataclass(frozen=True)
class Problem:
    steps: list[Step]
    host_bytes: int  # always in RAM, scratch included
    scratch_bytes: int  # on each GPU in use
    hardware: Hardware

    @property
    def gpu_overhead(self) -> int:
        return self.hardware.reserve_bytes + self.scratch_bytes

    @property
    def lenders(self) -> dict[int, int]:
        """For each step that has one."""
        return {i: step.lender for i, step in enumerate(self.steps) if step.lender is not None}


class Cut(Struct, frozen=True, forbid_unknown_fields=True):
    """The GPU holds a segment's first `neurons` whole, and its first `gate_rows` gate rows."""

    neurons: int
    gate_rows: int


class Spill(Struct, frozen=True, forbid_unknown_fields=True):
    """The disk holds a segment's last `neurons`, and RAM a cache for `cached` of those."""

    neurons: int
    gates: bool  # else their gate rows stay in RAM, and decide which are read
    cached: int = 0


class Choice(Struct, frozen=True, forbid_unknown_fields=True):
    dense_on_gpu: bool
    cut: Cut | None = None  # if the step has a segment
    gpu: int = 0  # which one
    spill: Spill | None = None

    @property
    def gpu_neurons(self) -> int:
        return self.cut.neurons if self.cut else 0

    @property
    def gpu_gate_rows(self) -> int:
        return self.cut.gate_rows if self.cut else 0

    @property
    def disk_neurons(self) -> int:
        return self.spill.neurons if self.spill else 0

    @property
    def uses_gpu(self) -> bool:
        return self.dense_on_gpu or self.gpu_gate_rows > 0

    @property
    def dense_device(self) -> int | None:
        """The GPU that has the dense parts. None is the CPU."""
        return self.gpu if self.dense_on_gpu else None


def keeps_together(choices: Sequence[Choice], lenders: Mapping[int, int]) -> bool:
    """Whether each step that has a lender is on that one's device."""
    return all(choices[a].dense_device == choices[b].dense_device for a, b in lenders.items())


@dataclass(frozen=True)
class Cost:
    vram_bytes: int
    ram_bytes: int
    seconds: float
    disk_bytes: int = 0  # a step's are read into one buffer, which all the steps share

    @property
    def buffer_bytes(self) -> int:
        return buffer_bytes(self.disk_bytes)


def step_cost(step: Step, choice: Choice, hardware: Hardware) -> Cost:
    gpu, cpu = hardware.gpu_bytes_per_second, hardware.cpu_bytes_per_second
    vram, ram = (step.vram_bytes, 0) if choice.dense_on_gpu else (0, step.ram_bytes)
    if choice.dense_on_gpu:
        seconds = hardware.gpu_layer_seconds + (step.read_bytes + step.shortcut_bytes) / gpu
    else:
        seconds = hardware.layer_seconds + step.read_bytes / cpu
    if not (segment := step.segment) or not (cut := choice.cut):
        return Cost(vram, ram, seconds)

    gpu_rows = cut.gate_rows + cut.neurons * segment.other_rows
    cpu_rows = segment.neurons * (1 + segment.other_rows) - gpu_rows
    vram += cut.gate_rows * segment.neuron_bytes[0] + cut.neurons * segment.neuron_bytes[1]
    vram += segment.vector_bytes if choice.dense_on_gpu or gpu_rows else 0
    ram += (segment.neurons - cut.gate_rows) * segment.neuron_bytes[0]
    ram += (segment.neurons - cut.neurons) * segment.neuron_bytes[1]
    seconds += hardware.sync_seconds if (cpu_rows if choice.dense_on_gpu else gpu_rows) else 0

    # First the GPU computes any gates of cold neurons; then the two sides work at once.
    gates, others = segment.gate_costs, segment.other_costs
    hot = gates[cut.neurons] + others[cut.neurons]
    cold = (gates[-1] - gates[cut.gate_rows] + others[-1] - others[cut.neurons]) / cpu
    seconds += (gates[cut.gate_rows] - gates[cut.neurons]) / gpu
    on_disk = 0
    if spill := choice.spill:
        record = segment.record_bytes(spill.gates)
        on_disk = spill.neurons * record
        ram += spill.cached * record - on_disk
        cold = _with_disk(segment, spill, cold, hardware)
    return Cost(vram, ram, float(seconds + max(hot / gpu, cold)), on_disk)


def _with_disk(segment: Segment, spill: Spill, seconds: float, hardware: Hardware) -> float:
    """The CPU's time, from its `seconds` with all in RAM. It computes the resident neurons while
    the others are read, and those afterwards."""
    disk, cpu, first = hardware.disk, hardware.cpu_bytes_per_second, -1 - spill.neurons
    assert disk
    gates, others = ((c[-1] - c[first]) / cpu for c in (segment.gate_costs, segment.other_costs))
    reading = segment.disk_read_cost(spill, disk)
    waiting = max(seconds - gates - others, reading / disk.bytes_per_second)
    choosing = 0 if spill.gates else gates
    return SPILL_SECONDS + choosing + waiting + gates + others


def handover_seconds(hardware: Hardware) -> float:
    """Between successive steps, from the CPU to a GPU or back."""
    return hardware.sync_seconds / 2


def vram_by_gpu(problem: Problem, choices: list[Choice]) -> dict[int, int]:
    """For the GPUs that are used, with each one's reserve and scratch."""
    vram: dict[int, int] = {}
    for step, choice in zip(problem.steps, choices, strict=True):
        if choice.uses_gpu:
            size = step_cost(step, choice, problem.hardware).vram_bytes
            vram[choice.gpu] = vram.get(choice.gpu, problem.gpu_overhead) + size
    return vram


def total_cost(problem: Problem, choices: list[Choice]) -> Cost:
    pairs = zip(problem.steps, choices, strict=True)
    costs = [step_cost(step, choice, problem.hardware) for step, choice in pairs]
    handovers = sum(
        a.dense_on_gpu + b.dense_on_gpu
        for a, b in pairwise(choices)
        if (a.dense_on_gpu, a.gpu) != (b.dense_on_gpu, b.gpu)
    )
    buffer = max(cost.buffer_bytes for cost in costs)
    return Cost(
        vram_bytes=sum(vram_by_gpu(problem, choices).values()),
        ram_bytes=problem.host_bytes + buffer + sum(cost.ram_bytes for cost in costs),
        seconds=sum(c.seconds for c in costs) + handovers * handover_seconds(problem.hardware),
        disk_bytes=sum(cost.disk_bytes for cost in costs),
    )


def whole_on(step: Step, gpu: bool) -> Choice:
    count = step.segment.neurons if step.segment and gpu else 0
    return Choice(gpu, Cut(count, count) if step.segment else None)


def all_in_ram(problem: Problem) -> Cost:
    return total_cost(problem, [whole_on(step, gpu=False) for step in problem.steps])


def gpu_share(step: Step, choice: Choice) -> float:
    """How much of the step's expected FFN reading the GPU does."""
    if not step.segment:
        return 0.0
    gates, others = step.segment.gate_costs, step.segment.other_costs
    on_gpu = gates[choice.gpu_gate_rows] + others[choice.gpu_neurons]
    return float(on_gpu / (gates[-1] + others[-1] or 1))


def gpu_activations(step: Step, choice: Choice) -> float:
    """How many of the neurons that are kept for a token are expected to be on the GPU."""
    return float(step.segment.kept[: choice.gpu_neurons].sum()) if step.segment else 0.0
