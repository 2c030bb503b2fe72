"""The bytes that a peer reads for one token, counted as ours are."""

import re
from itertools import product
from math import prod

from ...runtime.bundle.reader import Bundle
from ...runtime.model.blocks import Shapes
from ...runtime.model.spec import ModelSpec
from .gguf_contents import Contents
from .workload import Workload

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
# Tables of which a token reads one row, and what serves only an encoder's input.
_UNREAD = re.compile(r"(\w*token|position)_embd\.weight|enc\..*|.*\.cross_attn_[kv]\.weight")


def kv_bytes(spec: ModelSpec, work: Workload) -> int:
    """At 16 bits, as a mean over the decoded tokens."""
    first, count = len(work.earlier) + len(work.prompt) + 1, len(work.decoded)
    blocks = [block for layer in spec.decoder for block in layer.blocks]
    total = sum(
        block.read_bytes(lambda _: 0, block.held(length, len(work.source)))
        for block, length in product(blocks, range(first, first + count))
    )
    return total // count


def gguf_bytes(file: Contents, spec: ModelSpec, work: Workload) -> int:
    total = file.sizes.get(_EMBEDDING, 0) if _HEAD not in file.sizes else 0  # a tied head
    for name, size in file.sizes.items():
        if not _UNREAD.fullmatch(name):
            total += round(size * file.routed_share) if "_exps." in name else size
    return total + kv_bytes(spec, work)


def float_bytes(spec: ModelSpec, work: Workload, size: int) -> int:
    """With `size` bytes for every weight, key and value."""

    def stored(shapes: Shapes) -> int:
        return size * sum(map(prod, shapes.values()))

    weights = sum(block.read_bytes(stored, 0) for layer in spec.decoder for block in layer.blocks)
    return weights + size * spec.vocabulary * spec.hidden + kv_bytes(spec, work) * size // 2


def powerinfer_bytes(file: Contents, bundle: Bundle, work: Workload) -> int:
    """From the neurons' stated frequencies. It skips a selected neuron's down row at most."""
    skipped, layout = 0.0, bundle.layout
    for layer, (selected, kept) in enumerate(zip(layout.selected, layout.kept, strict=True)):
        for matrix, read in ("gate", selected), ("up", selected), ("down_t", kept):
            skipped += file.sizes[f"blk.{layer}.ffn_{matrix}.weight"] * (1 - float(read.mean()))
    return gguf_bytes(file, bundle.spec, work) - round(skipped)
