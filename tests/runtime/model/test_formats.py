import gguf
import numpy as np
import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.model.formats import (
    LEVELS,
    UNEVEN_LEVELS,
    decode,
    encode,
    from_levels,
    nearest_scales,
    plain_blocks,
    row_bytes,
)
from hotcold.runtime.system.tensor_files import map_tensors, write_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from same_weights import dequantised

# Of a block's largest weight
STEPS = {"f16": 2**-11, "q8_0": 0.57 / 127, "q4_0": 1.01 / 8, "q3": 1.2 / 4, "mxfp4": 1 / 5}
STEPS |= {"nl4": 0.2, "nl3": 0.35, "nl2": 0.55}


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(STEPS)), st.integers(1, 5), st.integers(1, 700))
def test_every_weight_comes_back_within_a_step(format, rows, width):
    weights = np.random.default_rng(width).standard_normal((rows, width), dtype=np.float32)
    encoded = encode(weights, format)
    assert encoded.shape == (rows, row_bytes(width, format))
    error = np.abs(decode(encoded, format, width) - weights)
    for first in range(0, width, 32):
        block = np.s_[:, first : first + 32]
        assert (error[block].max(1) <= STEPS[format] * np.abs(weights[block]).max(1)).all()


def test_the_documented_byte_layout():
    """Two blocks: their scales, then the 4-byte words of each in turn."""
    levels = np.concatenate([np.arange(96, 128), -np.arange(96, 128)])
    encoded = encode((levels * np.repeat([0.5, 2], 32))[None], "q8_0")[0]
    assert encoded[:4].view(np.float16).tolist() == [0.5, 2]
    assert encoded[4:16].view(np.int8).tolist() == [
        96,
        97,
        98,
        99,
        -96,
        -97,
        -98,
        -99,
        100,
        101,
        102,
        103,
    ]


@pytest.mark.parametrize("format", STEPS)
def test_zeros_stay_zeros_and_overflow_is_refused(format):
    assert not decode(encode(np.zeros((2, 40)), format), format, 40).any()
    for bad, message in ((np.nan, "not finite"), (1e9, "cannot hold")):
        with pytest.raises(HotcoldError, match=message):
            encode(np.full((1, 8), bad), format)


def test_weights_beyond_float16_are_held_by_the_format_that_is_named():
    weights = np.full((1, 8), 2.0**17, np.float32)
    with pytest.raises(HotcoldError, match="Give --weights q4_0"):
        encode(weights, "f16")
    assert (decode(encode(weights, "q4_0"), "q4_0", 8) == weights).all()


@pytest.mark.parametrize("format", LEVELS)
@pytest.mark.parametrize("blocks", [1, 8, 11])
def test_any_levels_and_scales_are_stored_exactly(format, blocks):
    rng, (lowest, highest) = np.random.default_rng(0), LEVELS[format]
    levels = rng.integers(lowest, highest + 1, (50, blocks, 32))
    wanted = rng.choice([-1, 1], (50, blocks)) * 2 ** rng.uniform(-12, 3.9, (50, blocks))
    scales = nearest_scales(wanted, format)
    np.testing.assert_allclose(scales, wanted, rtol=1 / 16)
    stored = from_levels(levels, scales, format)
    weights = (levels * scales[..., None]).reshape(50, -1)
    assert np.array_equal(decode(stored, format, 32 * blocks), weights)
    assert np.array_equal(dequantised(stored, 32 * blocks), weights)  # as the manual lays them out


@pytest.mark.parametrize("format", UNEVEN_LEVELS)
@pytest.mark.parametrize("blocks", [1, 8, 11])
def test_uneven_levels_are_stored_and_widened_exactly(format, blocks):
    rng, table = np.random.default_rng(0), UNEVEN_LEVELS[format]
    levels = rng.choice(table, (50, blocks, 32))
    wanted = rng.choice([-1, 1], (50, blocks)) * 2 ** rng.uniform(-10, 5.9, (50, blocks)) / table[0]
    scales = nearest_scales(wanted, format)
    np.testing.assert_allclose(scales, wanted, rtol=1 / 16)
    stored = from_levels(levels, scales, format)
    weights = (levels * scales[..., None]).reshape(50, -1)
    assert np.array_equal(decode(stored, format, 32 * blocks), weights)
    assert np.array_equal(dequantised(stored, 32 * blocks, format), weights)
    as_gguf = plain_blocks(stored, format).reshape(50, -1)
    assert np.array_equal(gguf.dequantize(as_gguf, gguf.GGMLQuantizationType.Q8_0), weights)


@pytest.mark.parametrize(("uneven", "even"), [("nl4", "q4_0"), ("nl3", "q3")])
def test_uneven_levels_lose_less_in_no_more_bytes(uneven, even):
    weights = np.random.default_rng(0).standard_normal((100, 256), dtype=np.float32) / 50
    ours, theirs = (
        np.square(decode(encode(weights, f), f, 256) - weights).sum() for f in (uneven, even)
    )
    assert ours < 0.85 * theirs and row_bytes(256, uneven) <= row_bytes(256, even)
    weights[:, 5] = 10
    assert np.abs(decode(encode(weights, uneven), uneven, 256)[:, :5]).max() == 0  # not far off
    with pytest.raises(HotcoldError, match="Give --weights q4_0"):
        encode(np.full((1, 8), 61.0), uneven)


@pytest.mark.parametrize("blocks", [1, 8, 11])
def test_any_mxfp4_values_are_stored_exactly(blocks):
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.MXFP4
    theirs = rng.integers(256, size=(200, blocks, 17), dtype=np.uint8)
    theirs[..., 0] = rng.integers(60, 140, (200, blocks))
    theirs[..., 1:] &= rng.integers(256, size=(200, blocks, 1), dtype=np.uint8)  # so, few levels
    weights = gguf.dequantize(theirs.reshape(200, -1), kind)
    stored = encode(weights, "mxfp4")
    assert np.array_equal(decode(stored, "mxfp4", 32 * blocks), weights)
    assert np.array_equal(dequantised(stored, 32 * blocks), weights)
    as_gguf = plain_blocks(stored, "mxfp4").reshape(200, -1)
    assert np.array_equal(gguf.dequantize(as_gguf, kind), weights)


def test_tensor_files_are_aligned_safetensors(tmp_path):
    tensors = {
        "odd": np.arange(7, dtype=np.uint8),
        "floats": np.arange(3, dtype=np.float32),
        "matrix": np.arange(128, dtype=np.uint8).reshape(2, 64),
    }
    write_tensors(tmp_path / "t", tensors)
    for read in (load_file(tmp_path / "t"), map_tensors(tmp_path / "t")):
        assert {k: v.tolist() for k, v in read.items()} == {
            k: v.tolist() for k, v in tensors.items()
        }
    assert map_tensors(tmp_path / "t")["matrix"].ctypes.data % 64 == 0
