"""From the named tensors of a model's parts to its blocks' weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .blocks import (
    CHOICE_BIAS,
    EXPERT_BIASES,
    ROUTER,
    ROUTER_BIAS,
    SEGMENT,
    AttentionSpec,
    BlockSpec,
    FeedForwardSpec,
    MlpSpec,
    NormSpec,
)
from .mixers import MixerSpec, TokenInputSpec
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
from .spec import LAYER_SCALE, SHARED, ModelSpec
from .weights import (
    AttentionWeights,
    FeedForwardWeights,
    Frame,
    LayerWeights,
    Linear,
    Matrix,
    MixerWeights,
    MlpWeights,
    ModelWeights,
    Norm,
    Predictor,
    Router,
    Screen,
    Tensors,
    TokenInputWeights,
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
        blocks = LayerWeights()
        for block in spec.layer(part).blocks:
            match block:
                case AttentionSpec():
                    blocks.append(own.attention(block, part, position_bias, parallel))
                case MixerSpec():
                    blocks.append(own.mixer(block, part))
                case FeedForwardSpec():
                    blocks.append(own.ffn(block, part, by_part.get(part)))
                case TokenInputSpec():
                    blocks.append(own.token_input(block))
        return blocks

    scales = (_Part(parts[part]).array(LAYER_SCALE) for part in spec.decoder_parts)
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
        layer_scales={i: float(scale[0]) for i, scale in enumerate(scales) if scale is not None},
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

    def own_norm(self, spec: BlockSpec) -> Norm | None:
        """The one that a block's kernels apply."""
        return None if spec.framed else self.norm(spec.norm, f"{spec.name}.norm")

    def norms(self, spec: BlockSpec) -> tuple[Norm | None, Norm | None]:
        """On its input, and on its result."""
        before, after = (self.norm(spec.norm, f"{spec.name}.{n}") for n in ("norm", "output_norm"))
        return before, after

    def mixer(self, spec: MixerSpec, part: str) -> MixerWeights:
        convolution = self.array("mixer.convolution")
        assert convolution is not None
        return MixerWeights(
            spec=spec,
            norm=self.own_norm(spec),
            input=self.linear("mixer.input"),
            output=self.linear("mixer.output"),
            convolution=convolution,
            convolution_bias=self.array("mixer.convolution.bias"),
            step_bias=self.array("mixer.step_bias"),
            rates=self.array("mixer.rates"),
            skips=self.array("mixer.skips"),
            inner_gain=self.array("mixer.inner_norm.gain"),
            name=f"{part}/{spec.name}",
        )

    def token_input(self, spec: TokenInputSpec) -> TokenInputWeights:
        norm, output_norm = self.norms(spec)
        return TokenInputWeights(
            spec=spec,
            norm=norm,
            table=self.linear("token_input.table").matrix,
            embedding=self.linear("token_input.embedding"),
            embedding_norm=self.norm(spec.norm, "token_input.embedding_norm"),
            gate=self.linear("token_input.gate"),
            output=self.linear("token_input.output"),
            output_norm=output_norm,
        )

    def attention(
        self, spec: AttentionSpec, part: str, position_bias: np.ndarray | None, deferred: bool
    ) -> AttentionWeights:
        name = spec.name
        kinds = ("query", "key", "value")
        query, key, value = (self.norm(spec.norm, f"{name}.{kind}_norm") for kind in kinds)
        weights = AttentionWeights(
            spec=spec,
            norm=self.own_norm(spec),
            qkv=self.linear(f"{name}.qkv"),
            output=self.linear(f"{name}.output"),
            position_bias=position_bias if spec.max_distance else None,
            head_norms=(query, key, value),
            deferred=deferred,
            post_norm=self.norm(spec.norm, f"{name}.post_norm"),
            name=f"{part}/{name}" if spec.lender is None else f"decoder.{spec.lender}/{name}",
            sinks=self.array(f"{name}.sinks"),
            frame=Frame(*self.norms(spec)) if spec.framed else None,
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
            norm=self.own_norm(spec),
            gate=self.linear(f"{SEGMENT}.gate"),
            up=self.linear(f"{SEGMENT}.up") if spec.gated else None,
            down=self.linear(f"{SEGMENT}.down"),
            predictor=predictor,
            gate_thresholds=self.array(THRESHOLDS),
            router=self._router(spec),
            post_norm=self.norm(spec.norm, "ffn.post_norm"),
            name=f"{part}/{spec.name}",
            contribution_thresholds=self.array(CONTRIBUTION_THRESHOLDS),
            frame=self._ffn_frame(spec) if spec.framed else None,
        )

    def _ffn_frame(self, spec: FeedForwardSpec) -> Frame:
        latent = None
        if spec.outer:
            latent = self.linear("ffn.to_latent"), self.linear("ffn.from_latent")
        beside = self._mlp(spec.beside) if spec.beside else None
        return Frame(*self.norms(spec), latent, beside, self.norm(spec.norm, "ffn.sum_norm"))

    def _mlp(self, spec: MlpSpec) -> MlpWeights:
        (norm, output_norm), up = self.norms(spec), self.linear("mlp.up") if spec.gated else None
        gate, output = self.linear("mlp.gate"), self.linear("mlp.output")
        return MlpWeights(spec, norm, gate, up, output, output_norm)

    def _router(self, spec: FeedForwardSpec) -> Router | None:
        matrix, expert_of = self.array(ROUTER), self.array(EXPERT)
        if spec.experts is None or matrix is None:
            return None
        if expert_of is None:  # still in the checkpoint's order
            expert_of = np.arange(spec.neurons, dtype=np.int32) // spec.expert_width
        vectors = (ROUTING_THRESHOLDS, ROUTER_BIAS, CHOICE_BIAS, EXPERT_BIASES)
        return Router(spec.experts, matrix, expert_of, *map(self.array, vectors))
