"""How an FFN picks the neurons that it computes, and what it stores for that."""

from typing import Literal

from ..system.files import Record
from .blocks import SEGMENT, FeedForwardSpec, Shapes, Size

SELECTED, KEPT = f"{SEGMENT}.selected", f"{SEGMENT}.kept"  # how often each neuron is
THRESHOLDS = f"{SEGMENT}.gate_thresholds"
EXPERT = f"{SEGMENT}.expert"  # each stored neuron's
FEATURES, SCORES = f"{SEGMENT}.predictor.features", f"{SEGMENT}.predictor.scores"


class Selector(Record, frozen=True, kw_only=True):
    kind: Literal["dense", "gate-first", "predicted"]
    width: Size | None = None  # of the predictor
    # What a predictor reads: the FFN's input after its norm, or before it as PowerInfer's do.
    input: Literal["normalized", "residual"] = "normalized"

    def __post_init__(self) -> None:
        if (self.kind == "predicted") != (self.width is not None):
            raise ValueError("a selector has a width if and only if it is predicted")

    def tensors(self, ffn: FeedForwardSpec) -> Shapes:
        """All that is stored beside the FFN's own."""
        vectors = [SELECTED, KEPT] + [EXPERT] * bool(ffn.experts)
        shapes: Shapes = dict.fromkeys(vectors, (ffn.neurons,))
        return shapes | self.thresholds(ffn.neurons) | self.predictor(ffn.hidden, ffn.neurons)

    def thresholds(self, neurons: int) -> Shapes:
        return {} if self.kind == "dense" else {THRESHOLDS: (neurons,)}

    def predictor(self, hidden: int, neurons: int) -> Shapes:
        if not self.width:
            return {}
        return {
            f"{FEATURES}.weight": (self.width, hidden),
            f"{FEATURES}.bias": (self.width,),
            f"{SCORES}.weight": (neurons, self.width),
            f"{SCORES}.bias": (neurons,),
        }
