"""The small number types that quantisers pack into bytes and words."""

import torch
from torch import Tensor

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_NIBBLES = torch.cat([_E2M1, -_E2M1])
_BYTES = torch.stack([_NIBBLES.repeat(16), _NIBBLES.repeat_interleave(16)], 1)


def four_bit_floats(packed: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Two from each byte of the last axis, the low nibble first."""
    pairs = _BYTES.to(dtype).view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten()
    return pairs.index_select(0, packed.flatten().int()).view(packed.shape).view(dtype)


def as_scales(stored: Tensor) -> Tensor:
    """A plain byte is an E8M0: a power of two, or with all bits set, not a number."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def bit_fields(words: Tensor, bits: int) -> Tensor:
    """Unsigned integers from along the last axis, the lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return (octets[..., None] >> shifts & 2**bits - 1).flatten(-2)
    # Some lie across two bytes, but each `bits` bytes hold eight of them whole.
    runs = (octets.unflatten(-1, (-1, bits)).int() << 8 * torch.arange(bits).int()).sum(-1).int()
    return (runs[..., None] >> bits * torch.arange(8).int() & 2**bits - 1).flatten(-2).byte()
