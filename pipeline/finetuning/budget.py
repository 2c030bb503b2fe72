"""Spending a budget of tokens or of minutes on the machine at hand."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import count

import psutil
import torch

from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.spec import ModelSpec
from .network import Network
from .recipe import Recipe

PASSES = 3  # of each FFN's fit over its text
_BATCH, _EXPERT_BATCH = 512, 128  # tokens in one of its steps, and of those for a typical expert
_FEWEST_STEPS = 20  # however late a run is
_FEWEST_TIMED_TOKENS = 8192
_LAYER_COST, _END_TO_END_COST = 7.5, 5.5  # of a token, in forward passes
_EXPERTS_START_COST = 2.5  # likewise
_UPDATE_COST = 50  # of a weight in one step, in tokens that could pass forward through it
_TEXT_BYTES = 64  # of RAM allowed for each token of text that is read
_TRAINING_BYTES = 20  # for each parameter: weight, gradient, Adam's two, the original, a cast
_FITTING_BYTES = 16  # the first four of those


class Clock:
    """The seconds spent on a conversion, over all of the runs that it took."""

    def __init__(self) -> None:
        self._zero = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._zero

    def set(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds


def by_steps(steps: int) -> Iterator[float]:
    """For each step, how much of the work is done before it."""
    steps = max(steps, _FEWEST_STEPS)
    return (step / steps for step in range(steps))


def by_clock(clock: Clock, deadline: float) -> Iterator[float]:
    start = clock.seconds
    for step in count():
        done = min((clock.seconds - start) / max(deadline - start, 1e-9), step / _FEWEST_STEPS)
        if done >= 1:
            return
        yield done


def fit_batch(ffn: FeedForwardSpec) -> int:
    """The tokens in a step of the first phase."""
    if not (experts := ffn.experts):
        return _BATCH
    return max(_BATCH, _EXPERT_BATCH * experts.scored // experts.chosen)


def choose_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def training_bytes(spec: ModelSpec) -> int:
    return _TRAINING_BYTES * spec.parameters


def fitting_bytes(spec: ModelSpec) -> int:
    """For the first phase's largest FFN, with all of its experts."""
    return _FITTING_BYTES * max(len(f.rows(0)) * f.neurons * f.hidden for f in spec.ffns)


def fits_whole(spec: ModelSpec, device: torch.device) -> bool:
    return training_bytes(spec) < 0.6 * memory_of(device)


def plan_tokens(recipe: Recipe, network: Network, at_once: int) -> tuple[int, int]:
    """How much text the first phase can use, and both. The second runs `at_once` windows."""
    shares = 1 - recipe.end_to_end, recipe.end_to_end
    if recipe.tokens:
        layers, end_to_end = (share * recipe.tokens for share in shares)
    else:
        forward = 60 * (recipe.minutes or 0) * _tokens_per_second(network)
        costs = token_costs(network.spec, network.window)
        layers = max(_FEWEST_TIMED_TOKENS, shares[0] * forward / costs[0])
        end_to_end = at_once * shares[1] * forward / costs[1]
    # A token has four vectors: in each model's residual stream, and the FFN's input and target.
    token_bytes = 4 * network.spec.hidden * network.dtype.itemsize
    layers = min(layers, memory_of(network.device) / 4 / token_bytes)
    readable = psutil.virtual_memory().total / _TEXT_BYTES
    return int(layers), int(min(layers + end_to_end, readable))


def token_costs(spec: ModelSpec, window: int) -> tuple[float, float]:
    """In each phase, in forward passes. A step also updates the experts that a token passes by."""
    idle = _UPDATE_COST * (spec.parameters / spec.active_parameters - 1)
    start = _EXPERTS_START_COST * sum(bool(ffn.experts) for ffn in spec.ffns) / len(spec.ffns)
    batch = max(map(fit_batch, spec.ffns))
    return _LAYER_COST + start + PASSES * idle / batch, _END_TO_END_COST + idle / window


def _tokens_per_second(network: Network) -> float:
    """Of a forward pass, going by one layer of each kind."""
    ffns, generator = network.spec.ffns, torch.Generator().manual_seed(0)
    # One token over and over would reach only a few experts.
    tokens = torch.randint(network.spec.vocabulary, (1, network.window), generator=generator)
    hidden, seconds = network.embed(tokens), 0.0
    for ffn, layers in Counter(ffns).items():
        block, fastest = network.block(ffns.index(ffn)), float("inf")
        for _ in range(5):
            start = time.perf_counter()
            block(hidden)[0, 0, 0].item()
            fastest = min(fastest, time.perf_counter() - start)
        seconds += layers * fastest
    return network.window / seconds
