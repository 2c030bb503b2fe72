"""The cost model: the bytes that a choice takes and the time that it costs for each token."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
from msgspec import Struct

from .hardware import Disk, Hardware
from .spill import Section, Spill, sections

# A row that does not follow the last one read takes longer, since the processor has fetched
# ahead in vain: by the time for this many bytes, but at least half its own.
JUMP_BYTES = 1152
_CACHED_ROW_BYTES = 512  # a model with shorter rows mostly stays in the processor's cache
SPILL_SECONDS = 530e-6  # planning a layer's reads from the disk, and waiting for the first
_ISSUING_SECONDS = 2e-6  # taken from computing, for each unit that is read
_KNOTS = 1024  # at which a layer's costs on the disk are kept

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
    run: int = 1  # so many neighbours are always selected together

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

    def sections(self, spill: Spill) -> list[Section]:
        return sections(*self.neuron_bytes, spill)

    def disk_read_cost(self, section: Section, spill: Spill, disk: Disk) -> float:
        """A layer of experts can have a million neurons, and hundreds of choices to price."""
        if (section, disk) not in self._disk_totals:
            starts = np.arange(0, self.neurons, section.group)
            routed = np.broadcast_to(self.routed, self.neurons)
            # A neuron's neighbours are its expert's.
            within = np.minimum(1, (self.selected if section.gates else self.kept) / routed)
            within = 1 - np.multiply.reduceat(1 - within.astype(float), starts)
            costs = routed[starts] * disk_cost(within, section.unit_bytes, disk)
            knots = np.unique(np.linspace(0, len(starts), _KNOTS + 1).astype(int))
            self._disk_totals[section, disk] = knots, np.append(0, costs[::-1].cumsum())[knots]
        return float(np.interp(section.cold_units(spill), *self._disk_totals[section, disk]))

    @cached_property
    def _disk_totals(self) -> dict[tuple[Section, Disk], tuple[np.ndarray, np.ndarray]]:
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
    disk_bytes: int = 0
    buffers: Mapping[Section, int] = field(default_factory=dict)  # bytes, beside `ram_bytes`


def buffer_bytes(costs: Iterable[Cost]) -> int:
    """The steps share a buffer for each kind of section."""
    largest: dict[Section, int] = {}
    for section, size in (pair for cost in costs for pair in cost.buffers.items()):
        largest[section] = max(size, largest.get(section, 0))
    return sum(largest.values())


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
    if not (spill := choice.spill):
        return Cost(vram, ram, float(seconds + max(hot / gpu, cold)))

    own, on_disk, buffers = range(cut.neurons, segment.neurons), 0, {}
    for section in segment.sections(spill):
        ram += section.ram_bytes(own, spill) - len(own) * section.record_bytes
        on_disk += spill.neurons * section.record_bytes
        buffers[section] = section.buffer_bytes(spill)
    cold = _with_disk(segment, spill, cold, 0 if choice.dense_on_gpu else seconds, hardware)
    return Cost(vram, ram, float(seconds + max(hot / gpu, cold)), on_disk, buffers)


def _with_disk(
    segment: Segment, spill: Spill, seconds: float, before: float, hardware: Hardware
) -> float:
    """The CPU's time for an FFN, from its `seconds` with all in RAM.

    Reads that can be foreseen overlap that, and the layer's time `before` it. Each side sometimes
    waits for the other, so two such times add as the sides of a right triangle do.
    """
    disk, cpu = hardware.disk, hardware.cpu_bytes_per_second
    assert disk
    early = late = 0.0
    for section in segment.sections(spill):
        reading = segment.disk_read_cost(section, spill, disk) / disk.bytes_per_second
        unmerged = segment.disk_read_cost(section, spill, Disk(disk.bytes_per_second, 0))
        seconds += _ISSUING_SECONDS * unmerged / section.unit_bytes
        if section.gates:
            early = reading
        else:  # the gates are computed once more, to choose what to read
            late = reading + segment.gate_costs[-1] / cpu
    if np.ndim(segment.routed):  # experts serve token after token, so the more room the more hits
        early /= 2 - spill.neurons / segment.neurons
    return SPILL_SECONDS + math.hypot(before + seconds, early) - before + late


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
    return Cost(
        vram_bytes=sum(vram_by_gpu(problem, choices).values()),
        ram_bytes=problem.host_bytes + buffer_bytes(costs) + sum(cost.ram_bytes for cost in costs),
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
