"""Today's families against transformers, on tiny random models."""

import json

import current
import pytest
import tiny
import transformers
from hotcold import pipeline
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.families import describe, towers
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.forward import Model
from hotcold.solver.cost import Choice, Cut, Spill
from on_disk import with_choices
from placed import assert_same_logits
from safetensors.torch import load_file, save_file
from stock_logits import (
    CONTEXT,
    assert_batches_and_prefixes_match,
    assert_float_logits_match,
    assert_logits_match,
)
from variants import edit_config


@pytest.mark.parametrize("name", current.CONFIGS)
def test_logits_match_transformers(tmp_path, name):
    folder, reference = current.save_checkpoint(name, tmp_path / "model"), current.make_model(name)
    assert_float_logits_match(folder, reference)
    cpu = dense_model(Checkpoint(str(folder)), "f16", tmp_path, CONTEXT)
    assert_logits_match(cpu, reference, 230)
    assert_batches_and_prefixes_match(
        cpu, reference, lengths=(50, 34), batched_from=(47, 32), shared=30, branched=10
    )
    assert_logits_match(Model(cpu.weights, ReferenceBackend(cpu.spec, CONTEXT)), reference, 40)


@pytest.mark.parametrize("name", current.CONFIGS)
def test_tensors_as_transformers_holds_them(tmp_path, name):
    reference = current.make_model(name)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert_float_logits_match(tmp_path, reference)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("nemotron-3-nano", "backbone.layers.1.mixer.experts.5.up_proj.weight"),
        ("nemotron-h", "backbone.embeddings.weight"),
        ("gpt-oss", "model.layers.0.mlp.experts.gate_up_proj_bias"),
        ("qwen3-next", "model.layers.0.mlp.experts.5.gate_proj.weight"),
        ("qwen3.5-moe", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("qwen3-vl-moe", "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("gemma-3", "language_model.model.layers.0.pre_feedforward_layernorm.weight"),
        ("gemma-4-moe", "model.language_model.layers.0.experts.gate_up_proj"),
        ("granite-4-h-moe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("lfm2-moe", "model.layers.1.feed_forward.experts.5.w3.weight"),
        ("mistral-3", "language_model.lm_head.weight"),
        ("glm-4.5", "model.layers.1.mlp.experts.5.down_proj.weight"),
    ],
)
def test_the_files_under_test_have_the_published_names(tmp_path, name, published):
    checkpoint = Checkpoint(str(current.save_checkpoint(name, tmp_path)))
    assert published in {stored.name for stored in checkpoint.stored.values()}


@pytest.mark.parametrize("name", current.PREPARED)
def test_a_prepared_bundle_skips_neurons_in_ram_and_on_disk(tmp_path, texts, name, monkeypatch):
    folder, reference = current.save_checkpoint(name, tmp_path / "model"), current.make_model(name)
    options = {"data": texts[0], "tokens": 600, "weights": "f16", "max_kl": 0.02}
    prepared = pipeline.prepare(folder, tmp_path / "bundle", **options)
    assert prepared.manifest.against_float.kl < 0.04
    assert pipeline.evaluate(prepared.bundle, texts[1], tokens=32).ffn_bytes_share < 0.9
    bundle = Bundle(prepared.bundle)
    layers = [
        Choice(False, Cut(0, 0), spill=Spill(layer.ffn.neurons // 2, True))
        if layer.ffn
        else Choice(False)
        for layer in bundle.spec.decoder
    ]
    assert_logits_match(with_choices(bundle, layers), reference, 30)
    assert_same_logits(bundle, with_choices(bundle, layers))
    monkeypatch.setattr("hotcold.solver.spill._LARGEST_BUFFER", 4096)
    in_turns = with_choices(bundle, layers)
    assert in_turns.backend.turns
    assert_same_logits(bundle, in_turns)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("gpt-oss", "sinks"),
        ("gpt-oss", "down_proj_bias"),
        ("gpt-oss", "router.bias"),
        ("nemotron-h", "A_log"),
        ("nemotron-h", "dt_bias"),
        ("nemotron-3-nano", "e_score_correction_bias"),
        ("qwen3-next", "A_log"),
        ("qwen3-next", "shared_expert_gate.weight"),
        ("gemma-4-e2b", "per_layer_model_projection.weight"),
        ("gemma-4-moe", "router.scale"),
        ("gpt-oss", {"swiglu_limit": 100.0}),
        ("gemma-2", {"attn_logit_softcapping": None}),
        ("gemma-3-1b", {"rope_local_base_freq": 3000}),
        ("smollm3", {"no_rope_layer_interval": 4}),
        ("olmo-3", {"sliding_window": 22}),
    ],
)
def test_the_comparison_would_notice_a_detail_going_wrong(tmp_path, name, tensor):
    folder = current.save_checkpoint(name, tmp_path / "model")
    if isinstance(tensor, dict):
        edit_config(folder, **tensor)
    else:
        stored = load_file(path := folder / "model.safetensors")
        save_file({k: v * (not k.endswith(tensor)) for k, v in stored.items()}, path)
    cpu = dense_model(Checkpoint(str(folder)), "f16", tmp_path, CONTEXT)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_logits_match(cpu, current.make_model(name), 40)


FULL_SIZE = """nemotron_h gpt_oss qwen3_next qwen3_5 qwen3_5_moe gemma2 gemma3 gemma4 lfm2 phi3
smollm3 mistral3 ministral3 olmo2 olmo3"""


@pytest.mark.parametrize("family", FULL_SIZE.split())
def test_a_full_size_config_as_transformers_saves_it(family):
    config = transformers.AutoConfig.for_model(family)
    described = describe(json.loads(config.to_json_string()))
    assert not described.ignored
    wanted = current.text_parameters(config.to_dict())
    assert described.spec.parameters == pytest.approx(wanted, rel=0.001)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron-h", {"hybrid_override_pattern": "M?*-"}, "type to '\\?'"),
        ("nemotron-h", {"time_step_limit": [0.1, 5]}, "time_step_limit"),
        ("glm-4.5", {"n_group": 3}, "topk_group"),
        ("glm-4.5", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3-next", {"shared_expert_intermediate_size": 50}, "shared_expert_intermediate_size"),
        ("qwen3-next", {"layer_types": ["linear_attention"] * 2}, "needs attention"),
        ("gemma-3-1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("lfm2", {"layer_types": ["conv"]}, "1 layer types for 2 layers"),
        ("gemma-3", {"text_config": None}, "no text_config"),
    ],
)
def test_what_changes_the_function_is_refused_by_name(name, changes, message):
    with pytest.raises(HotcoldError, match=message):
        describe(current.CONFIGS[name] | changes)


def test_a_text_tower_that_transformers_took_out_and_saved(tmp_path):
    whole = current.save_checkpoint("qwen3.5-moe", tmp_path / "whole")
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(tmp_path / "text")
    assert_float_logits_match(tmp_path / "text", current.make_model("qwen3.5-moe"))


def test_a_towers_tied_head_may_be_stored_too(tmp_path):
    reference = current.make_model("gemma-3")
    reference.config.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert "lm_head.weight" in tensors
    assert_float_logits_match(tmp_path, reference)


def test_gpt_oss_does_not_stop_where_its_reasoning_ends(tmp_path):
    folder, tokenizer = current.save_checkpoint("gpt-oss", tmp_path), tiny.make_tokenizer("llama")
    tokenizer.add_tokens(["<|end|>", "<|return|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(folder)
    edit_config(folder, vocab_size=400)
    (tmp_path / "text").mkdir()
    ends = Checkpoint(str(folder)).export_tokenizer(tmp_path / "text").end_tokens
    assert tokenizer.convert_ids_to_tokens(list(ends)) == ["</s>", "<|return|>"]


def test_a_tower_is_named_and_the_others_are_left_out(tmp_path, capsys):
    towers.say_text_only.cache_clear()
    Checkpoint(str(current.save_checkpoint("qwen3-vl", tmp_path)))
    said = capsys.readouterr().err
    assert "only the text tower" in said and "visual" not in said
