"""What sparse decoding saves outside the FFNs, and what a bundle stores for that.

Both need a second copy of a matrix, so a GPU takes neither: its memory is better spent on neurons.
"""

from msgspec.structs import replace

from ..system.files import Record
from .blocks import AttentionSpec, Count, Positive, Shapes
from .formats import UNEVEN_LEVELS
from .precision import COARSE, SCREEN, Weights
from .spec import SHARED, ModelSpec


def projections(spec: ModelSpec, part: str) -> Shapes:
    """A layer's attention matrices, with the rows that decoding uses."""
    found: Shapes = {}
    for block in spec.layer(part).blocks:
        if isinstance(block, AttentionSpec):
            rows = block.qkv_rows if block.causal else block.query_rows
            found[f"{block.name}.qkv"] = rows, block.hidden
            found[f"{block.name}.output"] = block.hidden, block.query_rows
    return found


class Shortcuts(Record, frozen=True, kw_only=True):
    # The head is screened by a coarse copy, and so many of the best rows are then computed.
    shortlist: Count = 0
    screen_scale: Positive = 1.0  # what that copy has been divided by
    # Projections, as "part/name", that are read from four-bit copies.
    coarse: list[str] = []  # noqa: RUF012

    def check(self, spec: ModelSpec) -> None:
        known = {f"{part}/{n}" for part in spec.decoder_parts for n in projections(spec, part)}
        if unknown := set(self.coarse) - known:
            raise ValueError(f"the decoder has no projection {min(unknown)}")
        if self.shortlist >= spec.vocabulary:
            raise ValueError("the head's shortlist is no shorter than the vocabulary")

    def at(self, weights: Weights) -> "Shortcuts":
        """Weights of four bits need no coarse copies, and a head of four bits no screen."""
        if weights in UNEVEN_LEVELS:
            return NO_SHORTCUTS
        return self if weights in ("f16", "q8_0") else replace(self, coarse=[])

    def tensors(self, spec: ModelSpec, part: str) -> Shapes:
        if part == SHARED:
            return {SCREEN: (spec.vocabulary, spec.hidden)} if self.shortlist else {}
        shapes = projections(spec, part).items()
        return {f"{n}.{COARSE}": shape for n, shape in shapes if f"{part}/{n}" in self.coarse}


NO_SHORTCUTS = Shortcuts()
