"""A Llama-shaped model's weights as a peer's GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from ...runtime.model.blocks import SEGMENT, AttentionSpec, FeedForwardSpec, RotarySpec
from ...runtime.model.formats import encode, widened
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, LayerSpec, ModelSpec
from ...runtime.model.weights import FeedForwardWeights, Matrix, Tensors, arrange
from ...runtime.system.errors import HotcoldError
from ..powerinfer.gguf_writing import Deferred, Named, renamed, write_file


def _is_plain_llama(spec: ModelSpec) -> bool:
    """It is rebuilt from all that the file can state, so that anything else shows."""
    attention, ffn, norm = spec.attentions[0], spec.ffns[0], spec.final_norm
    if not (norm and norm.kind == "rms" and attention.rotated == attention.head_size):
        return False
    assert attention.rotary
    plain_attention = AttentionSpec(
        hidden=spec.hidden,
        norm=norm,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        scale=attention.head_size**-0.5,
        rotary=RotarySpec(size=attention.head_size, theta=attention.rotary.theta),
    )
    plain_ffn = FeedForwardSpec(
        hidden=spec.hidden,
        norm=norm,
        neurons=ffn.neurons,
        activation="relu" if ffn.activation == "relu" else "silu",
        gated=True,
        experts=ffn.experts,
    )
    return spec == ModelSpec(
        vocabulary=spec.vocabulary,
        hidden=spec.hidden,
        max_context=spec.max_context,
        tied_head=spec.tied_head,
        final_norm=norm,
        decoder=(LayerSpec(blocks=(plain_attention, plain_ffn)),) * len(spec.decoder),
    )


def check_shape(spec: ModelSpec, peer: str) -> None:
    attention, ffn = spec.attentions[0], spec.ffns[0]
    widths = (spec.hidden, ffn.expert_width, attention.query_rows)
    if not _is_plain_llama(spec) or any(width % 32 for width in widths):
        raise HotcoldError(
            f"The {peer} peer takes only plain Llama models (layers all alike, with no biases, "
            "windows, head norms, multipliers or RoPE scaling) whose widths are multiples of 32. "
            "Compare this one with --peer transformers."
        )
    experts = ffn.experts
    if experts and (experts.early or experts.shared or experts.weighting != "normalized-softmax"):
        raise HotcoldError(
            f"The {peer} peer takes only experts that are routed as Mixtral's are. "
            "Compare this shape with --synthetic moe."
        )


def write_gguf(
    spec: ModelSpec, parts: dict[str, Tensors], path: Path, powerinfer: bool = False
) -> None:
    """Of a model that `check_shape` has passed."""
    head = {HEAD: parts[SHARED][EMBEDDING]} if powerinfer else {}
    tensors = renamed("llama", spec, SHARED, head | parts[SHARED])
    for index, weights in enumerate(arrange(spec, parts).ffns):
        part = spec.ffn_parts[index]
        own = {n: t for n, t in parts[part].items() if powerinfer or not n.startswith(SEGMENT)}
        tensors |= renamed("llama", spec, part, own)
        if not powerinfer:
            ffn = _llama_cpp_ffn(weights)
            tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in ffn.items()}
    write_file(path, "llama", spec, tensors, partial(_add_settings, spec), powerinfer)


def _add_settings(spec: ModelSpec, writer: gguf.GGUFWriter) -> None:
    if experts := spec.ffns[0].experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.routed)
    writer.add_key_length(spec.attentions[0].head_size)
    writer.add_value_length(spec.attentions[0].head_size)
    # Peers are fed token numbers, so the vocabulary need only load: controls, bytes, fillers.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (spec.vocabulary - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{i}]" for i in range(len(tokens), spec.vocabulary)])
    writer.add_token_scores([0.0] * spec.vocabulary)
    writer.add_token_types(kinds)


def _llama_cpp_ffn(ffn: FeedForwardWeights) -> Named:
    """With experts, each matrix is a stack of theirs."""
    assert ffn.up
    spec = ffn.spec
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

    named: Named = {
        f"ffn_gate{suffix}": by_neuron(ffn.gate.matrix),
        f"ffn_up{suffix}": by_neuron(ffn.up.matrix),
        f"ffn_down{suffix}": Deferred((*stack, spec.hidden, spec.expert_width), format, turned),
    }
    return named | ({"ffn_gate_inp": ffn.router.matrix} if ffn.router else {})
