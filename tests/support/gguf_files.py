"""Tiny GGUF files, written with the gguf package."""

import json
from pathlib import Path

import gguf
import numpy as np
import tiny
from gguf import GGMLQuantizationType as Kind

# The settings and shapes that llama.cpp's converter gave a tiny model of each architecture.
OUTLINES = Path(__file__).parents[1] / "fixtures" / "gguf_outlines.jsonl"


def vocabulary():
    model = json.loads(tiny.make_tokenizer("llama").backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    settings = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if number < 3 else 1 for number in range(len(tokens))],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return named | {"tokenizer.chat_template": tiny.TEMPLATE}


def write(path, settings, tensors, kind=Kind.F32, split=0):
    """Matrices are stored as `kind`. Settings of None are left out. Returns the first file."""
    settings = vocabulary() | settings
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture"), split_max_tensors=split)
    for key, value in settings.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        own = kind if values.ndim > 1 else Kind.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-*-of-*.gguf")) if split else path


def from_llama(model):
    """The settings and tensors of one of transformers' Llamas."""
    config, names = model.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters["rope_theta"],
    }
    tensors = {}
    for name, tensor in model.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.numpy()
    named = {f"llama.{key}": value for key, value in settings.items()}
    return {"general.architecture": "llama"} | named, tensors


def outline_of(path):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    kept = (f"{architecture}.", "general.architecture")
    return {
        "settings": {k: f.contents() for k, f in reader.fields.items() if k.startswith(kept)},
        "shapes": {t.name: t.data.shape for t in reader.tensors if "rope" not in t.name},
        "values": {t.name: t.data.tolist() for t in reader.tensors if "rope" in t.name},
    }


def outlines():
    return {each.pop("name"): each for each in map(json.loads, OUTLINES.read_text().splitlines())}


def filled(outline):
    """Its settings, and random tensors."""
    rng, tensors = np.random.default_rng(0), dict(outline["values"])
    for name, shape in outline["shapes"].items():
        if name.endswith("ssm_a"):
            tensors[name] = -np.exp(rng.uniform(-5, 0, shape))
        elif "norm" in name or "scale" in name:
            tensors[name] = rng.normal(1, 0.2, shape) / (2 if "attn_q_norm" in name else 1)
        else:
            tensors[name] = rng.normal(0, shape[-1] ** -0.5 if shape[1:] else 0.2, shape)
    return dict(outline["settings"]), {name: np.float32(v) for name, v in tensors.items()}
