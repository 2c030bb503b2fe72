"""How an FFN picks the neurons that it computes, and what it stores for that."""

from typing import Literal

from ..system.files import Record
from .blocks import SEGMENT, FeedForwardSpec, Shapes, Size

SELECTED, KEPT = f"{SEGMENT}.selected", f"{SEGMENT}.kept"  # how often each neuron is
SUMMED = f"{SEGMENT}.summed"  # how often its down row is read, where that is less often than kept
THRESHOLDS = f"{SEGMENT}.gate_thresholds"
CONTRIBUTION_THRESHOLDS = f"{SEGMENT}.contribution_thresholds"
ROUTING_THRESHOLDS = "ffn.routing_thresholds"
EXPERT = f"{SEGMENT}.expert"  # each stored neuron's
FEATURES, SCORES = f"{SEGMENT}.predictor.features", f"{SEGMENT}.predictor.scores"


class Selector(Record, frozen=True, kw_only=True):
    # "contribution" stops as soon as a neuron's is seen to be small: at its expert's routing
    # weight, at that times its gate, or at that times up.
    kind: Literal["dense", "gate-first", "contribution", "predicted"]
    width: Size | None = None  # of the predictor
    # What a predictor reads: the FFN's input after its norm, or before it as PowerInfer's do.
    input: Literal["normalized", "residual"] = "normalized"

    def __post_init__(self) -> None:
        if (self.kind == "predicted") != (self.width is not None):
            raise ValueError("a selector has a width if and only if it is predicted")

    def tensors(self, ffn: FeedForwardSpec) -> Shapes:
        """All that is stored beside the FFN's own."""
        vectors = self.frequencies + [EXPERT] * bool(ffn.experts)
        shapes: Shapes = dict.fromkeys(vectors, (ffn.neurons,))
        shapes |= self.thresholds(ffn.neurons) | self.routing(ffn)
        return shapes | self.predictor(ffn.hidden, ffn.neurons)

    @property
    def frequencies(self) -> list[str]:
        return [SELECTED, KEPT] + [SUMMED] * (self.kind == "contribution")

    def thresholds(self, neurons: int) -> Shapes:
        names = [THRESHOLDS] + [CONTRIBUTION_THRESHOLDS] * (self.kind == "contribution")
        return {} if self.kind == "dense" else dict.fromkeys(names, (neurons,))

    def routing(self, ffn: FeedForwardSpec) -> Shapes:
        """An expert with a bias is never dropped whole."""
        weighs = self.kind == "contribution" and ffn.experts and not ffn.bias
        return {ROUTING_THRESHOLDS: (ffn.expert_count,)} if weighs else {}

    def predictor(self, hidden: int, neurons: int) -> Shapes:
        if not self.width:
            return {}
        return {
            f"{FEATURES}.weight": (self.width, hidden),
            f"{FEATURES}.bias": (self.width,),
            f"{SCORES}.weight": (neurons, self.width),
            f"{SCORES}.bias": (neurons,),
        }
