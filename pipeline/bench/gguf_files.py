"""A Llama-shaped model's weights as a peer's GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from ...runtime.architecture import SEGMENT, SHARED, Architecture
from ...runtime.errors import HotcoldError
from ...runtime.manifest import HEAD
from ...runtime.model.formats import encode, widened
from ...runtime.model.weights import FeedForwardWeights, Matrix, Tensors, arrange
from ..exchange.gguf_writing import Deferred, Named, renamed, write_file


def _is_plain_llama(model: Architecture) -> bool:
    biases = model.qkv_bias or model.output_bias or model.ffn_bias
    scaled = model.rope_stretch or model.rope_gain != 1
    return (
        (model.norm, model.blocks, model.rotated) == ("rms", "pre-norm", model.head_size)
        and model.gated
        and model.activation in ("relu", "silu")
        and not (biases or scaled or model.head_norms or any(model.windows))
    )


def check_shape(model: Architecture, peer: str) -> None:
    widths = (model.hidden, model.expert_width, model.heads * model.head_size)
    if not _is_plain_llama(model) or any(width % 32 for width in widths):
        raise HotcoldError(
            f"The {peer} peer takes only plain Llama models (no biases, windows, head norms or "
            "RoPE scaling) whose widths are multiples of 32. "
            "Compare this one with --peer transformers."
        )
    if (experts := model.experts) and (experts.early or experts.weighting != "normalized-softmax"):
        raise HotcoldError(
            f"The {peer} peer takes only experts that are routed as Mixtral's are. "
            "Compare this shape with --synthetic moe."
        )


def write_gguf(
    model: Architecture, parts: dict[str, Tensors], path: Path, powerinfer: bool = False
) -> None:
    head = {HEAD: parts[SHARED]["embedding.weight"]} if powerinfer else {}
    tensors = renamed("llama", model, SHARED, head | parts[SHARED])
    for index, layer in enumerate(arrange(model, parts).decoder):
        part = model.decoder_parts[index]
        own = {n: t for n, t in parts[part].items() if powerinfer or not n.startswith(SEGMENT)}
        tensors |= renamed("llama", model, part, own)
        if not powerinfer:
            ffn = _llama_cpp_ffn(model, layer.ffn)
            tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in ffn.items()}
    write_file(path, "llama", model, tensors, partial(_add_settings, model), powerinfer)


def _add_settings(model: Architecture, writer: gguf.GGUFWriter) -> None:
    if model.experts:
        writer.add_expert_count(model.experts.count)
        writer.add_expert_used_count(model.experts.routed)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    # Peers are fed token numbers, so the vocabulary need only load: controls, bytes, fillers.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (model.vocabulary - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{i}]" for i in range(len(tokens), model.vocabulary)])
    writer.add_token_scores([0.0] * model.vocabulary)
    writer.add_token_types(kinds)


def _llama_cpp_ffn(model: Architecture, ffn: FeedForwardWeights) -> Named:
    """With experts, each matrix is a stack of theirs."""
    assert ffn.up
    order = ffn.router.members()[0] if ffn.router else np.arange(model.neurons)
    stack, suffix = ((model.expert_count,), "_exps") if ffn.router else ((), "")
    down, format = ffn.down.matrix, widened(ffn.down.matrix.format)

    def by_neuron(matrix: Matrix) -> Deferred:
        shape = (*stack, model.expert_width, model.hidden)
        return replace(Deferred.rows_of(matrix, order), shape=shape)

    def turned() -> np.ndarray:
        """Its blocks then run the other way, so it is rounded a second time."""
        experts = order.reshape(-1, model.expert_width)
        return np.concatenate([encode(down.floats(rows).T, format) for rows in experts])

    named: Named = {
        f"ffn_gate{suffix}": by_neuron(ffn.gate.matrix),
        f"ffn_up{suffix}": by_neuron(ffn.up.matrix),
        f"ffn_down{suffix}": Deferred((*stack, model.hidden, model.expert_width), format, turned),
    }
    return named | ({"ffn_gate_inp": ffn.router.matrix} if ffn.router else {})
