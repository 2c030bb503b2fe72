"""Checkpoints as people save them: the same function as in transformers, or the true cause."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from folders import FIXTURES
from hotcold import pipeline
from hotcold.data.traces import Sample
from hotcold.pipeline.finetuning.export import export
from hotcold.pipeline.finetuning.ffn import Activation
from hotcold.pipeline.finetuning.network import Network
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import HotcoldError
from safetensors.torch import load_file, save_file
from variants import edit_config

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(3, tiny.VOCABULARY, 256).tolist()
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A Llama with a tied head and no biases."""
    return shutil.copytree(checkpoint("llama-silu"), tmp_path / "model")


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def rewrite(folder, change):
    save_file(change(take_tensors(folder)), folder / "model.safetensors", {"format": "pt"})


def logits(folder, tokens=TOKENS[:20], source=()):
    model = FloatModel(Checkpoint(str(folder)), CPU)
    return model.logits(model.final_states([Sample([*tokens, 0], 1, list(source))])).numpy()


def their_logits(folder, tokens=TOKENS[:20]):
    return tiny.reference_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), tokens)


def adding(*names, value=1.0):
    return lambda tensors: tensors | {name: torch.full((330,), value) for name in names}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new, 1): t for name, t in tensors.items()}


SAME_FUNCTION = {
    "value head": adding("v_head.summary.weight", "v_head.summary.bias"),
    "other modules": adding("score.weight", "mtp.fc.weight", "model.mm_projector.0.weight"),
    "buffers": adding("model.layers.0.self_attn.rotary_emb.cos_cached", "model.causal_mask"),
    "cache scales": adding("model.layers.1.self_attn.k_scale"),
    "zero bias": adding(f"{UP}.bias", value=0.0),
    "compiled": renaming("", "_orig_mod."),
    "compiled by layer": renaming(".mlp.", "._orig_mod.mlp."),
    "distributed": renaming("", "module._orig_mod."),
    "wrapped for rewards": renaming("", "pretrained_model."),
    "only the tied head": renaming("model.embed_tokens", "lm_head"),
}


@pytest.mark.parametrize("case", SAME_FUNCTION)
def test_leftovers_and_wrappers_change_nothing_nor_does_exporting(folder, tmp_path, case):
    rewrite(folder, SAME_FUNCTION[case])
    wanted = tiny.reference_logits(tiny.make_model("llama-silu"), TOKENS[:20])
    np.testing.assert_allclose(logits(folder), wanted, atol=1e-4)

    network = Network(opened := Checkpoint(str(folder)), 20, CPU, torch.float32)
    export(opened, network, map(network.block, range(2)), Activation("silu"), tmp_path / "copy")
    np.testing.assert_allclose(their_logits(tmp_path / "copy"), wanted, atol=1e-4)


def test_a_layer_for_later_tokens_is_left_out_only_if_the_config_says_so(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(HotcoldError, match=r"layers\.1.* is not part"):
        Checkpoint(str(folder))
    edit_config(folder, num_nextn_predict_layers=1)
    np.testing.assert_allclose(logits(folder), their_logits(folder), atol=1e-4)


def test_t5s_embedding_under_another_of_its_names(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("t5"), tmp_path / "t5")
    rewrite(folder, renaming("shared.", "encoder.embed_tokens."))
    wanted = tiny.reference_logits(tiny.make_model("t5"), TOKENS[:20], TOKENS[20:30])
    np.testing.assert_allclose(logits(folder, source=TOKENS[20:30]), wanted, atol=1e-4)
    rewrite(folder, lambda tensors: tensors | {"shared.weight": torch.ones(333, 72)})
    with pytest.raises(HotcoldError, match="differs from shared"):
        Checkpoint(str(folder))


def test_ignored_settings_and_yarns_whole_context_match_transformers(tmp_path, capsys):
    folder = variants.save_checkpoint("qwen3", tmp_path)
    edit_config(
        folder,
        "rope_parameters",
        max_position_embeddings=64,
        use_qk_norm=True,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.5},
    )
    assert Checkpoint(str(folder)).spec.max_context == 256
    assert "use_qk_norm, attn_factor" in capsys.readouterr().err
    np.testing.assert_allclose(logits(folder, TOKENS), their_logits(folder, TOKENS), atol=2e-4)


def test_identities_are_those_that_work_folders_have_recorded(tmp_path):
    folder = shutil.copytree(FIXTURES / "v1/model", tmp_path / "model")
    for kind, identity in {
        "default": "17cac7cad345e6f7b50870c9c4043e6ad95159c20fbbc810b8d8041dc6b7580b",
        "yarn": "0ab31b0d12c0132a546b8a1a39d64e91188eccb955aae64fd931b572129fe6b4",
        "linear": "377fedfb5c3a34fcb662da9a328220adea598c821bf686bed8f7cbe7ed4bcf00",
    }.items():
        edit_config(folder, rope_scaling={"rope_type": kind, "factor": 4.0 * (kind != "default")})
        assert Checkpoint(str(folder)).identity == identity


@pytest.mark.parametrize("stored_as", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_matrices_that_are_not_plain_floats_are_refused(folder, stored_as, dtype):
    tensors = take_tensors(folder)
    tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].to(dtype)
    (torch.save if stored_as.endswith("bin") else save_file)(tensors, folder / stored_as)
    for use in (Checkpoint, pipeline.plan)[: 1 if stored_as.endswith("bin") else 2]:
        with pytest.raises(HotcoldError, match=f"quantised.*{UP}"):
            use(str(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (adding(f"{UP}.weight_scale_inv"), "quantised.*weight_scale_inv"),
        (renaming("up_proj.weight", "up_proj.qweight"), "quantised.*qweight"),
        (adding(f"{UP}.lora_A.default.weight"), "LoRA"),
        (adding(f"{UP}.bias"), "up_proj.bias is not part"),
        (adding("lm_head.bias"), "lm_head.bias is not part"),
        (adding("_orig_mod.model.norm.weight"), "stored twice"),
        (adding(f"{UP}.weight", value=np.nan), "up_proj.weight.*not finite"),
        (adding(f"{UP}.weight", value=-np.inf), "up_proj.weight.*not finite"),
    ],
)
def test_tensors_that_change_the_function_are_refused_by_name(folder, change, cause):
    rewrite(folder, change)
    with pytest.raises(HotcoldError, match=cause):
        Checkpoint(str(folder)).load("decoder.0")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "W8A16"}}}, "quantised.*W8A16"),
        ({"quantize_config.json": {"bits": 5}}, "quantised.*quantize_config.json"),
        ({"scales.safetensors": None}, "quantised.*scales.safetensors"),
        ({"adapter_config.json": {}, "adapter_model.bin": {}}, "LoRA"),
    ],
)
def test_files_beside_the_weights_that_change_their_meaning(folder, files, cause):
    for name, settings in files.items():
        if settings is None:
            save_file(adding(f"{UP}.weight_scale")({}), folder / name)
        else:
            (folder / name).write_text(json.dumps(settings))
    for use in Checkpoint, pipeline.plan:
        with pytest.raises(HotcoldError, match=cause):
            use(str(folder))


def test_shards_without_their_index(folder):
    wanted = logits(folder)
    take_tensors(folder)
    tiny.save_checkpoint("llama-silu", folder, max_shard_size="300KB")
    identity = Checkpoint(str(folder)).identity
    (folder / "model.safetensors.index.json").unlink()
    assert np.array_equal(logits(folder), wanted) and Checkpoint(str(folder)).identity == identity
    (second := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(HotcoldError, match=f"{second.name}.* missing"):
        Checkpoint(str(folder))
    (folder / "model-00001-of-00099.safetensors").touch()
    with pytest.raises(HotcoldError, match="several sets of shards"):
        Checkpoint(str(folder))


def test_a_clone_without_git_lfs(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(HotcoldError, match="git lfs pull"):
        Checkpoint(str(folder))


@pytest.mark.parametrize(
    ("stated", "sampling", "unused"),
    [
        ({"top_k": 1, "eos_token_id": 1, "num_beams": 1}, {"top_k": 1}, []),
        (
            {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1, "top_p": None},
            {"temperature": 0.6, "repeat_penalty": 1.1},
            [],
        ),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}, []),
        (
            {"top_p": 7, "temperature": "hot", "typical_p": 0.5, "top_k": 20.0},
            {"top_k": 20},
            ["top_p", "temperature", "typical_p"],
        ),
    ],
)
def test_sampling_settings(folder, capsys, stated, sampling, unused):
    edit_config(folder, top_k=5)
    (folder / "generation_config.json").write_text(json.dumps(stated))
    assert Checkpoint(str(folder)).sampling == sampling
    notice = capsys.readouterr().err
    assert [name for name in stated if name in notice.partition("json:")[2]] == unused
    (folder / "generation_config.json").unlink()
    assert Checkpoint(str(folder)).sampling == {"top_k": 5}
