"""The cost model: the bytes that a choice takes and the time that it costs for each token."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np
from msgspec import Struct

from .hardware import Hardware

# A row that does not follow the last one read takes longer, since the processor has fetched
# ahead in vain: by the time for this many bytes, but at least half its own and at most all of it.
JUMP_BYTES = 1152

Share = TypeVar("Share", float, np.ndarray)


def read_cost(frequency: Share, row_bytes: float) -> Share:
    """The time, counted in streamed bytes, for a row that is read for this share of tokens."""
    jump = min(max(JUMP_BYTES, row_bytes / 2), row_bytes)
    return frequency * (row_bytes + jump * (1 - frequency))


@dataclass(frozen=True)
class Segment:
    """FFN neurons, hottest first."""

    selected: np.ndarray  # how often each one's gate row is read
    kept: np.ndarray  # how often its other rows are
    row_bytes: int
    other_rows: int  # down, and up if the FFN is gated
    vector_bytes: int = 0  # its norm, biases and thresholds, on any GPU that works on it
    narrowed: tuple[int, int] | None = None  # `ram_bytes`, if RAM holds narrower rows than a GPU

    @property
    def ram_bytes(self) -> tuple[int, int]:
        """Of a neuron's gate row, and of its other rows together."""
        return self.narrowed or (self.row_bytes, self.other_rows * self.row_bytes)

    @property
    def neurons(self) -> int:
        return len(self.selected)

    @cached_property
    def gate_costs(self) -> np.ndarray:
        """Entry n is the cost of the first n neurons."""
        return np.append(0.0, read_cost(self.selected.astype(float), self.ram_bytes[0]).cumsum())

    @cached_property
    def other_costs(self) -> np.ndarray:
        row_bytes = self.ram_bytes[1] / self.other_rows
        costs = self.other_rows * read_cost(self.kept.astype(float), row_bytes)
        return np.append(0.0, costs.cumsum())


@dataclass(frozen=True)
class Step:
    """A layer, the head or an encoder: dense parts that stay together, and any FFN segments."""

    name: str
    vram_bytes: int  # of the dense parts, if they are on the GPU
    ram_bytes: int  # if they are not
    read_bytes: float
    segments: tuple[Segment, ...] = ()
    widening: int = 0  # how many more bytes a GPU reads


@dataclass(frozen=True)
class Problem:
    steps: list[Step]
    host_bytes: int  # always in RAM, scratch included
    scratch_bytes: int  # on each GPU in use
    hardware: Hardware

    @property
    def gpu_overhead(self) -> int:
        return self.hardware.reserve_bytes + self.scratch_bytes


class Cut(Struct, frozen=True, forbid_unknown_fields=True):
    """The GPU holds a segment's first `neurons` whole, and its first `gate_rows` gate rows."""

    neurons: int
    gate_rows: int


class Choice(Struct, frozen=True, forbid_unknown_fields=True):
    dense_on_gpu: bool
    cuts: tuple[Cut, ...] = ()
    gpu: int = 0  # which one

    @property
    def uses_gpu(self) -> bool:
        return self.dense_on_gpu or any(cut.gate_rows for cut in self.cuts)


@dataclass(frozen=True)
class Cost:
    vram_bytes: int
    ram_bytes: int
    seconds: float


def step_cost(step: Step, choice: Choice, hardware: Hardware) -> Cost:
    gpu, cpu = hardware.gpu_bytes_per_second, hardware.cpu_bytes_per_second
    vram, ram = (step.vram_bytes, 0) if choice.dense_on_gpu else (0, step.ram_bytes)
    if choice.dense_on_gpu:
        seconds = hardware.gpu_layer_seconds + (step.read_bytes + step.widening) / gpu
    else:
        seconds = hardware.layer_seconds + step.read_bytes / cpu
    uses_other_device = False
    for segment, cut in zip(step.segments, choice.cuts, strict=True):
        gpu_rows = cut.gate_rows + cut.neurons * segment.other_rows
        cpu_rows = segment.neurons * (1 + segment.other_rows) - gpu_rows
        vram += gpu_rows * segment.row_bytes
        vram += segment.vector_bytes if choice.dense_on_gpu or gpu_rows else 0
        ram += (segment.neurons - cut.gate_rows) * segment.ram_bytes[0]
        ram += (segment.neurons - cut.neurons) * segment.ram_bytes[1]
        uses_other_device |= bool(cpu_rows if choice.dense_on_gpu else gpu_rows)

        # First the GPU computes any gates of cold neurons; then the two sides work at once.
        gates, others = segment.gate_costs, segment.other_costs
        gate_widening = segment.row_bytes / segment.ram_bytes[0]
        other_widening = segment.other_rows * segment.row_bytes / segment.ram_bytes[1]
        hot = gates[cut.neurons] * gate_widening + others[cut.neurons] * other_widening
        cold = gates[-1] - gates[cut.gate_rows] + others[-1] - others[cut.neurons]
        seconds += (gates[cut.gate_rows] - gates[cut.neurons]) * gate_widening / gpu
        seconds += max(hot / gpu, cold / cpu)
    return Cost(vram, ram, float(seconds + uses_other_device * hardware.sync_seconds))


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
        ram_bytes=problem.host_bytes + sum(cost.ram_bytes for cost in costs),
        seconds=sum(c.seconds for c in costs) + handovers * handover_seconds(problem.hardware),
    )


def whole_on(step: Step, gpu: bool) -> Choice:
    counts = (segment.neurons if gpu else 0 for segment in step.segments)
    return Choice(gpu, tuple(Cut(count, count) for count in counts))


def gpu_share(step: Step, choice: Choice) -> float:
    """How much of the step's expected FFN reading the GPU does."""
    pairs = list(zip(step.segments, choice.cuts, strict=True))
    on_gpu = sum(s.gate_costs[cut.gate_rows] + s.other_costs[cut.neurons] for s, cut in pairs)
    return float(on_gpu / (sum(s.gate_costs[-1] + s.other_costs[-1] for s, _ in pairs) or 1))


def gpu_activations(step: Step, choice: Choice) -> float:
    """How many of the neurons that are kept for a token are expected to be on the GPU."""
    pairs = zip(step.segments, choice.cuts, strict=True)
    return float(sum(segment.kept[: cut.neurons].sum() for segment, cut in pairs))
