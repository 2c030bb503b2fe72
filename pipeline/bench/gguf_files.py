"""A Llama-shaped model's weights as a GGUF file, for llama.cpp or for PowerInfer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from ...runtime.architecture import Architecture
from ...runtime.errors import HotcoldError
from ...runtime.files import atomic
from ...runtime.formats import Format, encode, plain_blocks, row_bytes, widened
from ...runtime.progress import track
from ...runtime.weights import FeedForwardWeights, LayerWeights, Matrix, ModelWeights

_TYPES = {
    "f16": gguf.GGMLQuantizationType.F16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
    "q4_0": gguf.GGMLQuantizationType.Q4_0,
}


@dataclass(frozen=True)
class _Derived:
    """A matrix that is made only when its turn comes to be written."""

    rows: int
    width: int
    format: Format
    make: Callable[[], np.ndarray]
    experts: int = 0  # if its rows are those of so many matrices, one after another

    @property
    def data(self) -> np.ndarray:
        return self.make()


def _some_rows(matrix: Matrix, rows: np.ndarray) -> _Derived:
    return _Derived(len(rows), matrix.width, matrix.format, lambda: matrix.data[rows])


def _transposed(matrix: Matrix) -> _Derived:
    """Its blocks then run the other way, so it is rounded a second time."""
    format = widened(matrix.format)
    return _Derived(matrix.width, matrix.rows, format, lambda: encode(matrix.floats().T, format))


Named = Iterator[tuple[str, Matrix | _Derived | np.ndarray]]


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
    model: Architecture, weights: ModelWeights, path: Path, powerinfer: bool = False
) -> None:
    with atomic(path) as partial:
        writer = gguf.GGUFWriter(partial, "llama")
        _describe(writer, model)
        # Two passes, since the header comes first and only one layer is held at a time.
        for name, tensor in _tensors(model, weights, powerinfer):
            if isinstance(tensor, np.ndarray):
                writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
            else:
                rows, size = tensor.rows, row_bytes(tensor.width, widened(tensor.format))
                kind = _TYPES[widened(tensor.format)]
                experts = tensor.experts if isinstance(tensor, _Derived) else 0
                shape = (experts, rows // experts, size) if experts else (rows, size)
                writer.add_tensor_info(name, shape, np.dtype("uint8"), rows * size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in track(_tensors(model, weights, powerinfer), "Writing the peer's file"):
            if isinstance(tensor, np.ndarray):
                writer.write_tensor_data(tensor)
            elif tensor.format == "f16":
                writer.write_tensor_data(tensor.data)
            else:
                writer.write_tensor_data(plain_blocks(tensor.data, tensor.format))
        writer.close()
        if powerinfer:
            with partial.open("rb+") as file:
                file.write(b"PWRI")


def _describe(writer: gguf.GGUFWriter, model: Architecture) -> None:
    writer.add_context_length(model.max_context)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.expert_width)
    if model.experts:
        writer.add_expert_count(model.experts.count)
        writer.add_expert_used_count(model.experts.routed)
    writer.add_block_count(model.layers)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    writer.add_rope_freq_base(model.rope_theta)
    # Peers are fed token numbers, so the vocabulary need only load: controls, bytes, fillers.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (model.vocabulary - len(tokens))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"[{i}]" for i in range(len(tokens), model.vocabulary)])
    writer.add_token_scores([0.0] * model.vocabulary)
    writer.add_token_types(kinds)


def _tensors(model: Architecture, weights: ModelWeights, powerinfer: bool) -> Named:
    yield "token_embd.weight", weights.embedding
    assert weights.decoder_norm
    yield "output_norm.weight", weights.decoder_norm.gain
    if powerinfer or not model.tied_head:
        yield "output.weight", weights.head
    for index, layer in enumerate(weights.decoder):
        for name, tensor in _layer_tensors(model, layer, powerinfer):
            yield f"blk.{index}.{name}.weight", tensor


def _layer_tensors(model: Architecture, layer: LayerWeights, powerinfer: bool) -> Named:
    qkv, ffn = layer.attention.qkv.matrix, layer.ffn
    ends = np.cumsum([model.heads, model.kv_heads]) * model.head_size
    for name, rows in zip("qkv", np.split(np.arange(qkv.rows), ends), strict=True):
        if name != "v":  # GGUF rotates neighbouring rows, not rows half a head apart
            rows = rows.reshape(-1, 2, model.head_size // 2).swapaxes(1, 2).ravel()
        yield f"attn_{name}", _some_rows(qkv, rows)
    assert layer.attention.norm and ffn.norm and ffn.up
    yield "attn_norm", layer.attention.norm.gain
    yield "attn_output", layer.attention.output.matrix
    yield "ffn_norm", ffn.norm.gain
    if ffn.router:
        yield from _expert_tensors(model, ffn)
        return
    yield "ffn_gate", ffn.gate.matrix
    yield "ffn_up", ffn.up.matrix
    if powerinfer:
        assert ffn.predictor
        yield "ffn_down_t", ffn.down.matrix
        yield "fc1", ffn.predictor.features.matrix
        yield "fc2", ffn.predictor.scores.matrix
    else:
        yield "ffn_down", _transposed(ffn.down.matrix)


def _expert_tensors(model: Architecture, ffn: FeedForwardWeights) -> Named:
    assert ffn.router and ffn.up
    order, count, down = ffn.router.members()[0], model.expert_count, ffn.down.matrix

    def downs() -> np.ndarray:
        each = (replace(down, data=down.data[rows]) for rows in np.split(order, count))
        return np.concatenate([_transposed(matrix).data for matrix in each])

    yield "ffn_gate_inp", ffn.router.matrix
    yield "ffn_gate_exps", replace(_some_rows(ffn.gate.matrix, order), experts=count)
    yield "ffn_up_exps", replace(_some_rows(ffn.up.matrix, order), experts=count)
    shape = count * model.hidden, model.expert_width
    yield "ffn_down_exps", _Derived(*shape, widened(down.format), downs, count)
