"""Loops over one vector, written so that LLVM vectorises them."""

import numpy as np

from ...jit.native import helper

ACTIVATIONS = ("relu", "fatrelu", "drelu", "relu2", "silu", "gelu", "gelu_tanh", "clamped")
_RELU, _FATRELU, DRELU, _RELU2, SILU, _GELU, _GELU_TANH, _CLAMPED = range(len(ACTIVATIONS))
_f32 = np.float32
NO_SINK = _f32(-np.inf)


@helper
def _exp(x: np.float32) -> np.float32:
    """Within 4e-6 of the true value, without the library call that would stop vectorisation."""
    power = min(max(x, _f32(-87)), _f32(87)) * _f32(1.4426950409)
    biased = np.int32(power + _f32(127.5))
    r = (power - _f32(np.int32(biased - 127))) * _f32(0.6931471806)
    high = _f32(1 / 6) + r * (_f32(1 / 24) + r * (_f32(1 / 120) + r * _f32(1 / 720)))
    series = _f32(1) + r * (_f32(1) + r * (_f32(0.5) + r * high))
    return series * np.int32(biased << 23).view(_f32)


@helper
def _normal_cdf(x: np.float32) -> np.float32:
    """Abramowitz and Stegun's 26.2.17."""
    t = _f32(1) / (_f32(1) + _f32(0.2316419) * abs(x))
    high = _f32(1.781477937) + t * (_f32(-1.821255978) + t * _f32(1.330274429))
    series = t * (_f32(0.319381530) + t * (_f32(-0.356563782) + t * high))
    # The floor keeps the result out of the subnormal range.
    tail = _f32(0.3989422804) * _exp(max(_f32(-0.5) * x * x, _f32(-40))) * series
    return tail if x < 0 else _f32(1) - tail


@helper
def rectify(values: np.ndarray, threshold: np.float32) -> None:
    for i in range(len(values)):
        values[i] = _f32(0) if values[i] < threshold else values[i]


@helper
def activate(activation: int, threshold: np.float32, values: np.ndarray) -> None:
    if activation <= _RELU2:
        rectify(values, threshold if activation == _FATRELU else _f32(0))
        if activation == _RELU2:
            for i in range(len(values)):
                values[i] *= values[i]
    elif activation == _GELU:
        for i in range(len(values)):
            values[i] *= _normal_cdf(values[i])
    elif activation == SILU:
        for i in range(len(values)):
            values[i] /= _f32(1) + _exp(-values[i])
    elif activation == _CLAMPED:
        for i in range(len(values)):
            x = threshold if values[i] > threshold else values[i]
            values[i] = x / (_f32(1) + _exp(_f32(-1.702) * x))
    else:
        for i in range(len(values)):
            x = values[i]
            values[i] /= _f32(1) + _exp(_f32(-1.5957691216) * (x + _f32(0.044715) * x * x * x))


@helper
def activate_ups(activation: int, threshold: np.float32, values: np.ndarray) -> None:
    if activation == DRELU:
        rectify(values, _f32(0))
    elif activation == _CLAMPED:
        for i in range(len(values)):
            x = threshold if values[i] > threshold else values[i]
            values[i] = _f32(1) + (-threshold if x < -threshold else x)


@helper
def soft_cap(values: np.ndarray, cap: np.float32) -> None:
    """cap * tanh(value / cap)"""
    for i in range(len(values)):
        values[i] = cap - _f32(2) * cap / (_f32(1) + _exp(_f32(2) / cap * values[i]))


@helper
def softmax(values: np.ndarray, sink: np.float32) -> None:
    """`sink` takes its share too. For none, give NO_SINK."""
    # Flipping the low bits of negative floats makes them compare as integers, which vectorises.
    bits = values.view(np.int32)
    top = np.int32(-(2**31))
    for i in range(len(bits)):
        top = max(top, np.int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    largest = np.int32(top ^ (top >> 31 & 0x7FFFFFFF)).view(_f32)
    largest = sink if sink > largest else largest
    total = _f32(0) if sink == NO_SINK else _exp(sink - largest)
    for i in range(len(values)):
        # The floor keeps later products out of the subnormal range, where processors crawl.
        values[i] = _exp(max(values[i] - largest, _f32(-40)))
        total += values[i]
    scale(values, _f32(1) / total)


@helper
def sigmoid(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = _f32(1) / (_f32(1) + _exp(-max(values[i], _f32(-40))))  # the floor as above


@helper
def dot(values: np.ndarray, factors: np.ndarray) -> np.float32:
    total = _f32(0)
    for i in range(len(values)):
        total += values[i] * factors[i]
    return total


@helper
def standardize(source: np.ndarray, target: np.ndarray, centred: int, epsilon: np.float32) -> None:
    mean = squares = _f32(0)
    if centred:
        for i in range(len(source)):
            mean += source[i]
        mean /= _f32(len(source))
    for i in range(len(source)):
        target[i] = source[i] - mean
        squares += target[i] * target[i]
    scale(target, _f32(1) / np.sqrt(squares / _f32(len(source)) + epsilon))


@helper
def rotate(head: np.ndarray, table: np.ndarray) -> None:
    half = len(head) // 2
    first, second, sines = head[:half], head[half:], table[half:]
    for i in range(half):
        a, b = first[i], second[i]
        first[i], second[i] = a * table[i] - b * sines[i], b * table[i] + a * sines[i]


@helper
def scale(values: np.ndarray, factor: np.float32) -> None:
    for i in range(len(values)):
        values[i] *= factor


@helper
def multiply(values: np.ndarray, factors: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] *= factors[i]


@helper
def add(values: np.ndarray, addends: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] += addends[i]


@helper
def add_multiple(values: np.ndarray, addends: np.ndarray, factor: np.float32) -> None:
    for i in range(len(values)):
        values[i] += addends[i] * factor


@helper
def add_products(values: np.ndarray, addends: np.ndarray, factors: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] += addends[i] * factors[i]


@helper
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@helper
def clear(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = 0
