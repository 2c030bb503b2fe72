"""llama.cpp's own formats: their importance matrix, its text, and scoring each file once."""

import shutil
import sys
from importlib.util import find_spec

import fake_llama_bench as fake
import gguf
import numpy as np
import pytest
import tiny
import torch
import variants
from hotcold import pipeline
from hotcold.data.traces import Sample, read_samples
from hotcold.pipeline.bench import marks
from hotcold.pipeline.bench.gguf_files import write_gguf
from hotcold.pipeline.bench.importance import importance_matrix
from hotcold.pipeline.bench.importance_text import ImportanceText, importance_text
from hotcold.pipeline.bench.lineup import line_up
from hotcold.pipeline.bench.peer_files import PeerFiles
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.bundle.reader import Bundle
from random_blocks import THOROUGH

needs_llama_cpp = pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs the bench extra")
needs_scripts = pytest.mark.skipif(sys.platform == "win32", reason="uses scripts as programs")

# K and IQ formats take rows in blocks of 256.
BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
QUICK = ("--scored", 200, "--rounds", 1, "-n", 2, "--prompt-tokens", 4, "-t", 1)

pytestmark = pytest.mark.usefixtures("private_cache")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """A mixture's checkpoint, and its dense bundle."""
    folder = tmp_path_factory.mktemp("granite")
    variants.save_checkpoint("granite-moe", folder / "model", **BLOCKS)
    tiny.make_tokenizer("llama").save_pretrained(folder / "model")
    pipeline.prepare(folder / "model", folder / "bundle", dense=True, weights="q4_0")
    return folder / "model", folder / "bundle"


def samples_of(seed, length=40):
    tokens = np.random.default_rng(seed).integers(3, tiny.VOCABULARY, (2, length))
    return [Sample(row, 1) for row in tokens.tolist()]


def inputs_of(model, modules, samples):
    """What transformers gives each module, for all the samples."""
    seen = [[] for _ in modules]
    hooks = [
        module.register_forward_pre_hook(lambda _, given, own=own: own.append(given))
        for module, own in zip(modules, seen, strict=True)
    ]
    for sample in samples:
        tiny.reference_logits(model, sample.inputs)
    for hook in hooks:
        hook.remove()
    return [[torch.cat(each, -2).squeeze(0) for each in zip(*own, strict=True)] for own in seen]


def test_the_matrix_is_each_inputs_mean_square(tmp_path):
    model, samples = variants.make_model("granite"), samples_of(0)
    found = importance_matrix(
        Checkpoint(str(variants.save_checkpoint("granite", tmp_path))), samples
    )
    attention, mlp = model.model.layers[1].self_attn, model.model.layers[1].mlp
    modules = {f"attn_{name}": getattr(attention, f"{name}_proj") for name in "qkv"}
    modules |= {f"ffn_{name}": getattr(mlp, f"{name}_proj") for name in ("gate", "up", "down")}
    modules["attn_output"] = attention.o_proj
    for name, (x,) in zip(modules, inputs_of(model, modules.values(), samples), strict=True):
        np.testing.assert_allclose(found[f"blk.1.{name}.weight"], x.square().mean(0), rtol=1e-3)


@pytest.mark.parametrize(("length", "some_idle"), [(40, False), (2, True)])
def test_an_experts_row_is_over_its_own_tokens_and_unweighted(tmp_path, length, some_idle):
    model, samples = variants.make_model("mixtral"), samples_of(0, length)
    found = importance_matrix(
        Checkpoint(str(variants.save_checkpoint("mixtral", tmp_path))), samples
    )
    experts = model.model.layers[1].mlp.experts
    ((x, chosen, _),) = inputs_of(model, [experts], samples)
    assert (len(chosen.unique()) < 5) == some_idle
    for expert in range(5):
        own = x[(chosen == expert).any(1)]
        gates, ups = (own @ experts.gate_up_proj[expert].T).chunk(2, -1)
        for name, given in ("gate", own), ("up", own), ("down", gates * gates.sigmoid() * ups):
            row = found[f"blk.1.ffn_{name}_exps.weight"].reshape(5, -1)[expert]
            wanted = given.square().mean(0) if len(own) else 1
            np.testing.assert_allclose(row, wanted, rtol=1e-3, atol=1e-7)


def test_its_text_is_the_bundles_own_but_never_what_is_scored(prepared, texts, bundle):
    made = prepared("llama-relu")
    fitted = read_samples(made.work / "trace", "fit")
    text = importance_text(Bundle(made.bundle), samples_of(0, 200))
    assert (text.name, text.samples) == (str(texts[0]), fitted[: len(text.samples)])
    assert 4096 <= text.tokens < 4096 + 256
    shifted = Sample([5] * 7 + fitted[1].tokens[100:], 1)
    assert importance_text(Bundle(made.bundle), [shifted]).samples[:2] == [fitted[0], fitted[2]]
    assert importance_text(Bundle(made.bundle), fitted).name == "the built-in text"
    alone = importance_text(Bundle(bundle), [])
    assert alone.name == "the built-in text" and alone.tokens >= 4096
    shutil.copytree(prepared("opt").work, f"{bundle}.work")  # another model's
    assert importance_text(Bundle(bundle), []) == alone


@needs_llama_cpp
def test_llama_cpps_quantiser_heeds_the_matrix_and_each_text_has_its_own_file(granite, tmp_path):
    from hotcold.pipeline.bench.llama_cpp_formats import Formats, quantize

    checkpoint = Checkpoint(str(granite[0]))
    one, other = (Formats(tmp_path, checkpoint, ImportanceText("", samples_of(n))) for n in (0, 1))
    plain = tmp_path / f"{checkpoint.identity[:32]}.Q4_K_S.gguf"  # as version 0.1 named it
    quantize(one.file("F16"), plain, "Q4_K_S", None)
    assert len({plain, one.file("Q4_K_S"), other.file("Q4_K_S")}) == 3

    def matrices(path):
        found = (t for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk."))
        return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in found if t.data.ndim > 1}

    exact, without, heeding = map(matrices, (one.file("F16"), plain, one.file("Q4_K_S")))
    importance = importance_matrix(checkpoint, one.text.samples)
    assert exact.keys() - importance.keys() == {"blk.0.ffn_gate_inp.weight"}
    for name in exact.keys() & importance.keys():
        weights = importance[name].reshape(-1, 1, 256)
        before, after = ((weights * (m[name] - exact[name]) ** 2).sum() for m in (without, heeding))
        assert after < 0.99 * before, name


@needs_llama_cpp
@needs_scripts
def test_a_race_of_formats_scores_each_file_once(hotcold, granite, texts, tmp_path):
    model, bundle = granite
    build = f"llama.cpp={fake.install(tmp_path / 'old', 'old')}"
    common = ("bench", bundle, "--reference", model, *QUICK, "--llama-bench", build)
    few = "IQ3_S" if THOROUGH else "Q3_K_S"  # the first spends seconds on its tables
    peers = [f"--peer=llama.cpp:{name}" for name in (few, "Q8_0")]
    ik = ("--llama-bench", f"ik={fake.install(tmp_path / 'ik', 'old')}")
    first = hotcold(*common, *peers, *ik, "--data", texts[1], "--json")
    ours, _, small, large, same, _ = first.json["results"]
    assert [first.err.count(f"Scoring {name} ") for name in (few, "Q8_0")] == [1, 1]
    assert (same["engine"], same["quality"]) == (f"ik:{few}", small["quality"])
    assert small["importance_matrix"]["text"] == "the built-in text"
    assert large["importance_matrix"] is None
    (reading,) = first.json["against_peers"]
    assert reading["formats"] == ["Q8_0", few]
    assert small["bytes_per_token"] < reading["peer_bytes_per_token"] < large["bytes_per_token"]
    assert reading["bytes_share"] == ours["bytes_per_token"] / reading["peer_bytes_per_token"]

    # A copy's marks are known too, but not those for other text, nor for another file of that name.
    copy = shutil.copy(small["file"], tmp_path / "copy.gguf")
    again = hotcold(*common, peers[1], "--gguf", copy, "--data", texts[1], "--data", texts[0])
    assert f"Scoring copy on {texts[1]}" not in again.err and "Scoring copy on" in again.err
    assert f"we read {reading['bytes_share']:.2f} of" in again.out
    shutil.copy(large["file"], copy)
    changed = hotcold(*common, "--gguf", copy, "--data", texts[1], "--json")
    assert changed.json["results"][2]["quality"] == large["quality"]


@needs_scripts
@pytest.mark.parametrize("library", [pytest.param(True, marks=needs_llama_cpp), False])
def test_a_file_that_cannot_be_scored_is_still_timed(
    hotcold, granite, texts, tmp_path, monkeypatch, library
):
    opened, path = Bundle(granite[1]), tmp_path / "fork.gguf"
    write_gguf(opened.spec, opened.parts, path)
    path.write_bytes(path.read_bytes().replace(b"granitemoe", b"a-new-kind"))
    monkeypatch.setattr(marks, "find_spec", lambda _: library)
    build = ("--llama-bench", f"a={fake.install(tmp_path / 'old', 'old')}", "--gguf", path)
    scoring = ("--reference", granite[0], "--data", texts[1], *QUICK)
    result = hotcold("bench", granite[1], *scoring, *build, "--json")
    peer = result.json["results"][2]
    assert (peer["quality"], peer["decode_tokens_per_second"]) == ([], 10)
    assert "fork is not scored" in result.err
    assert ("cannot load" if library else "bench extra") in result.err

    other = synthetic_bundle(tmp_path, "tiny", "q4_0", 1)
    write_gguf(other.spec, other.parts, path)
    hotcold("bench", granite[1], *scoring, *build).assert_refused("same tokens")


@needs_scripts
def test_a_file_with_another_activation_is_not_scored(hotcold, granite, texts, tmp_path):
    model = shutil.copytree(granite[0], tmp_path / "model")
    variants.edit_config(model, hidden_act="relu")
    pipeline.prepare(model, tmp_path / "relu", dense=True)
    build = ("--llama-bench", f"a={fake.install(tmp_path / 'old', 'old')}")
    scoring = ("--reference", model, "--data", texts[1], *QUICK)
    result = hotcold("bench", tmp_path / "relu", *scoring, *build, "--json")
    assert [bool(one["quality"]) for one in result.json["results"]] == [True, True, False]
    assert "another activation" in result.err


def test_nor_is_a_t5_whose_logits_llama_cpp_does_not_scale(prepared, granite, tmp_path):
    (path := tmp_path / "given.gguf").touch()
    peers, flaws = line_up((), ggufs=[path]), []
    for bundle in prepared("t5").bundle, granite[1]:  # both have a scale
        (file,) = PeerFiles(tmp_path, Bundle(bundle), None).make(peers, []).values()
        flaws.append(file.flaw)
    assert flaws == ["does not scale this T5's logits", ""]
