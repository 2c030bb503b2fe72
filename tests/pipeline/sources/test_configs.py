"""Reading `config.json`: older spellings, leftover keys, and what is refused."""

import json
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from hotcold.pipeline.bench.gguf_architectures import check_writable
from hotcold.pipeline.bench.transformers_peer import _stock_config
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.families import FAMILIES, describe
from hotcold.runtime import HotcoldError

SIZES = {"vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 256, "num_key_value_heads": 2}
FALCON = SIZES | {"model_type": "falcon"}
MIXTRAL = LLAMA | {"model_type": "mixtral"}
QWEN_MOE = LLAMA | {"model_type": "qwen3_moe", "moe_intermediate_size": 64}
GRANITE_4 = LLAMA | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}
SMALLTHINKER = SIZES | {
    "model_type": "smallthinker",
    "moe_ffn_hidden_size": 64,
    "moe_num_primary_experts": 8,
    "moe_num_active_primary_experts": 2,
}
LEFTOVERS = {
    "_name_or_path": "somewhere",
    "_hotcold_recipe": {"steps": 1},
    "auto_map": {"AutoConfig": "absent.Config"},
    "torch_dtype": "bfloat16",
    "transformers_version": "4.31.0",
}
ORIGINAL = {"original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "old",
    [
        LLAMA
        | {"rope_theta": 5e5, "rope_scaling": None, "pretraining_tp": 2, "max_sequence_length": 99},
        LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        LLAMA
        | {
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
            | ORIGINAL,
        },
        LLAMA
        | {
            "model_type": "arcee",
            "rope_scaling": {
                "type": "yarn",
                "rope_type": "yarn",
                "factor": 8.0,
                "mscale": 1.0,
                "beta_fast": 32.0,
            }
            | ORIGINAL,
        },
        LLAMA | {"model_type": "mistral"},
        LLAMA | {"model_type": "mistral", "sliding_window": None},
        LLAMA
        | {
            "model_type": "qwen2",
            "sliding_window": 64,
            "max_window_layers": 1,
            "use_sliding_window": False,
            "use_mrope": False,
        },
        LLAMA
        | {
            "model_type": "qwen2",
            "sliding_window": 64,
            "max_window_layers": 1,
            "use_sliding_window": True,
        },
        LLAMA | {"model_type": "qwen3"},
        MIXTRAL,
        QWEN_MOE | {"num_experts": 16, "max_window_layers": 1, "use_sliding_window": True},
        LLAMA | {"model_type": "nemotron", "partial_rotary_factor": 0.25, "nemo_version": "0.2"},
        LLAMA | {"model_type": "persimmon", "num_key_value_heads": 4, "rope_theta": 25e3},
        LLAMA | {"model_type": "granite"},
        LLAMA | {"model_type": "granitemoe"},
        GRANITE_4,
        FALCON | {"apply_residual_connection_post_layernorm": False},
        SIZES | {"model_type": "gpt2", "n_ctx": 1024},
    ],
)
def test_old_spellings_and_defaults_read_as_transformers_reads_them(old):
    resaved = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_json_string()
    assert describe(old | LEFTOVERS).spec == describe(json.loads(resaved)).spec


@pytest.mark.parametrize(
    ("first", "stock"),
    [
        ({"model_type": "RefinedWebModel", "multi_query": True}, {}),
        (
            {"model_type": "RefinedWeb", "n_head_kv": 2},
            {"new_decoder_architecture": True, "num_kv_heads": 2},
        ),
    ],
)
def test_falcons_first_spellings(first, stock):
    old = {"vocab_size": 320, "hidden_size": 128, "n_layer": 2, "n_head": 4} | first
    found, wanted = describe(old), describe(FALCON | stock)
    assert (found.spec, found.names) == (wanted.spec, wanted.names)


def test_longrope_ends_where_its_short_factors_do():
    scaling = {"type": "longrope", "short_factor": [1] * 16, "long_factor": [4] * 16}
    assert describe(LLAMA | ORIGINAL | {"rope_scaling": scaling}).spec.max_context == 512


@pytest.mark.parametrize(
    ("stated", "scaling", "context"),
    [
        (512, {"type": "yarn", "factor": 4.0}, 2048),
        (512, {"type": "yarn", "factor": 4.0} | ORIGINAL, 2048),
        (640, {"type": "yarn", "factor": 4.0} | ORIGINAL, 2048),
        (2048, {"type": "yarn", "factor": 4.0} | ORIGINAL, 2048),
        (2048, {"type": "yarn"} | ORIGINAL, 2048),
        (4096, {"type": "yarn", "factor": 4.0} | ORIGINAL, 4096),
        (512, {"type": "linear", "factor": 4.0}, 2048),
        (2048, {"type": "linear", "factor": 4.0} | ORIGINAL, 2048),
        (512, {"type": "dynamic", "factor": 4.0}, 512),
        (
            2048,
            {"type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
            | ORIGINAL,
            2048,
        ),
    ],
)
def test_rope_scaling_stretches_the_original_context_once(stated, scaling, context):
    settings = LLAMA | {"max_position_embeddings": stated, "rope_scaling": scaling}
    assert describe(settings).spec.max_context == context


def test_dual_chunk_attention_ends_with_the_original_context():
    chunks = {"chunk_size": 512, "local_size": 32} | ORIGINAL
    settings = LLAMA | {"model_type": "qwen2", "dual_chunk_attention_config": chunks}
    assert describe(settings).spec.max_context == 512


@pytest.mark.parametrize("family", [f for f in FAMILIES if f in transformers.CONFIG_MAPPING])
def test_no_setting_of_transformers_own_class_is_ignored(family):
    given = GRANITE_4 if family == "granitemoehybrid" else {"model_type": family}  # without Mamba
    given |= {"head_dim": 128} if family == "glm4_moe" else {}  # its default is odd
    defaults = transformers.AutoConfig.for_model(**given).to_dict()
    all_on = {name: value or 1 for name, value in defaults.items()}
    for name, value in all_on.items():
        with suppress(HotcoldError):
            assert name not in describe(defaults | {name: value}).ignored
    assert describe(defaults | {"novelty": 1}).ignored == ("novelty",)


REFUSED = [
    (
        LLAMA | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 64},
        "'qwen2_moe' is not supported",
    ),
    (QWEN_MOE | {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
    (QWEN_MOE | {"decoder_sparse_step": 0}, "impossible value"),
    (GRANITE_4 | {"layer_types": ["attention", "conv"]}, "layer_types to 'conv'"),
    (GRANITE_4 | {"layer_types": None}, "needs attention"),
    (GRANITE_4 | {"shared_intermediate_size": 100}, "shared_intermediate_size to 100"),
    (GRANITE_4 | {"logits_scaling": 0}, "impossible value"),
    (GRANITE_4 | {"residual_multiplier": -1}, "impossible value"),
    (MIXTRAL | {"num_experts_per_tok": 9}, "impossible value"),
    (MIXTRAL | {"num_local_experts": 10**12}, "impossible value"),
    (MIXTRAL | {"model_type": "turbosparsemixtral", "hidden_act": "silu"}, "hidden_act to 'silu'"),
    (SMALLTHINKER | {"moe_layer_layout": [0, 1]}, "moe_layer_layout"),
    (SMALLTHINKER | {"moe_enable_secondary_experts": True}, "moe_enable_secondary_experts"),
    (SMALLTHINKER | {"rope_layout": [1]}, "rope_layout"),
    (FALCON | {"alibi": True}, "alibi"),
    (FALCON | {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn"),
    (LLAMA | {"hidden_act": "shiftrelu", "hidden_act_param": 0.1}, "shiftrelu"),
    (LLAMA | {"hidden_act": "fatrelu"}, "no hidden_act_param"),
    (LLAMA | {"hidden_act": "fatrelu", "hidden_act_param": -1}, "impossible value"),
    (LLAMA | {"model_type": "bamboo", "hidden_act": "silu"}, "hidden_act to 'silu'"),
    (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    (LLAMA | {"rope_scaling": {"type": "linear"}}, "no factor"),
    (LLAMA | {"rope_scaling": {"type": "linear", "factor": 0}}, "impossible value"),
    (LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters"),
    (LLAMA | {"is_causal": False}, "is_causal"),
    (LLAMA | {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
    (LLAMA | {"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
    (LLAMA | {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "scale_emb": 12}, "scale_emb"),
    (LLAMA | {"model_type": "sparsellama", "scale_emb": 12}, "scale_emb"),
    (LLAMA | {"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
    (LLAMA | {"model_type": "mistral", "sliding_window": -3}, "impossible value"),
    (LLAMA | {"model_type": "mistral", "num_hidden_layers": 10**12}, "impossible value"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED)
def test_refused_by_name_before_any_weights_download(monkeypatch, tmp_path, settings, message):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(settings))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(path))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("fetched")
    )
    with pytest.raises(HotcoldError, match=message):
        Checkpoint("nobody/nothing")


def test_describing_imports_no_torch():
    script = (
        "import sys; from hotcold.pipeline.sources.download import describe;"
        f"describe({FALCON}); sys.exit(bool({{'torch', 'transformers'}} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def as_bundle(settings, activation=None):
    model = describe(settings, activation).spec
    return SimpleNamespace(spec=model, manifest=SimpleNamespace(source_config=settings))


def test_peers_refuse_what_they_would_compute_wrongly():
    windowed = LLAMA | {"model_type": "mistral", "sliding_window": 512}
    check_writable(describe(windowed).spec, 512)
    for settings, reason in (
        (windowed | {"sliding_window": 511}, "window of 511"),
        (LLAMA | {"intermediate_size": 250}, "multiples of 32"),
        (LLAMA | {"hidden_act": "drelu"}, "kinds of layer"),
        (LLAMA | {"model_type": "persimmon", "num_key_value_heads": 4}, "kinds of layer"),
        (LLAMA | {"model_type": "qwen3", "attention_bias": True}, "kinds of layer"),
        (FALCON | {"parallel_attn": False}, "kinds of layer"),
        (QWEN_MOE | {"norm_topk_prob": False}, "kinds of layer"),
        (QWEN_MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]}, "kinds of layer"),
        (GRANITE_4 | {"position_embedding_type": "rope"}, "kinds of layer"),  # shared experts
        (SMALLTHINKER | {"rope_layout": [0, 1]}, "kinds of layer"),
    ):
        spec = describe(settings).spec
        with pytest.raises(HotcoldError, match=f"{reason}.*--gguf"):
            check_writable(spec, 512)
    assert _stock_config(as_bundle(FALCON)).model_type == "falcon"
    for bundle in as_bundle(FALCON, "relu"), as_bundle(LLAMA | {"model_type": "sparsellama"}):
        with pytest.raises(HotcoldError, match="transformers cannot build"):
            _stock_config(bundle)
