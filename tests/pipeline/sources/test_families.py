"""Both forward passes against transformers, and the ways in which checkpoints are stored."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.forward import Model
from safetensors.torch import load_file, save_file
from stock_logits import float_logits, random_sample
from variants import edit_config


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dense_f16_logits_match_transformers(prepared, name, backend):
    bundle, sample = Bundle(prepared(name).bundle), random_sample(name, 230)
    model = load_model(bundle, 256)
    if backend == "reference":
        model = Model(bundle.weights, ReferenceBackend(bundle.spec, 256))
    state = model.new_cache()
    model.start(state, sample.source)
    logits = [model.prefill(state, sample.inputs[: sample.prompt])]
    logits += [model.decode(state, token, dense=True) for token in sample.inputs[sample.prompt :]]
    wanted = tiny.reference_logits(tiny.make_model(name), sample.inputs, sample.source)
    np.testing.assert_allclose(logits, wanted[sample.prompt - 1 :], atol=0.01 * wanted.std())


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_float_logits_match_transformers(checkpoint, name):
    samples, model = (
        [random_sample(name, length) for length in (12, 100, 31)],
        tiny.make_model(name),
    )
    wanted = np.concatenate([tiny.reference_logits(model, s.inputs, s.source) for s in samples])
    np.testing.assert_allclose(float_logits(checkpoint(name), samples), wanted, atol=1e-4)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("opt"), tmp_path / "a módel [1]")


@pytest.mark.parametrize("storage", ["sharded", "bin", "old bin", "sharded bin", "no prefix"])
def test_storage_forms_give_the_same_logits(checkpoint, folder, storage):
    state = tiny.make_model("opt").state_dict()
    (folder / "model.safetensors").unlink()
    if storage == "sharded":
        tiny.save_checkpoint("opt", folder, max_shard_size="100KB")
        assert len(list(folder.glob("*.safetensors"))) > 2
    elif storage == "sharded bin":
        shard_of = {key: f"pytorch_model-{i % 2}.bin" for i, key in enumerate(state)}
        for shard in set(shard_of.values()):
            torch.save({k: v for k, v in state.items() if shard_of[k] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    else:
        if storage == "no prefix":
            state = {key.removeprefix("model."): value for key, value in state.items()}
        zipped = storage != "old bin"
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    samples = [random_sample("opt", 20)]
    assert np.array_equal(float_logits(folder, samples), float_logits(checkpoint("opt"), samples))


def test_a_stored_head_wins_over_a_config_that_says_tied(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama-relu"), tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    assert not Checkpoint(str(folder)).spec.tied_head


def test_a_bin_file_runs_no_code(folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(HotcoldError, match="more than tensors"):
        Checkpoint(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("opt", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("opt", {"activation_function": "mish"}, "activation_function to 'mish'"),
        ("opt", {"hidden_size": None}, "has no hidden_size"),
        ("opt", {"num_attention_heads": 0}, "impossible value"),
        ("opt", {"ffn_dim": "wide"}, "impossible value"),
        ("opt", {"num_hidden_layers": 3}, "layers.2.* is missing"),
        ("opt", {"num_hidden_layers": 1}, "not part of this architecture"),
        ("opt", {"ffn_dim": 64}, "another shape"),
        ("llama-silu", {"sliding_window": 64}, "sliding_window"),
        ("llama-silu", {"rope_scaling": {"type": "spiral"}}, "RoPE type"),
    ],
)
def test_settings_are_refused_by_name(checkpoint, tmp_path, name, changes, message):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(HotcoldError, match=message):
        Checkpoint(str(folder)).load("decoder.0")


def test_identity_follows_the_weights_and_not_the_folder(checkpoint, folder):
    original = Checkpoint(str(checkpoint("opt"))).identity
    assert Checkpoint(str(folder)).identity == original
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    state["model.decoder.layers.1.self_attn.v_proj.weight"] *= 1.01
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    assert Checkpoint(str(folder)).identity != original
