"""A model's weights as a peer's GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from ...runtime.model.arranging import arrange
from ...runtime.model.formats import encode, widened
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.model.weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    Matrix,
    ModelWeights,
    Norm,
    Tensors,
)
from ..powerinfer.gguf_writing import Deferred, Named, renamed, write_file
from .gguf_architectures import Architecture, architecture_of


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
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.routed)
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
    _add_vocabulary(spec.vocabulary, writer)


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
    if not spec.tied_head or architecture.name == "nemotron":  # which cannot tie it
        named |= _linear("output", Linear(model.head))
    if model.positions is not None:
        named["position_embd.weight"] = model.positions
    if rotary and len(set(rotary.stretch)) > 1:
        named["rope_freqs.weight"] = np.array(rotary.stretch, np.float32)
    for index, (attention, ffn) in enumerate(model.decoder):
        assert isinstance(attention, AttentionWeights) and isinstance(ffn, FeedForwardWeights)
        layer = _norms(attention, ffn) | _attention(architecture, attention) | _ffn(ffn)
        named |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return named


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
    return named


def _ffn(ffn: FeedForwardWeights) -> Named:
    """With experts, each matrix is a stack of theirs."""
    spec, named = ffn.spec, Named()
    order = ffn.router.members()[0] if ffn.router else np.arange(spec.neurons)
    stack, suffix = ((spec.expert_count,), "_exps") if ffn.router else ((), "")
    down, format = ffn.down.matrix, widened(ffn.down.matrix.format)

    def by_neuron(matrix: Matrix) -> Deferred:
        shape = (*stack, spec.expert_width, spec.hidden)
        return replace(Deferred.rows_of(matrix, order), shape=shape)

    def turned() -> np.ndarray:
        """Its blocks then run the other way, so it is quantised a second time."""
        experts = order.reshape(-1, spec.expert_width)
        return np.concatenate([encode(down.floats(rows).T, format) for rows in experts])

    for name, linear in ({"gate": ffn.gate, "up": ffn.up} if ffn.up else {"up": ffn.gate}).items():
        named |= _pair(f"ffn_{name}{suffix}", by_neuron(linear.matrix), linear.bias)
    turned_down = Deferred((*stack, spec.hidden, spec.expert_width), format, turned)
    named |= _pair(f"ffn_down{suffix}", turned_down, ffn.down.bias)
    return named | ({"ffn_gate_inp.weight": ffn.router.matrix} if ffn.router else {})


def _linear(name: str, linear: Linear, rows: np.ndarray | None = None) -> Named:
    rows = np.arange(linear.matrix.rows) if rows is None else rows
    bias = None if linear.bias is None else linear.bias[rows]
    return _pair(name, Deferred.rows_of(linear.matrix, rows), bias)


def _norm(name: str, norm: Norm | None) -> Named:
    return _pair(name, norm.gain, norm.bias) if norm else {}


def _pair(name: str, weight: Deferred | np.ndarray, bias: np.ndarray | None) -> Named:
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})
