"""From the named tensors of a model's parts to its blocks' weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .blocks import ROUTER, SEGMENT, AttentionSpec, FeedForwardSpec, NormSpec
from .precision import COARSE, SCREEN
from .selector import (
    CONTRIBUTION_THRESHOLDS,
    EXPERT,
    FEATURES,
    ROUTING_THRESHOLDS,
    SCORES,
    THRESHOLDS,
    Selector,
)
from .shortcuts import NO_SHORTCUTS, Shortcuts
from .spec import SHARED, ModelSpec
from .weights import (
    AttentionWeights,
    FeedForwardWeights,
    LayerWeights,
    Linear,
    Matrix,
    ModelWeights,
    Norm,
    Predictor,
    Router,
    Screen,
    Tensors,
)


def arrange(
    spec: ModelSpec,
    parts: dict[str, Tensors],
    selectors: Sequence[Selector] = (),
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> ModelWeights:
    shared, by_part = _Part(parts[SHARED]), dict(zip(spec.ffn_parts, selectors, strict=False))

    def layer(part: str) -> LayerWeights:
        own, stack, parallel = _Part(parts[part]), part.partition(".")[0], spec.layer(part).parallel
        position_bias = shared.array(f"{stack}.position_bias")
        return [
            own.ffn(block, part, by_part.get(part))
            if isinstance(block, FeedForwardSpec)
            else own.attention(block, part, position_bias, parallel)
            for block in spec.layer(part).blocks
        ]

    screen = None
    if shortcuts.shortlist:
        coarse = shared.linear(SCREEN.removesuffix(".weight")).matrix
        screen = Screen(coarse, shortcuts.screen_scale, shortcuts.shortlist)
    return ModelWeights(
        spec=spec,
        embedding=shared.linear("embedding").matrix,
        positions=shared.array("positions"),
        encoder=list(map(layer, spec.encoder_parts)),
        encoder_norm=shared.norm(spec.final_norm, "encoder.norm"),
        decoder=list(map(layer, spec.decoder_parts)),
        decoder_norm=shared.norm(spec.final_norm, "decoder.norm"),
        head=shared.linear("embedding" if spec.tied_head else "head").matrix,
        screen=screen,
    )


@dataclass(frozen=True)
class _Part:
    tensors: Tensors

    def array(self, name: str) -> np.ndarray | None:
        tensor = self.tensors.get(name)
        assert not isinstance(tensor, Matrix)
        return tensor

    def linear(self, name: str) -> Linear:
        matrix = self.tensors[f"{name}.weight"]
        assert isinstance(matrix, Matrix)
        return Linear(matrix, self.array(f"{name}.bias"))

    def norm(self, spec: NormSpec | None, name: str) -> Norm | None:
        gain = self.array(f"{name}.gain")
        return None if gain is None or not spec else Norm(spec, gain, self.array(f"{name}.bias"))

    def attention(
        self, spec: AttentionSpec, part: str, position_bias: np.ndarray | None, deferred: bool
    ) -> AttentionWeights:
        name = spec.name
        query, key = (self.norm(spec.norm, f"{name}.{kind}_norm") for kind in ("query", "key"))
        weights = AttentionWeights(
            spec=spec,
            norm=self.norm(spec.norm, f"{name}.norm"),
            qkv=self.linear(f"{name}.qkv"),
            output=self.linear(f"{name}.output"),
            position_bias=position_bias if spec.max_distance else None,
            head_norms=(query, key) if query and key else None,
            deferred=deferred,
            post_norm=self.norm(spec.norm, f"{name}.post_norm"),
            name=f"{part}/{name}",
        )
        copies = {
            kind: replace(getattr(weights, kind), matrix=self.tensors[copy])
            for kind in ("qkv", "output")
            if (copy := f"{name}.{kind}.{COARSE}") in self.tensors
        }
        return replace(weights, coarse=replace(weights, **copies)) if copies else weights

    def ffn(
        self, spec: FeedForwardSpec, part: str, selector: Selector | None
    ) -> FeedForwardWeights:
        predictor = None
        if f"{SCORES}.weight" in self.tensors:
            residual = selector is not None and selector.input == "residual"
            predictor = Predictor(self.linear(FEATURES), self.linear(SCORES), residual)
        return FeedForwardWeights(
            spec=spec,
            norm=self.norm(spec.norm, "ffn.norm"),
            gate=self.linear(f"{SEGMENT}.gate"),
            up=self.linear(f"{SEGMENT}.up") if spec.gated else None,
            down=self.linear(f"{SEGMENT}.down"),
            predictor=predictor,
            gate_thresholds=self.array(THRESHOLDS),
            router=self._router(spec),
            post_norm=self.norm(spec.norm, "ffn.post_norm"),
            name=f"{part}/{spec.name}",
            contribution_thresholds=self.array(CONTRIBUTION_THRESHOLDS),
        )

    def _router(self, spec: FeedForwardSpec) -> Router | None:
        matrix, expert_of = self.array(ROUTER), self.array(EXPERT)
        if spec.experts is None or matrix is None:
            return None
        if expert_of is None:  # still in the checkpoint's order
            expert_of = np.arange(spec.neurons, dtype=np.int32) // spec.expert_width
        return Router(spec.experts, matrix, expert_of, self.array(ROUTING_THRESHOLDS))
