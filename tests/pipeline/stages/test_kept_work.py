"""A work folder keeps what it was made with, and damage in it is redone and never used."""

import json
import shutil
from pathlib import Path

import pytest
from folders import FIXTURES, Interrupted, contents, write_zeros
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.quantizing import sensitivity
from hotcold.pipeline.stages import bundling, trace_shards, training
from hotcold.runtime.bundle.reader import Bundle

MACHINE = ("--hardware", "rtx3060", "--vram-budget", 0)  # so that free RAM is not recorded


@pytest.fixture(scope="module")
def original(tmp_path_factory, texts):
    """Mixed weights, so that every kind of file is handed on."""
    folder = tmp_path_factory.mktemp("original")
    options = {"tokens": 400, "max_kl": 0.02, "weights": "mixed", "hardware": "rtx3060"}
    pipeline.prepare(FIXTURES / "v1/model", folder / "b", data=texts[0], vram_budget=0, **options)
    return folder


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "here"))
    return Path.cwd()


@pytest.fixture
def prepare(hotcold):
    def run(*options):
        result = hotcold("prepare", FIXTURES / "v1/model", "-o", "b", *MACHINE, *options)
        assert result.status == 0, result.err
        return result.err

    return run


def times(folder):
    return {name: (folder / name).stat().st_mtime_ns for name in contents(folder)}


def rewritten(folder, before):
    return {name for name, time in times(folder).items() if time != before.get(name)}


def stop(*_, **__):
    raise Interrupted


@pytest.mark.parametrize("options", [(), ("--tokens", 400), ("--max-kl", 0.02)])
def test_options_that_are_left_out_stay_as_they_were(here, original, prepare, texts, options):
    before = times(here)
    said = prepare(*options)
    assert f"400 tokens of {texts[0]}" in said
    assert "--weights mixed" in said
    assert contents(here) == contents(original)
    assert not [name for name in rewritten(here, before) if name.endswith(("parquet", "tensors"))]


def test_the_trace_is_kept_when_its_text_is_gone(hotcold, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(texts[0], "mine.txt")
    trace = ("trace", FIXTURES / "v1/model", "-w", tmp_path / "w", "--json")
    first = hotcold(*trace, "--data", "mine.txt", "--tokens", 400).json
    monkeypatch.chdir(tmp_path / "w")  # the text is on record by its full path
    longer = hotcold(*trace, "--tokens", 600)
    assert longer.json["tokens"] > first["tokens"]
    assert f"this run reads 600 tokens of {tmp_path / 'mine.txt'}" in longer.err
    (tmp_path / "mine.txt").unlink()
    assert hotcold(*trace).json == longer.json
    hotcold(*trace, "--tokens", 400).assert_refused("mine.txt", "no such file")
    assert hotcold(*trace).json == longer.json


def test_an_interrupted_trace_resumes_on_its_own_text(original, texts, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(trace_shards, "_trace_shard", stop)
        pipeline.trace(FIXTURES / "v1/model", tmp_path, data=texts[0], tokens=400)
    pipeline.trace(FIXTURES / "v1/model", tmp_path)
    assert contents(tmp_path / "trace") == contents(original / "b.work/trace")


def test_every_finished_stage_that_is_replaced_is_announced(here, prepare, texts):
    said = prepare("--data", texts[1], "--tokens", 400)
    for folder in "b.work/trace", "b.work/predictors", "b.work/train", "b":
        assert f"{folder} will be replaced" in said
    assert "tuned with --max-kl 0.02 --mixed" in prepare("--max-kl", 0)


def test_a_trace_with_no_record_of_its_text_is_kept_or_recognised(here, original, prepare, texts):
    (here / "b.work/trace/text.json").unlink()
    assert "no record of its text" in prepare("--tokens", 400)
    assert "trace is up to date" in prepare("--data", texts[0])
    assert contents(here) == contents(original)


HANDED_ON = [
    "trace/samples.parquet",
    "trace/head_moment.safetensors",
    "train/decoder.1.safetensors",
    "sensitivity/decoder.0.safetensors",
    "sensitivity/shared.json",
    "rounded/*/decoder.0.attention.qkv.weight.*",
]


@pytest.mark.parametrize("pattern", HANDED_ON)
def test_bundle_redoes_only_what_is_damaged(hotcold, here, original, pattern):
    damaged = list((here / "b.work").glob(pattern))
    for path in damaged:
        write_zeros(path)
    before = times(here / "b.work")
    result = hotcold("bundle", "b.work", "-o", "again")
    assert any(f"{path.name} is damaged" in result.err for path in damaged)
    assert contents(here / "again") == contents(original / "b")
    stems = {Path(name).with_suffix("") for name in rewritten(here / "b.work", before)}
    assert stems <= {path.relative_to(here / "b.work").with_suffix("") for path in damaged}


@pytest.mark.parametrize(
    "names",
    [
        ["trace/activations/layer=1/part-00000.parquet"],
        ["trace/statistics.parquet", "tokenizer.json"],
        ["predictors/decoder.0.safetensors", "train/decoder.0.safetensors"],
        ["work.json", "placement.json", "trace/stage.json"],
    ],
)
def test_prepare_mends_the_rest(here, original, prepare, names):
    for name in names:
        write_zeros(here / "b.work" / name)
    before = times(here / "b.work")
    assert f"{names[0]} is damaged" in prepare("--weights", "mixed")
    assert contents(here) == contents(original)
    assert "train/decoder.1.safetensors" not in rewritten(here / "b.work", before)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("train/stage.json", "train"), ("placement.json", "solve"), ("work.json", "trace")],
)
def test_a_record_that_is_changed_but_still_json_is_refused(hotcold, here, name, remedy):
    path = here / "b.work" / name
    path.write_text(path.read_text().replace("0", "1", 1).replace(": 256", ": 255"))
    json.loads(path.read_text())
    hotcold("bundle", "b.work", "-o", "b").assert_refused(path.name, "damaged", f"hotcold {remedy}")


def test_damaged_samples_are_not_redrawn_from_changed_text(hotcold, texts, tmp_path):
    text = shutil.copy(texts[0], tmp_path / "mine.txt")
    pipeline.trace(FIXTURES / "v1/model", tmp_path / "w", data=text, tokens=400)
    write_zeros(tmp_path / "w/trace/samples.parquet")
    shutil.copy(texts[1], text)
    hotcold("train", tmp_path / "w").assert_refused("samples.parquet", "has changed")
    pipeline.trace(FIXTURES / "v1/model", tmp_path / "w", data=text)
    assert read_samples(tmp_path / "w/trace", "fit")


@pytest.mark.parametrize(
    ("owner", "function", "pattern"),
    [
        (bundling, "compare_with_float", "b/.partial-*/decoder.0.safetensors"),
        (sensitivity._Passes, "_backward", "b.work/sensitivity/.partial-*/.input-1-0.safetensors"),
    ],
)
def test_damage_in_an_interrupted_stage(here, original, monkeypatch, owner, function, pattern):
    shutil.rmtree("b")
    shutil.rmtree("b.work/sensitivity")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(owner, function, stop)
        pipeline.bundle("b.work", "b")
    write_zeros(next(here.glob(pattern)))
    pipeline.bundle("b.work", "b")
    assert contents(here) == contents(original)


def test_bundling_does_not_need_the_activations(here, original, monkeypatch):
    shutil.rmtree("b.work/trace/activations")
    monkeypatch.setattr(trace_shards, "_trace_shard", stop)
    monkeypatch.setattr(training, "find_options", stop)
    pipeline.bundle("b.work", "again")
    assert contents(here / "again") == contents(original / "b")


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "released"))
    return Path.cwd()


def test_a_released_work_folder_is_kept_and_gains_checksums(hotcold, released):
    before = times(released / "work")
    said = hotcold("prepare", "model", "-o", "bundle", "-w", "work").err
    assert all(f"{stage} up to date" in said for stage in ("trace is", "selectors are", "are"))
    assert not [name for name in rewritten(released / "work", before) if name.endswith("tensors")]
    write_zeros(released / "work/train/decoder.0.safetensors")
    assert "decoder.0.safetensors is damaged" in hotcold("solve", "work").err


@pytest.mark.parametrize("model", ["as it was", "corrected"])
def test_refresh_replaces_the_tokenizer_and_no_weights(hotcold, released, model):
    tokens = Bundle("bundle").tokenizer.encode("x =  5")
    write_zeros(released / "bundle/tokenizer.json")
    (released / "model/generation_config.json").write_text('{"eos_token_id": 1, "top_k": 7}')
    if model == "corrected":
        (released / "model/chat_template.jinja").write_text("{{ messages[0].content }}!")
    before = times(released / "bundle")
    hotcold("refresh", "bundle").assert_refused("hotcold refresh bundle MODEL")
    assert "tokenizer.json" in hotcold("refresh", "bundle", "model", "--json").json["changed"]

    bundle = Bundle("bundle")
    bundle.verify()
    assert bundle.tokenizer.encode("x =  5") == tokens
    assert bundle.tokenizer.chat_template == (released / "model/chat_template.jinja").read_text()
    assert bundle.manifest.sampling == {"top_k": 7}
    assert bundle.manifest.against_float == Bundle(FIXTURES / "v1/bundle").manifest.against_float
    assert not [name for name in rewritten(released / "bundle", before) if name.endswith("tensors")]
    assert "up to date" in hotcold("refresh", "bundle", "model").out


def test_refresh_refuses_another_model(hotcold, released, checkpoint):
    from safetensors.torch import load_file, save_file

    hotcold("refresh", "bundle", checkpoint("opt")).assert_refused("is not the model")
    tensors = {n: t.clone() for n, t in load_file("model/model.safetensors").items()}
    tensors["model.norm.weight"][3] += 0.5
    save_file(tensors, "model/model.safetensors")
    hotcold("refresh", "bundle", "model").assert_refused("is not the model")
    assert contents(released / "bundle") == contents(FIXTURES / "v1/bundle")
