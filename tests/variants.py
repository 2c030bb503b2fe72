"""A tiny random model for each family, and for each layout or setting that changes its formula."""

import json
from functools import cache

import tiny
import torch
import transformers
from tiny import CAUSAL, LLAMA

_BIASES = {"attention_bias": True, "mlp_bias": True}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 21}
_ORIGINAL = {"original_max_position_embeddings": 64}


def _rope(kind, **settings):
    parameters = {"rope_type": kind, "rope_theta": 300.0} | settings
    return "llama", LLAMA | {"rope_parameters": parameters}


# The stock class's model type, and its settings.
VARIANTS = {
    "opt-350m": (
        "opt",
        CAUSAL | {"ffn_dim": 330, "word_embed_proj_dim": 40, "do_layer_norm_before": False},
    ),
    "opt-bare": (
        "opt",
        CAUSAL | {"ffn_dim": 330, "_remove_final_layer_norm": True, "enable_bias": False},
    ),
    "falcon-7b": ("falcon", CAUSAL),
    "falcon-40b": ("falcon", CAUSAL | _NEW_FALCON | {"activation": "relu", "bias": True}),
    "falcon-11b": ("falcon", CAUSAL | _NEW_FALCON | {"num_ln_in_parallel_attn": 1}),
    "falcon-serial": (
        "falcon",
        CAUSAL | {"multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "gpt2": ("gpt2", CAUSAL),
    "gpt2-scaled": ("gpt2", CAUSAL | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 21, "head_dim": 24}),
    "qwen2": ("qwen2", LLAMA | _WINDOWS | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        LLAMA | _WINDOWS | {"head_dim": 40, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "arcee": ("arcee", LLAMA | _BIASES),
    "nemotron": ("nemotron", LLAMA | _BIASES | {"head_dim": 24}),
    "persimmon": ("persimmon", CAUSAL | {"intermediate_size": 330, "num_attention_heads": 3}),
    "prosparse": ("llama", LLAMA),
    "bamboo": ("mistral", LLAMA | {"sliding_window": 21}),
    "llama3": _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    "linear": _rope("linear", factor=4.0),
    "dynamic": _rope("dynamic", factor=4.0),
    "yarn": _rope("yarn", factor=4.0, **_ORIGINAL),
    "yarn-tuned": _rope(
        "yarn",
        factor=4.0,
        beta_fast=4,
        beta_slow=2,
        mscale=2.0,
        mscale_all_dim=0.5,
        truncate=False,
        **_ORIGINAL,
    ),
    "longrope": _rope(
        "longrope",
        short_factor=[1 + i / 3 for i in range(9)],
        long_factor=[9.0] * 9,
        factor=2.0,
        original_max_position_embeddings=240,
    ),
}

# Families that ship their own code: what their config.json says, and their FFN's formula.
_REMOTE = {
    "prosparse": (
        {"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.01},
        lambda gate, up: torch.where(gate >= 0.01, gate, 0) * up,
    ),
    "bamboo": (
        {"model_type": "bamboo", "hidden_act": "relu"},
        lambda gate, up: gate.relu() * up.relu(),
    ),
}


def with_formula(model, formula):
    for layer in model.model.layers:
        mlp = layer.mlp
        mlp.forward = lambda x, m=mlp: m.down_proj(formula(m.gate_proj(x), m.up_proj(x)))
    return model


@cache
def make_model(name):
    family, settings = VARIANTS[name]
    config = transformers.AutoConfig.for_model(family, **settings, attn_implementation="eager")
    model = tiny.random_model(config)
    return with_formula(model, _REMOTE[name][1]) if name in _REMOTE else model


def edit_config(folder, *removed, **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(kept | changes))


def save_checkpoint(name, folder):
    """Without a tokenizer."""
    make_model(name).save_pretrained(folder)
    if name in _REMOTE:
        edit_config(folder, **_REMOTE[name][0], auto_map={"AutoConfig": "absent.Config"})
    return folder
