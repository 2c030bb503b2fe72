"""How a head's key or value is cached: as float16, or in eight bits.

`q8_0` first rotates it by a Hadamard matrix, which spreads a few large numbers over all the rest.
It is then a byte for each number and a float32 scale for the whole head. Queries are rotated
alike, which leaves their scores as they were, and a head's result is rotated back.
"""

from typing import Literal, get_args

from ..system.errors import HotcoldError
from .formats import BLOCK, blocks_in

Kv = Literal["f16", "q8_0"]


def check_kv(name: str) -> Kv:
    known: tuple[Kv, ...] = get_args(Kv)
    if name not in known:
        raise HotcoldError(f"{name!r} is not a format for the KV cache. Choose f16 or q8_0.")
    return name


def padded_size(head_size: int) -> int:
    return blocks_in(head_size) * BLOCK


def kv_row_bytes(head_size: int, format: Kv) -> int:
    return 2 * padded_size(head_size) if format == "f16" else padded_size(head_size) + 4


def rotated_run(head_size: int) -> int:
    """How many numbers are rotated together: the largest power of two that divides them."""
    return padded_size(head_size) & -padded_size(head_size)
