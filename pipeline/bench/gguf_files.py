"""A model's weights as a peer's GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from ...runtime.model.arranging import arrange
from ...runtime.model.formats import encode, widened
from ...runtime.model.mixers import RecurrentSpec
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    LayerWeights,
    Linear,
    MixerWeights,
    ModelWeights,
    Norm,
    Tensors,
)
from ..powerinfer.gguf_writing import Deferred, Named, renamed, write_file
from .gguf_architectures import GPT_OSS, NEMOTRON_3, Architecture, architecture_of


def write_gguf(
    spec: ModelSpec, parts: dict[str, Tensors], path: Path, powerinfer: bool = False
) -> None:
    """Of a model that `check_writable` has passed. PowerInfer gets only the synthetic shapes."""
    architecture = architecture_of(spec)
    if powerinfer:
        tensors = renamed("llama", spec, SHARED, {HEAD: parts[SHARED][EMBEDDING]} | parts[SHARED])
        for part in spec.decoder_parts:
            tensors |= renamed("llama", spec, part, parts[part])
    else:
        tensors = _tensors(architecture, arrange(spec, parts))
    write_file(path, architecture.name, spec, tensors, partial(_add_settings, spec), powerinfer)


def _add_settings(spec: ModelSpec, writer: gguf.GGUFWriter) -> None:
    attention, ffn = spec.attentions[0], spec.ffns[0]
    if experts := ffn.experts:
        writer.add_expert_count(experts.scored)
        writer.add_expert_used_count(experts.chosen)
        writer.add_expert_feed_forward_length(ffn.expert_width)
        kinds, sigmoid = gguf.ExpertGatingFuncType, "sigmoid" in experts.weighting
        writer.add_expert_gating_func(kinds.SIGMOID if sigmoid else kinds.SOFTMAX)
    writer.add_key_length(attention.head_size)
    writer.add_value_length(attention.head_size)
    if rotary := attention.rotary:
        writer.add_rope_dimension_count(rotary.size)
        writer.add_rope_scaling_attn_factors(rotary.gain)
    if writer.arch.startswith("granite"):
        writer.add_embedding_scale(spec.embedding_scale)
        writer.add_attention_scale(attention.scale)
        writer.add_residual_scale(1.0)  # the model's own is already in its weights
        writer.add_logit_scale(1 / spec.logit_scale)
    if writer.arch == GPT_OSS.name:
        writer.add_sliding_window(attention.window)
    if writer.arch == NEMOTRON_3.name:
        _add_nemotron_settings(spec, writer)
    _add_vocabulary(spec.vocabulary, writer)


def _add_nemotron_settings(spec: ModelSpec, writer: gguf.GGUFWriter) -> None:
    """A layer's kind shows in which of its two sizes are zero."""
    ffn, mamba = spec.ffns[0], next(b for b in spec.blocks if isinstance(b, RecurrentSpec))
    assert ffn.experts
    for key in (gguf.Keys.LLM.FEED_FORWARD_LENGTH, gguf.Keys.Attention.HEAD_COUNT_KV):
        del writer.kv_data[0][key.format(arch=writer.arch)]
    writer.add_feed_forward_length([ffn.expert_width * bool(each.ffn) for each in spec.decoder])
    writer.add_head_count_kv([e.attention.kv_heads if e.attention else 0 for e in spec.decoder])
    writer.add_layer_norm_eps(mamba.norm.epsilon)
    writer.add_ssm_conv_kernel(mamba.taps)
    writer.add_ssm_inner_size(mamba.inner)
    writer.add_ssm_state_size(mamba.key_size)
    writer.add_ssm_time_step_rank(mamba.heads)
    writer.add_ssm_group_count(mamba.groups)
    writer.add_expert_shared_feed_forward_length(ffn.experts.shared * ffn.expert_width)
    writer.add_expert_weights_norm(True)
    writer.add_expert_weights_scale(ffn.experts.scale)


def _add_vocabulary(size: int, writer: gguf.GGUFWriter) -> None:
    """Peers are fed token numbers, so it need only load: controls, bytes, fillers."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (size - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{i}]" for i in range(len(tokens), size)])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types(kinds)


def _tensors(architecture: Architecture, model: ModelWeights) -> Named:
    spec, rotary = model.spec, model.spec.attentions[0].rotary
    named = _linear("token_embd", Linear(model.embedding))
    named |= _norm("output_norm", model.decoder_norm)
    if not spec.tied_head or architecture.name in ("nemotron", GPT_OSS.name):  # which cannot tie it
        named |= _linear("output", Linear(model.head))
    if model.positions is not None:
        named["position_embd.weight"] = model.positions
    if rotary and len(set(rotary.stretch)) > 1:
        named["rope_freqs.weight"] = np.array(rotary.stretch, np.float32)
    for index, blocks in enumerate(model.decoder):
        layer = _layer(architecture, blocks)
        named |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return named


def _layer(architecture: Architecture, blocks: LayerWeights) -> Named:
    match blocks:
        case [AttentionWeights() as attention, FeedForwardWeights() as ffn]:
            norms = _norms(attention, ffn)
            if architecture is GPT_OSS:
                norms["post_attention_norm.weight"] = norms.pop("ffn_norm.weight")
            return norms | _attention(architecture, attention) | _ffn(ffn)
        case [AttentionWeights() as attention]:
            return _norm("attn_norm", attention.norm) | _attention(architecture, attention)
        case [FeedForwardWeights() as ffn]:
            return _norm("attn_norm", ffn.norm) | _ffn(ffn)
    (mixer,) = blocks
    assert isinstance(mixer, MixerWeights)
    return _norm("attn_norm", mixer.norm) | _mamba(mixer)


def _mamba(mixer: MixerWeights) -> Named:
    """Their inputs are the gates, the values, the keys, the queries and the steps."""
    spec, bias = mixer.spec, mixer.convolution_bias
    assert isinstance(spec, RecurrentSpec) and bias is not None and mixer.inner_gain is not None
    assert mixer.rates is not None and mixer.skips is not None and mixer.step_bias is not None
    ends = np.cumsum([spec.groups * spec.key_size] * 2 + [spec.inner] * 2)
    queries, keys, values, gates, steps = np.split(np.arange(spec.input_rows), ends)
    channels = np.concatenate([values, keys, queries])
    named = _linear("ssm_in", mixer.input, np.concatenate([gates, channels, steps]))
    named |= _pair("ssm_conv1d", mixer.convolution.T[channels], bias[channels])
    named |= {"ssm_dt.bias": mixer.step_bias, "ssm_a": -mixer.rates[:, None]}
    named |= {"ssm_d": mixer.skips[:, None]}
    named["ssm_norm.weight"] = mixer.inner_gain.reshape(spec.groups, -1)
    return named | _linear("ssm_out", mixer.output)


def _norms(attention: AttentionWeights, ffn: FeedForwardWeights) -> Named:
    first, second = attention.norm, ffn.norm
    if not attention.deferred:
        return _norm("attn_norm", first) | _norm("ffn_norm", second)
    assert first and second
    alike = np.array_equal(first.gain, second.gain) and np.all(first.bias == second.bias)
    return _norm("attn_norm", second) | _norm("attn_norm_2", None if alike else first)


def _attention(architecture: Architecture, attention: AttentionWeights) -> Named:
    spec, named = attention.spec, _linear("attn_output", attention.output)
    if architecture.fused:
        return _linear("attn_qkv", attention.qkv) | named
    ends = np.cumsum([spec.heads, spec.kv_heads]) * spec.head_size
    for name, rows in zip("qkv", np.split(np.arange(spec.qkv_rows), ends), strict=True):
        if architecture.interleaved and name != "v":
            rows = rows.reshape(-1, 2, spec.head_size // 2).swapaxes(1, 2).ravel()
        named |= _linear(f"attn_{name}", attention.qkv, rows)
    for name, norm in zip("qk", filter(None, attention.head_norms), strict=False):
        named |= _norm(f"attn_{name}_norm", norm)
    return named | ({} if attention.sinks is None else {"attn_sinks.weight": attention.sinks})


def _ffn(ffn: FeedForwardWeights) -> Named:
    """With experts, each matrix is a stack of theirs, and the shared ones make one MLP."""
    spec, router = ffn.spec, ffn.router
    if not router:
        return _neurons(ffn, np.arange(spec.neurons), "", ffn.down.bias)
    routed, shared = np.split(router.members()[0], [router.experts.scored * spec.expert_width])
    named = _neurons(ffn, routed.reshape(-1, spec.expert_width), "_exps", router.expert_biases)
    named |= _neurons(ffn, shared, "_shexp", None) if len(shared) else {}
    named |= {} if router.choice_bias is None else {"exp_probs_b.bias": router.choice_bias}
    return named | _pair("ffn_gate_inp", router.matrix, router.bias)


def _neurons(
    ffn: FeedForwardWeights, neurons: np.ndarray, suffix: str, down_bias: np.ndarray | None
) -> Named:
    """`neurons` has a row for each expert, if they are to be stacked."""
    (*stack, width), hidden, named = neurons.shape, ffn.spec.hidden, Named()
    down, format = ffn.down.matrix, widened(ffn.down.matrix.format)

    def turned() -> np.ndarray:
        """Its blocks then run the other way, so it is quantised a second time."""
        experts = neurons.reshape(-1, width)
        return np.concatenate([encode(down.floats(rows).T, format) for rows in experts])

    for name, linear in ({"gate": ffn.gate, "up": ffn.up} if ffn.up else {"up": ffn.gate}).items():
        rows = Deferred.rows_of(linear.matrix, neurons.ravel())
        bias = None if linear.bias is None else linear.bias[neurons]
        named |= _pair(f"ffn_{name}{suffix}", replace(rows, shape=(*neurons.shape, hidden)), bias)
    turned_down = Deferred((*stack, hidden, width), format, turned)
    return named | _pair(f"ffn_down{suffix}", turned_down, down_bias)


def _linear(name: str, linear: Linear, rows: np.ndarray | None = None) -> Named:
    rows = np.arange(linear.matrix.rows) if rows is None else rows
    bias = None if linear.bias is None else linear.bias[rows]
    return _pair(name, Deferred.rows_of(linear.matrix, rows), bias)


def _norm(name: str, norm: Norm | None) -> Named:
    return _pair(name, norm.gain, norm.bias) if norm else {}


def _pair(name: str, weight: Deferred | np.ndarray, bias: np.ndarray | None) -> Named:
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})
