"""Tiny random models of today's families. Their configs are spelt as the published ones are."""

import json
import math
import os
from functools import cache

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

_BASE = tiny.LLAMA | {"hidden_size": 64, "intermediate_size": 160, "head_dim": 24}
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_ROUTER = {"num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
_DEEPSEEK = _ROUTER | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_NEMOTRON = {name: value for name, value in _BASE.items() if name != "num_hidden_layers"} | {
    "model_type": "nemotron_h",
    "mamba_num_heads": 6,
    "mamba_head_dim": 40,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 32,
    "expand": 2,
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "rope_theta": 10_000,
    "time_step_limit": [0.0, math.inf],
}
_NEMOTRON_3 = _NEMOTRON | _DEEPSEEK | {"moe_shared_expert_intermediate_size": 96}
_DELTA_NET = _BASE | {
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 17,
    "linear_value_head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "mrope_interleaved": True}
_QWEN_3_5 = _DELTA_NET | {
    "attn_output_gate": True,
    "layer_types": [_LINEAR, _FULL],
    "rope_parameters": _MROPE
    | {"mrope_section": [1, 1, 1], "rope_theta": 300, "partial_rotary_factor": 0.25},
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 48}
_QWEN_VL = _BASE | {"rope_theta": 300, "rope_scaling": _MROPE | {"mrope_section": [4, 4, 4]}}
_GEMMA = _BASE | {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 21}
_GEMMA_3 = _GEMMA | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 16,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 100,
    "rope_theta": 3000,
}
_GEMMA_4 = _GEMMA | {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 3.0,
    "global_head_dim": 48,
    "layer_types": [_SLIDING, _FULL],
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "rope_parameters": {
        _FULL: {"partial_rotary_factor": 0.25, "rope_theta": 300.0, "rope_type": "proportional"},
        _SLIDING: {"rope_theta": 100.0, "rope_type": "default"},
    },
}
_PLAIN_HEADS = {name: value for name, value in _BASE.items() if name != "head_dim"}
_LFM2 = _PLAIN_HEADS | {
    "conv_L_cache": 3,
    "layer_types": ["conv", _FULL],
    "norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 300.0, "rope_type": "default"},
}
_GRANITE = _PLAIN_HEADS | {
    "model_type": "granitemoehybrid",
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
    "position_embedding_type": "nope",
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 96,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
_OTHER_VISION = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}


def _tower(kind, text, vision=_QWEN_VISION, **outer):
    text = {"model_type": f"{kind}_text"} | text
    return {"model_type": kind, "text_config": text, "vision_config": vision} | outer


CONFIGS = {
    "nemotron-h": _NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    "nemotron-3-nano": _NEMOTRON_3
    | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5},
    "nemotron-3-super": _NEMOTRON_3
    | {"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 5.0, "moe_latent_size": 40},
    "gpt-oss": _BASE
    | {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 21,
        "swiglu_limit": 7.0,
        "rope_theta": 300,
        "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "qwen3-next": _DELTA_NET
    | _QWEN_SHARED
    | {"model_type": "qwen3_next", "partial_rotary_factor": 0.25, "rope_theta": 300},
    "qwen3.5": _tower("qwen3_5", _QWEN_3_5, tie_word_embeddings=True),
    "qwen3.5-moe": _tower("qwen3_5_moe", _QWEN_3_5 | _QWEN_SHARED, tie_word_embeddings=False),
    "qwen3-vl": _tower("qwen3_vl", _QWEN_VL, tie_word_embeddings=False),
    "qwen3-vl-moe": _tower("qwen3_vl_moe", _QWEN_VL | _QWEN_EXPERTS, tie_word_embeddings=False),
    "gemma-2": _GEMMA
    | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma-3-1b": _GEMMA_3,
    "gemma-3": _tower(
        "gemma3",
        _GEMMA_3 | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        _OTHER_VISION,
        mm_tokens_per_image=4,
    ),
    "gemma-4-e2b": _tower(
        "gemma4",
        _GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True},
        None,
    ),
    "gemma-4-moe": _tower(
        "gemma4",
        _GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 48}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        None,
    ),
    "granite-4-h": _GRANITE | {"num_local_experts": 0},
    "granite-4-h-moe": _GRANITE
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 48}
    | {"mamba_proj_bias": True},
    "lfm2": _LFM2
    | {"model_type": "lfm2", "block_ff_dim": 300, "block_multiple_of": 32, "tie_embedding": True}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "conv_bias": True},
    "lfm2-moe": _LFM2
    | _ROUTER
    | {"model_type": "lfm2_moe", "num_experts": 6, "num_dense_layers": 1, "use_expert_bias": True},
    "phi-3": _PLAIN_HEADS
    | {
        "model_type": "phi3",
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 256,
        "partial_rotary_factor": 0.75,
        "sliding_window": 21,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + i / 3 for i in range(6)],
            "long_factor": [9.0] * 6,
        },
    },
    "smollm3": _PLAIN_HEADS | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "ministral": _BASE
    | {"model_type": "ministral", "sliding_window": 21, "layer_types": [_FULL, _SLIDING]},
    "mistral-3": _tower(
        "mistral3",
        _BASE
        | {
            "model_type": "ministral3",
            "rope_parameters": _YARN
            | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"rope_theta": 300.0, "original_max_position_embeddings": 16, "factor": 16.0},
        },
        _OTHER_VISION | {"model_type": "pixtral", "head_dim": 8},
        tie_word_embeddings=False,
    ),
    "olmo-2": _PLAIN_HEADS | {"model_type": "olmo2", "rope_theta": 300},
    "olmo-3": _PLAIN_HEADS
    | {"model_type": "olmo3", "layer_types": [_SLIDING, _FULL], "sliding_window": 21}
    | {"rope_theta": 500_000, "rope_scaling": _YARN | {"attention_factor": 1.2}},
    "glm-4.5": _BASE
    | _DEEPSEEK
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True}
    | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5, "routed_scaling_factor": 2.5},
}
# Between them these have every kind of FFN. `make test-all` prepares all.
_UNLIKE = ["nemotron-3-super", "gpt-oss", "gemma-4-moe"]
PREPARED = list(CONFIGS) if os.environ.get("HOTCOLD_TEST_ALL") else _UNLIKE


@cache
def make_model(name):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name])))
    sees = "text_config" in CONFIGS[name]
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, **eager).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        _randomize(name, key, tensor)
        tensor.copy_(tensor.half())  # so that the runtime has the very same weights
    return model


def _randomize(name, key, tensor):
    """No weight keeps its default, and recurrent heads remember for few tokens or for many."""
    if key.endswith("A_log"):
        tensor.uniform_(-5, 0)
    elif key.endswith(("correction_bias", "expert_bias")):
        tensor.normal_(0, 0.1)
    elif name.startswith("gpt-oss") and key.endswith("gate_up_proj"):  # large enough to be clamped
        tensor.normal_(0, 4 * tensor.shape[1] ** -0.5)
    elif name.startswith("gpt-oss") and key.endswith("down_proj"):
        tensor.normal_(0, 0.01)
    elif tensor.ndim > 1:
        tensor.normal_(0, tensor.shape[-1] ** -0.5)
    else:
        tensor.normal_(float(key.endswith(("weight", "scale", "scalar", ".D", "sinks"))), 0.2)
        if name.startswith("gemma-4") and key.endswith("q_norm.weight"):  # scores have no scale
            tensor /= 4
        from_zero = name.startswith(("gemma-2", "gemma-3", "qwen3-next", "qwen3.5"))
        if from_zero and key.endswith("norm.weight") and "linear_attn" not in key:
            tensor -= 1


def save_checkpoint(name, folder):
    """With its tensors named as published, and a tokenizer."""
    make_model(name).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    tiny.make_tokenizer("llama").save_pretrained(folder)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    for key in tensors:
        if name == "qwen3-vl-moe" and ".experts." in key:
            tensors[key] = make_model(name).state_dict()[key].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def text_parameters(settings):
    """As transformers counts them, without any other tower."""
    plain = {k: v for k, v in settings.items() if k not in ("quantization_config", "auto_map")}
    sees, config = "text_config" in plain, transformers.AutoConfig.for_model(**plain)
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    return sum(
        tensor.numel()
        for name, tensor in model.named_parameters()
        if not sees or name.startswith(("model.language_model.", "lm_head."))
    )
