"""What sparse decoding skips outside the FFNs, and what a bundle stores for that.

Both need a second copy of a matrix, so a GPU takes neither: its memory is better spent on neurons.
"""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from ..system.files import Record
from .blocks import AttentionSpec, Count, Positive, Shapes
from .precision import SCREEN, Weights
from .spec import SHARED, ModelSpec

BY_INPUT = "by_input"


def projections(spec: ModelSpec, part: str) -> dict[str, tuple[int, int]]:
    """A layer's attention matrices, each with its inputs and the outputs that decoding uses."""
    found = {}
    for block in spec.layer(part).blocks:
        if isinstance(block, AttentionSpec):
            outputs = block.qkv_rows if block.causal else block.query_rows
            found[f"{block.name}.qkv"] = block.hidden, outputs
            found[f"{block.name}.output"] = block.query_rows, block.hidden
    return found


class Shortcuts(Record, frozen=True, kw_only=True):
    # The head is screened by a coarse copy, and so many of the best rows are then computed.
    shortlist: Count = 0
    screen_scale: Positive = 1.0  # what that copy has been divided by
    # Projections, as "part/name", that skip their small inputs; and the share that each reads.
    inputs: dict[str, Annotated[float, Meta(ge=0, le=1)]] = {}  # noqa: RUF012

    def check(self, spec: ModelSpec) -> None:
        known = {f"{part}/{n}" for part in spec.decoder_parts for n in projections(spec, part)}
        if unknown := self.inputs.keys() - known:
            raise ValueError(f"the decoder has no projection {min(unknown)}")
        if self.shortlist >= spec.vocabulary:
            raise ValueError("the head's shortlist is no shorter than the vocabulary")

    def at(self, weights: Weights) -> "Shortcuts":
        """A transposed copy is not calibrated, which at four bits would cost too much."""
        return self if weights in ("f16", "q8_0") else replace(self, inputs={})

    def inputs_of(self, part: str) -> dict[str, float]:
        named = ((key.partition("/"), share) for key, share in self.inputs.items())
        return {name: share for (own, _, name), share in named if own == part}

    def tensors(self, spec: ModelSpec, part: str) -> Shapes:
        if part == SHARED:
            return {SCREEN: (spec.vocabulary, spec.hidden)} if self.shortlist else {}
        shapes: Shapes = {}
        for name in self.inputs_of(part):
            inputs, outputs = projections(spec, part)[name]
            own = {"weight": (inputs, outputs), "bias": (outputs,)}
            own |= dict.fromkeys(("centres", "thresholds"), (inputs,))
            shapes |= {f"{name}.{BY_INPUT}.{tensor}": shape for tensor, shape in own.items()}
        return shapes


NO_SHORTCUTS = Shortcuts()
