"""A tiny random model for each family, and for each layout or setting that changes its formula."""

import json
from functools import cache, partial

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import CAUSAL, LLAMA

_BIASES = {"attention_bias": True, "mlp_bias": True}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 21}
_ORIGINAL = {"original_max_position_embeddings": 64}
_MIXTRAL = LLAMA | {"num_local_experts": 5, "intermediate_size": 50}
_QWEN_MOE = LLAMA | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GRANITE = LLAMA | {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_GRANITE_4 = _GRANITE | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4}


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
    "mixtral": ("mixtral", _MIXTRAL),
    "qwen3-moe": ("qwen3_moe", _QWEN_MOE | _WINDOWS | {"head_dim": 24}),
    "qwen3-moe-normalized": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True}),
    "mixed-layers": ("qwen3_moe", _QWEN_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "sparse-step": ("qwen3_moe", _QWEN_MOE | {"decoder_sparse_step": 2}),
    "granite": ("granite", _GRANITE | _BIASES),
    "granite-moe": ("granitemoe", _GRANITE | _MIXTRAL | {"attention_bias": True}),
    "granite-4": (
        "granitemoehybrid",
        _GRANITE_4
        | {"num_local_experts": 0, "shared_intermediate_size": 200}
        | {"position_embedding_type": "rope"},
    ),
    "granite-4-shared": (
        "granitemoehybrid",
        _GRANITE_4 | _MIXTRAL | {"shared_intermediate_size": 100},
    ),
    "turbosparse-mixtral": ("mixtral", _MIXTRAL | {"intermediate_size": 256}),
    "smallthinker-4b": ("mixtral", _MIXTRAL | {"head_dim": 24, "tie_word_embeddings": True}),
    "smallthinker-21b": ("mixtral", _MIXTRAL | {"head_dim": 24}),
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
    "turbosparse-mixtral": (
        {"model_type": "turbosparsemixtral", "hidden_act": "relu"},
        lambda gate, up: gate.relu() * up.relu(),
    ),
}
_SMALLTHINKERS = {
    "smallthinker-4b": {
        "moe_primary_router_apply_softmax": False,
        "rope_layout": [1, 1],
        "sliding_window_layout": [0, 0],
    },
    "smallthinker-21b": {
        "moe_primary_router_apply_softmax": True,
        "rope_layout": [0, 1],
        "sliding_window_layout": [0, 1],
        "sliding_window_size": 21,
    },
}


def with_formula(model, formula):
    for layer in model.model.layers:
        mlp = layer.mlp
        if hasattr(mlp, "experts"):
            mlp.experts.forward = partial(_experts, mlp.experts, formula)
        else:
            mlp.forward = lambda x, m=mlp: m.down_proj(formula(m.gate_proj(x), m.up_proj(x)))
    return model


def _experts(module, formula, x, chosen, weights):
    """Runs them all, and keeps those chosen."""
    activations = formula(*(x @ module.gate_up_proj.mT).chunk(2, -1))
    shares = x.new_zeros(len(x), len(activations)).scatter(1, chosen, weights)
    return torch.einsum("te,etn,ehn->th", shares, activations, module.down_proj)


def _shut_most_gates(model):
    """So that predictors can pay. Experts have no biases, but a constant input acts as one."""
    model.model.embed_tokens.weight.mul_(8)[:, 0] = 8
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.chunk(2, 1)[0][..., 0].uniform_(-0.4, -0.15)
        layer.mlp.gate.weight[:, 0] /= 4


def _smallthinker_layer(layer, index, settings, x, position_embeddings, **_):
    logits, chosen = (x[0] @ layer.mlp.gate.weight.T).topk(2)
    weights = logits.exp() if settings["moe_primary_router_apply_softmax"] else logits.sigmoid()
    cos, sin = position_embeddings
    if not settings["rope_layout"][index]:
        cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
    seen = torch.ones(1, 1, x.shape[1], x.shape[1]).tril()
    if settings["sliding_window_layout"][index]:
        seen = seen.triu(1 - settings["sliding_window_size"])
    x = x + layer.self_attn(layer.input_layernorm(x), (cos, sin), seen.log())[0]
    normalized = layer.post_attention_layernorm(x)[0]
    return x + layer.mlp.experts(normalized, chosen, weights / weights.sum(1, keepdim=True))


def _respell_as_smallthinker(folder, settings, width):
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for old, new in ("gate", "primary_router"), ("w1", "gate"), ("w3", "up"), ("w2", "down"):
            name = name.replace(f".{old}.", f".{new}.")
        tensors[name] = tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    edit_config(
        folder,
        *("hidden_act", "intermediate_size", "num_local_experts", "num_experts_per_tok"),
        model_type="smallthinker",
        moe_ffn_hidden_size=width,
        moe_num_primary_experts=5,
        moe_num_active_primary_experts=2,
        **settings,
    )


@cache
def make_model(name, **changes):
    family, settings = VARIANTS[name][0], VARIANTS[name][1] | changes
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = tiny.random_model(transformers.AutoConfig.for_model(family, **settings, **eager))
    if name == "turbosparse-mixtral":
        _shut_most_gates(model)
    if name in _SMALLTHINKERS:
        for index, layer in enumerate(model.model.layers):
            layer.forward = partial(_smallthinker_layer, layer, index, _SMALLTHINKERS[name])
        return with_formula(model, lambda gate, up: gate.relu() * up)
    return with_formula(model, _REMOTE[name][1]) if name in _REMOTE else model


def edit_config(folder, *removed, **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(kept | changes))


def save_checkpoint(name, folder, **changes):
    """Without a tokenizer."""
    make_model(name, **changes).save_pretrained(folder)
    if name in _REMOTE:
        edit_config(folder, **_REMOTE[name][0], auto_map={"AutoConfig": "absent.Config"})
    if name in _SMALLTHINKERS:
        width = make_model(name, **changes).config.intermediate_size
        _respell_as_smallthinker(folder, _SMALLTHINKERS[name], width)
    return folder
