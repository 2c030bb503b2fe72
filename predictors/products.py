"""Products with a whole matrix, or with the rows of each token's experts.

A streamed matrix is read once for a product, and once more if its gradient is taken.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from ..runtime.jit.target import FEATURES, SHORTS_BEAT_FLOATS
from . import fixed_point
from .routing import Routing
from .streamed import AnyMatrix, Streamed, pieces

# MKL leaves AVX-512 unused on AMD processors. Without it, MKL is the faster.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and "avx512f" in FEATURES
_FEWEST_TOKENS, _NARROWEST = 96, 256  # that repay packing the other side
_STRIP = 512
_rough = False


@contextmanager
def rough(bfloat16: bool) -> Iterator[None]:
    """Lets large products round their inputs: to 16-bit integers, or if allowed to bfloat16."""
    global _rough
    before = _rough, torch.get_float32_matmul_precision()
    _rough = True
    torch.set_float32_matmul_precision("medium" if bfloat16 else before[1])
    try:
        yield
    finally:
        _rough = before[0]
        torch.set_float32_matmul_precision(before[1])


# These three are single operations to a torch function mode, which is how gradients are watched.
@wrap_torch_function(lambda x, *_: (x,))
def product(x: Tensor, weight: AnyMatrix, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, by the fastest means."""
    if isinstance(weight, Streamed):
        result = _StreamedProduct.apply(x, weight)
    elif _rough and _suits_fixed_point(x, weight):
        result = _FixedPointProduct.apply(x, weight)
    elif _PREFERS_ONEDNN and _suits_onednn(x, weight):
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    else:
        return functional.linear(x, weight, bias)
    return result if bias is None else result + bias


def gram(x: Tensor) -> Tensor:
    """x.T @ x. It is symmetric, so of a large one only some strips are multiplied."""
    columns, result = x.T.contiguous(), x.new_empty(x.shape[1], x.shape[1])
    for first in range(0, len(columns), _STRIP):
        own = slice(first, first + _STRIP)
        result[first:, own] = strip = product(columns[first:], columns[own])
        result[own, first:] = strip.T
    return result


def _suits_fixed_point(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.ndim == 2 and x.dtype == torch.float32 and not weight.requires_grad
    return (
        SHORTS_BEAT_FLOATS
        and plain
        and len(x) >= _FEWEST_TOKENS
        and min(weight.shape) >= _NARROWEST
    )


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    exact = torch.get_float32_matmul_precision() == "highest" and x.dtype == torch.float32
    large = x.numel() * len(weight) >= 2**30 and weight.is_contiguous()
    return exact and large and x.is_cpu and not torch.is_grad_enabled()


@wrap_torch_function(lambda x, *_: (x,))
def routed_products(x: Tensor, weights: Sequence[Any], routing: Routing) -> Sequence[Tensor]:
    """With the rows of each token's experts only. Streamed matrices are read side by side, since
    a checkpoint may store an expert's gate and up as one tensor."""
    if routing.count == 1:
        return [product(x, weight) for weight in weights]
    if isinstance(weights[0], Streamed):
        return _StreamedDots.apply(x, weights, routing)
    inputs = x.index_select(0, routing.by_expert // routing.experts.shape[1])
    chunks = (weight.chunk(routing.count) for weight in weights)
    return [_each_by_its_expert(inputs, own, routing).flatten(1) for own in chunks]


@wrap_torch_function(lambda factors, *_: (factors,))
def routed_sum(factors: Tensor, rows: AnyMatrix, routing: Routing) -> Tensor:
    """For each token, its experts' rows times their factors, added up."""
    if isinstance(rows, Streamed):
        return _StreamedSum.apply(factors, rows, routing)
    if routing.count == 1:
        return product(factors, rows.T)
    inputs = factors.reshape(routing.experts.numel(), -1).index_select(0, routing.by_expert)
    return _each_by_its_expert(inputs, rows.T.chunk(routing.count, 1), routing).sum(1)


def _each_by_its_expert(inputs: Tensor, weights: Sequence[Tensor], routing: Routing) -> Tensor:
    """From rows in the order of `routing.by_expert`, [tokens, routed, outputs]."""
    found = torch.cat(list(map(product, inputs.split(routing.visits.tolist()), weights)))
    return found.index_select(0, routing.by_expert.argsort()).view(*routing.experts.shape, -1)


def _visits(routing: Routing, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each expert that is reached: its rows, its places in `routing.experts`, its tokens."""
    for expert, places in enumerate(routing.by_expert.split(routing.visits.tolist())):
        if len(places):
            rows = slice(expert * width, (expert + 1) * width)
            yield rows, places, places // routing.experts.shape[1]


def _dots(x: Tensor, weights: Sequence[Streamed], routing: Routing) -> tuple[Tensor, ...]:
    width = weights[0].step
    results = tuple(x.new_empty(len(x), routing.experts.shape[1] * width) for _ in weights)
    for rows, places, tokens in _visits(routing, width):
        inputs = x[tokens]
        for result, weight in zip(results, weights, strict=True):
            result.view(-1, width)[places] = product(inputs, weight.read(rows))
    return results


def _sums(factors: Sequence[Tensor], weights: Sequence[Streamed], routing: Routing) -> Tensor:
    width, total = weights[0].step, factors[0].new_zeros(len(factors[0]), weights[0].shape[1])
    by_visit = [each.reshape(-1, width) for each in factors]
    for rows, places, tokens in _visits(routing, width):
        for own, weight in zip(by_visit, weights, strict=True):
            total.index_add_(0, tokens, product(own[places], weight.read(rows).T))
    return total


class _FixedPointProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return fixed_point.multiply(x, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return fixed_point.multiply(gradients[0], context.weight.T), None


class _StreamedDots(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weights: Sequence[Streamed], routing: Routing
    ) -> tuple[Tensor, ...]:
        context.given = weights, routing
        return _dots(x, weights, routing)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _sums(gradients, *context.given), None, None


class _StreamedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, factors: Tensor, rows: Streamed, routing: Routing) -> Tensor:
        context.given = [rows], routing
        return _sums([factors], [rows], routing)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _dots(gradients[0], *context.given)[0], None, None


class _StreamedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Streamed) -> Tensor:
        context.weight, result = weight, x.new_empty(len(x), len(weight))
        for rows, piece in pieces(weight):
            result[:, rows] = product(x, piece)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), weight = gradients, context.weight
        total = gradient.new_zeros(len(gradient), weight.shape[1])
        for rows, piece in pieces(weight):
            total += product(gradient[:, rows], piece.T)
        return total, None
