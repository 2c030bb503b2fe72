"""Exports, read with the gguf library and checked against transformers."""

import json
import shutil

import exportable
import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from exportable import FILE, read_with_gguf
from folders import edit_json
from hotcold import pipeline
from hotcold.data import traces
from hotcold.data.traces import read_samples
from hotcold.pipeline.evaluation.scoring import text_fingerprint
from hotcold.pipeline.powerinfer import exporting
from hotcold.pipeline.powerinfer.compatibility import powerinfer_family
from hotcold.pipeline.sources.families import describe
from hotcold.predictors import bias_free
from hotcold.runtime import HotcoldError
from hotcold.runtime.model.blocks import BlockSpec
from hotcold.runtime.model.spec import LayerSpec
from msgspec.structs import replace

_GATED = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_up ffn_down_t"
# As PowerInfer's loader asks for them: outside the layers, in each, and those with a bias.
NAMES = {
    "llama": ("token_embd output_norm output", _GATED, ""),
    "bamboo": ("token_embd output_norm output", _GATED, ""),
    "falcon": (
        "token_embd output_norm output",
        "attn_norm attn_norm_2 attn_qkv attn_output ffn_up ffn_down_t",
        "output_norm attn_norm attn_norm_2",
    ),
    "opt": (
        "token_embd position_embd output_norm",
        _GATED.replace("ffn_gate", ""),
        f"output_norm {_GATED}",
    ),
}


@pytest.mark.parametrize("family", exportable.MODELS)
def test_the_file_has_just_the_tensors_that_powerinfer_loads(exported, tmp_path, family):
    reader, tensors = read_with_gguf(exported(family) / "export" / FILE, tmp_path)
    assert reader.fields["general.architecture"].contents() == family
    shared, own, biased = map(str.split, NAMES[family])
    layers = range(reader.fields[f"{family}.block_count"].contents())
    modules = shared + [f"blk.{layer}.{name}" for layer in layers for name in [*own, "fc1", "fc2"]]
    biases = {f"{name}.bias" for name in modules if name.rpartition(".")[2] in biased}
    assert tensors.keys() == {f"{name}.weight" for name in modules} | biases
    for name, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2 and name != "position_embd.weight"
        assert tensor.tensor_type.name == ("F16" if is_matrix else "F32")


def test_weights_are_laid_out_as_powerinfer_reads_them(exported, tmp_path):
    _, tensors = read_with_gguf(exported("llama") / "export" / FILE, tmp_path)
    layer = exportable.make_model("llama").model.layers[10]
    keys = layer.self_attn.k_proj.weight.half().view(2, 16, 64)
    stored = torch.tensor(tensors["blk.10.attn_k.weight"].data).view(2, 16, 64)
    assert stored[:, ::2].equal(keys[:, :8]) and stored[:, 1::2].equal(keys[:, 8:])
    assert np.array_equal(
        tensors["blk.10.ffn_down_t.weight"].data.T, layer.mlp.down_proj.weight.half()
    )

    _, tensors = read_with_gguf(exported("opt") / "export" / FILE, tmp_path)
    table = exportable.make_model("opt").model.decoder.embed_positions.weight
    assert tensors["position_embd.weight"].data.shape == (2050, 64)
    assert np.array_equal(tensors["position_embd.weight"].data[2:258], table[2:])


@pytest.mark.parametrize("family", exportable.MODELS)
def test_predictors_work_in_powerinfers_formula_as_reported(exported, family):
    folder, model = exported(family), exportable.make_model(family)
    predictors, kls, masks = exportable.read_predictors(folder / "export/predictors"), [], []
    for sample in (samples := read_samples(folder / "work/trace", "test")):
        sparse, *mask = exportable.masked_logits(model, sample.inputs, predictors)
        dense = tiny.reference_logits(model, sample.inputs)
        p, q = (torch.tensor(each[sample.prompt :]).log_softmax(-1) for each in (dense, sparse))
        kls.append((p.exp() * (p - q)).sum(1))
        masks.append(torch.stack(mask))
    selected, firing = torch.cat(masks, 2).numpy()
    record = json.loads((folder / "export/export.json").read_text())
    assert record["recall"] == pytest.approx(selected[firing].mean(), abs=1e-3)
    assert record["selected"] == pytest.approx(selected.mean(), abs=1e-3)
    assert record["kl"] == pytest.approx(float(torch.cat(kls).mean()), rel=0.005)
    assert record["text_fingerprint"] == text_fingerprint(samples)
    assert record["recall"] == pytest.approx(0.9, abs=0.03)
    assert record["selected"] < 0.5

    # Each layer's counts are its own.
    paths = (folder / f"export/activation/activation_{n}.pt" for n in range(len(predictors)))
    counts = np.stack([torch.load(path) for path in paths])
    likeness = np.corrcoef(counts, firing.mean(1))[: len(counts), len(counts) :]
    assert likeness.argmax(1).tolist() == list(range(len(counts)))


def test_each_shard_is_read_once_whether_it_is_held_or_not(exported, texts, tmp_path, monkeypatch):
    work, opened, reading = tmp_path / "work", [], traces._reading
    assert (
        pipeline.trace(exported("falcon") / "model", work, data=texts[0], tokens=4400).shards == 2
    )
    monkeypatch.setattr(traces, "_reading", lambda path: opened.append(path) or reading(path))
    monkeypatch.setattr(bias_free, "_GAUGE_SHARDS", 1)
    done = pipeline.export(work, tmp_path / "export", recall=0.9)
    shards = sorted((work / "trace/activations").rglob("*.parquet"))
    assert sorted(path for path in opened if path in shards) == shards
    assert done.recall == pytest.approx(0.9, abs=0.03) and done.selected < 0.5


def test_a_rerun_fits_nothing_and_a_damaged_export_is_made_again(
    hotcold, exported, tmp_path, monkeypatch
):
    folder = shutil.copytree(exported("opt"), tmp_path / "copy")
    export = ("export", folder / "work", "--format", "powerinfer", "-o", folder / "export")
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "fit_bias_free", None)
        (folder / "export/mine.powerinfer.gguf").touch()
        edit_json("export.json", lambda record: record.pop("text_fingerprint"))(folder / "export")
        earlier = hotcold(*export, "--recall", 0.9)
        assert "up to date" in earlier.err and "text fingerprint not recorded" in earlier.out
        assert "model.q4." in hotcold(*export, "--recall", 0.9, "--weights", "q4_0").out
        assert hotcold(*export, "--recall", 0.9).status == 0
    whole = (folder / "export" / FILE).read_bytes()
    (folder / "export" / FILE).write_bytes(whole[:-1])
    assert "with its activation folder" in hotcold(*export, "--recall", 0.9).out
    assert (folder / "export" / FILE).read_bytes() == whole
    assert hotcold(*export, "--recall", 0.99, "--json").json["recall"] > 0.98


def test_bad_requests(hotcold, exported, prepared, bundle, tmp_path):
    export = ("export", exported("opt") / "work", "-o")
    hotcold(*export, tmp_path / "e", "--format", "onnx").assert_refused("Choose powerinfer")
    hotcold(*export, tmp_path / "e", "--weights", "q8_0").assert_refused("misread q8_0")
    hotcold(*export, tmp_path / "e", "--recall", 95).assert_refused("not a recall")
    hotcold("export", bundle, "-o", tmp_path / "e").assert_refused("from traces")
    silu = prepared("llama-silu").bundle
    hotcold("export", silu, "-o", tmp_path / "e").assert_refused("not silu", "hotcold finetune")
    assert not (tmp_path / "e").exists()
    hotcold(*export, bundle).assert_refused("not empty")
    hotcold(*export, exported("falcon") / "export").assert_refused("another model")


def test_a_tokenizer_that_powerinfer_lacks_is_refused(exported, texts, tmp_path):
    model, work = shutil.copytree(exported("opt") / "model", tmp_path / "model"), tmp_path / "work"
    stored = json.loads((model / "tokenizer.json").read_text("utf-8"))
    (model / "tokenizer.json").write_text(json.dumps(stored | {"pre_tokenizer": None}))
    pipeline.trace(model, work, data=texts[0], tokens=300)
    with pytest.raises(HotcoldError, match="this tokenizer is neither"):
        pipeline.export(work, tmp_path / "e")


@pytest.mark.parametrize(
    ("name", "activation", "reason"),
    [
        ("mixtral", "relu", "experts"),
        ("prosparse", "fatrelu:0.01", "FATReLU"),
        ("arcee", None, "not relu2"),
        ("qwen2", "relu", "no biases"),
        ("qwen3", "relu", "share out the hidden size"),
        ("bamboo", "drelu", "no sliding window"),
        ("llama3", "relu", "RoPE scaling"),
        ("opt-350m", None, "pre-norm"),
        ("opt-bare", None, "biases on every matrix"),
        ("falcon-40b", None, "no biases"),
        ("gpt2-scaled", "relu", "1,000 neurons"),
        ("linear", "relu", "1,000 neurons"),
    ],
)
def test_a_model_that_it_would_run_wrongly_is_refused(name, activation, reason):
    kind, settings = variants.VARIANTS[name]
    config = transformers.AutoConfig.for_model(kind, **settings).to_dict()
    with pytest.raises(HotcoldError, match=f"wrongly: .*{reason}"):
        powerinfer_family(describe(config, activation).spec)


def test_whatever_is_not_listed_as_accepted_is_refused():
    class Mixer(BlockSpec, frozen=True, kw_only=True, tag="mixer"):
        name = "mixer"

    kind, settings = exportable.MODELS["llama"]
    config = transformers.AutoConfig.for_model(kind, **settings).to_dict()
    granite = describe(config | {"model_type": "granite", "attention_multiplier": 0.25})
    spec, (attention, ffn) = granite.spec, granite.spec.decoder[0].blocks
    assert powerinfer_family(spec) == "llama"
    novel = LayerSpec(blocks=(attention, Mixer(hidden=ffn.hidden, norm=ffn.norm), ffn))
    for changed, reason in (
        (replace(spec, embedding_scale=12), "no embedding_scale"),
        (granite.changed("ffn", neurons=[1024] * 11 + [2048]).spec, "all alike"),
        (replace(spec, decoder=(novel, novel)), "no mixer blocks"),
    ):
        with pytest.raises(HotcoldError, match=f"wrongly: .*{reason}"):
            powerinfer_family(changed)
