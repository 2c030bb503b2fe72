"""Comparing bundles. No test here depends on how fast anything is."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
import torch
from folders import FIXTURES, edit_json
from hotcold import pipeline
from hotcold.data.builtin import SCORING_TEXT, builtin_documents
from hotcold.data.sources import Source, read_source
from hotcold.data.traces import Sample, read_samples
from hotcold.pipeline.bench import rounds
from hotcold.pipeline.bench.engine import Hotcold, Timing
from hotcold.pipeline.calibration.samples import text_of
from hotcold.pipeline.comparing import plot, run, speeds
from hotcold.pipeline.evaluation import against_float
from hotcold.pipeline.evaluation.against_dense import scoring_context, scoring_samples
from hotcold.pipeline.evaluation.scoring import Comparison, scored_logits, text_fingerprint
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from same_weights import SameWeights

UNTIMED = ("--rounds", 0, "-t", 1)
BRIEF = (*UNTIMED, "--tokens", 20)
RELEASED = FIXTURES / "released"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr(run, "write_plot", lambda *_: True)  # which is slow


@pytest.fixture
def plotting(monkeypatch):
    monkeypatch.setattr(run, "write_plot", plot.write_plot)


@pytest.fixture(scope="module")
def dense(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("dense")

    def make(name, weights):
        if not (output := folder / f"{name}-{weights}").exists():
            pipeline.prepare(checkpoint(name), output, dense=True, weights=weights)
        return output

    return make


def samples_of(folder, text, tokens):
    bundle = Bundle(folder)
    model = load_model(bundle, scoring_context(bundle), 1)
    return scoring_samples(bundle, model, [Source(str(text))], tokens)


def kl_sums(name, samples, logits):
    """For each sample, from transformers' float model."""
    model, sums = tiny.make_model(name), []
    for sample in samples:
        wanted = tiny.reference_logits(model, sample.inputs, sample.source)[sample.prompt :]
        p, q = (torch.as_tensor(x).double().log_softmax(1) for x in (wanted, logits(sample)))
        sums.append(float((p.exp() * (p - q)).sum()))
    return np.array(sums)


def test_kls_and_intervals_are_those_of_transformers(hotcold, dense, checkpoint, texts):
    name, positions = "llama-relu", 4 * 128
    folders = [dense(name, weights) for weights in ("q4_0", "q8_0")]
    options = ("--data", texts[1], "--tokens", positions, "--reference", checkpoint(name))
    coarse, fine = hotcold("compare", *folders, *options, *UNTIMED, "--json").json["results"]

    samples, kls = samples_of(folders[0], texts[1], positions), []
    for same in (SameWeights(name, folder) for folder in folders):
        sums = kl_sums(name, samples, lambda s, same=same: same.logits(s.inputs)[s.prompt :])
        kls.append(sums / 128)

    def margin(means):
        return 3.182 * means.std(ddof=1) / 2  # Student's, for four windows

    for result, key, means in (
        (coarse, "kl", kls[0]),
        (fine, "kl", kls[1]),
        (fine, "kl_difference", kls[1] - kls[0]),
    ):
        low, high = result[f"{key}_interval"]
        assert result[key] == pytest.approx(means.mean(), rel=0.03)
        assert (low + high) / 2 == pytest.approx(result[key])
        if means is not kls[1]:  # whose spread is mostly that of rounding its inputs
            assert (high - low) / 2 == pytest.approx(margin(means), rel=0.1)
    assert fine["kl_difference_interval"][1] < 0 and coarse["kl_difference"] is None
    assert coarse["text_fingerprint"] == fine["text_fingerprint"] == text_fingerprint(samples)
    assert (coarse["tokens"], coarse["kl_from"]) == (positions, "float")
    assert coarse["bytes"] == sum(
        path.stat().st_size for path in map(folders[0].joinpath, Bundle(folders[0]).manifest.files)
    )


def test_a_difference_is_paired_by_window():
    first = Comparison(8, by_sample={n: [10.0 * n] * 2 for n in range(4)})
    second = Comparison(8, by_sample={n: [10.0 * n - n % 2] * 2 for n in (3, 1, 0, 2)})
    difference, interval = second.kl_over(first)
    margin = 3.182 * np.std([0, 1, 0, 1], ddof=1) / 2
    assert (difference, *interval) == pytest.approx((-0.5, -0.5 - margin, -0.5 + margin), abs=0.01)


def test_t5s_bundles_are_scored_on_the_finest_ones_outputs(hotcold, dense, prepared, texts):
    folders = dense("t5", "q4_0"), prepared("t5").bundle
    options = ("--data", texts[1], "--tokens", 120, *UNTIMED, "--json")
    coarse, fine = hotcold("compare", *folders, *options).json["results"]
    samples, model = samples_of(folders[1], texts[1], 120), load_model(Bundle(folders[0]), 512, 1)
    assert coarse["text_fingerprint"] == fine["text_fingerprint"] == text_fingerprint(samples)
    sums = kl_sums("t5", samples, lambda s: np.array([*scored_logits(model, model.new_cache(), s)]))
    assert coarse["kl"] == pytest.approx(sums.sum() / 120, rel=0.01)


def test_bytes_are_not_biased_towards_long_outputs(hotcold):
    given = (RELEASED / "bundles/encoder-decoder", "--data", RELEASED / "text.txt", "--tokens", 300)
    (found,) = hotcold("compare", *given, *UNTIMED, "--no-float", "--json").json["results"]
    wanted = hotcold("eval", *given, "--json").json["bytes_per_token"]
    assert found["bytes_per_token"] == pytest.approx(wanted, rel=0.01)


def test_it_agrees_with_eval_and_runs_the_float_model_once(
    hotcold, prepared, dense, checkpoint, texts, monkeypatch
):
    made, common = prepared("llama-relu"), ("--data", texts[1], "--tokens", 200, "--json")
    wanted = hotcold("eval", made.bundle, *common, "--reference", checkpoint("llama-relu")).json
    runs, float_logits = [], against_float.float_logits
    monkeypatch.setattr(
        against_float, "float_logits", lambda *given: runs.append(1) or float_logits(*given)
    )
    folders = dense("llama-relu", "q8_0"), made.bundle, made.bundle
    plain, sparse, again = hotcold("compare", *folders, *common, *UNTIMED).json["results"]
    assert sparse == again and sparse["kl"] == pytest.approx(wanted["total_kl"], abs=1e-5)
    assert sparse["text_fingerprint"] == wanted["text_fingerprint"]
    assert sparse["bytes_per_token"] == pytest.approx(wanted["bytes_per_token"], rel=0.05)
    assert (plain["settings"]["calibration"], plain["kl_from"]) == (None, "float")
    recorded = {"sources": ["calibration.txt"], "tokens": made.traced.tokens, "max_kl": 0.002}
    assert sparse["settings"]["calibration"] == recorded
    assert hotcold("compare", folders[1], *common, *UNTIMED).json["results"][0]["kl"] == again["kl"]
    assert len(runs) == 1


def test_without_its_checkpoint_the_finest_bundle_stands_in(hotcold, dense, tmp_path):
    folders = dense("llama-relu", "q4_0"), dense("llama-relu", "q8_0")
    name = Bundle(folders[0]).manifest.model
    shutil.copytree(RELEASED / "models/llama", name)  # a namesake, which must not be taken for it
    result = hotcold("compare", *folders, *BRIEF, "--json")
    coarse, fine = result.json["results"]
    assert (coarse["kl_from"], coarse["reference"]) == ("dense", folders[1].name)
    assert coarse["kl"] > 1e-3 and fine["kl"] < 1e-6 and "is not the model" in result.err
    assert "not from the float model" in hotcold("compare", *folders, *BRIEF, "--no-float").out
    assert not list((tmp_path / "cache/bench").iterdir())


def test_released_bundles_of_several_models(hotcold):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    Path("work").rename("bundle.work")
    shutil.copytree(RELEASED / "models/llama", "llama")
    others = (RELEASED / "bundles" / name for name in ("dense", "imported", "gpu", "mixed"))
    command = ("compare", "bundle", *others, *BRIEF)
    results = hotcold(*command, "--json").json["results"]
    assert [one["baseline"] for one in results] == [0, 1, 2, 0, 1]
    assert [one["kl_from"] for one in results] == ["float", "float", "dense", "float", "float"]
    assert results[4]["kl_difference"] == pytest.approx(results[4]["kl"] - results[1]["kl"])
    trained = json.loads(Path("bundle.work/train/stage.json").read_text())
    assert results[0]["settings"]["calibration"]["max_kl"] == trained["max_kl"]
    assert results[4]["settings"]["calibration"] is None
    shown = hotcold(*command, "--data", RELEASED / "text.txt").out
    for phrase in ("different models", "For #2, #5, KL is from the float", "not recorded whether"):
        assert phrase in shown


def test_one_reference_needs_one_tokenizer(hotcold, dense, checkpoint):
    other = shutil.copytree(checkpoint("llama-relu"), "other")

    def swap(content):
        words = content["model"]["vocab"]
        words["e"], words["a"] = words["a"], words["e"]

    edit_json("tokenizer.json", swap)(Path(other))
    pipeline.prepare(other, "swapped", dense=True)
    command = ("compare", dense("llama-relu", "q8_0"), "swapped", *BRIEF, "--reference", other)
    hotcold(*command).assert_refused("different tokenizers")


def test_it_says_which_were_calibrated_on_the_text(hotcold, prepared, bundle, texts):
    """By the work folder's samples, or for the copy without one by the file's name."""
    folders = prepared("llama-relu").bundle, bundle

    def seen(text):
        options = ("--data", text, "--tokens", 600, "--no-float", *UNTIMED, "--json")
        results = hotcold("compare", *folders, *options).json["results"]
        return [result["calibrated_on_text"] for result in results]

    fitted = read_samples(prepared("llama-relu").work / "trace", "fit")[0]
    Path("copied.txt").write_text(Bundle(bundle).tokenizer.decode(fitted.tokens), "utf-8")
    Path("calibration.txt").write_text(texts[1].read_text("utf-8")[:300], "utf-8")
    assert (seen("copied.txt"), seen("calibration.txt")) == ([True, False], [False, True])
    shown = hotcold("compare", bundle, "--data", texts[0], "--no-float", *BRIEF).out
    assert "used to calibrate #1" in shown
    edit_json("manifest.json", lambda m: m["calibration"].update(sources=["local text"]))(bundle)
    assert seen("calibration.txt") == [False, None]  # as `push` leaves it


def test_the_default_text_is_not_calibrated_on():
    calibration = "\n".join(map(text_of, builtin_documents()))
    texts = list(map(text_of, read_source(SCORING_TEXT, quiet=True)))
    pieces = [text[start : start + 60] for text in texts for start in range(0, len(text) - 60, 60)]
    assert len(pieces) > 300 and not any(piece in calibration for piece in pieces)


@pytest.mark.parametrize(("ram", "order"), [(2**40, "abababab"), (0, "aaaabbbb")])
def test_bundles_take_turns_if_they_fit_together(hotcold, dense, monkeypatch, ram, order):
    turns = []

    class Clocked(rounds.Worker):
        """In this process, where each turn takes a second longer than the one before."""

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def start(self, job):
            self.engine = Hotcold(job)

        def run(self):
            self.engine.run()
            turns.append("b" if self.engine.workload.source else "a")
            return {"": Timing(1, len(turns))}

        def notice(self):
            return ""

    monkeypatch.setattr(rounds, "Worker", Clocked)
    monkeypatch.setattr(rounds, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(speeds, "ram_at_hand", lambda: ram)
    folders = dense("llama-relu", "q8_0"), dense("t5", "q4_0")
    report = hotcold("compare", *folders, *BRIEF, "--rounds", 3, "--no-float", "--json").json
    assert "".join(turns) == order
    for letter, result in zip("ab", report["results"], strict=True):
        _, *own = (1 / turn for turn, whose in enumerate(order, 1) if whose == letter)
        assert (result["decode_tokens_per_second"], result["decode_range"]) == (own[1], own[::-2])


def test_the_table_and_plot_of_a_stored_bundle_with_odd_names(
    hotcold, dense, empty_store, plotting, monkeypatch
):
    odd = "[bold]$x^$ <b>&猫"
    shutil.copytree(dense("llama-relu", "q4_0"), odd)
    edit_json("manifest.json", lambda content: content.update(model="[/]\x1b[2J"))(Path(odd))
    store.add("kept", dense("llama-relu", "q8_0"))
    options = (*BRIEF, "--no-float", "-o", "plots/both.svg")
    result = hotcold("compare", odd, "kept", *options)
    first, second = (line for line in result.out.splitlines() if line.startswith(("1 ", "2 ")))
    assert odd in first and "[/]?[2J, q4_0" in first and "kept" in second and "q8_0" in second
    assert "All have: not calibrated." in result.out and "Wrote plots" in result.out
    assert {f"1. {odd}", "2. kept"} <= set(ElementTree.parse("plots/both.svg").getroot().itertext())

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = hotcold("compare", odd, "kept", *options).out  # which replaces that plot
    assert f"#1 {odd}: [/]?[2J, q4_0" in narrow and "…" not in narrow


def test_only_the_settings_wrap(hotcold, dense, prepared, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "125")
    folders = dense("llama-relu", "q8_0"), prepared("llama-relu").bundle
    shown = hotcold("compare", *folders, *UNTIMED, "--tokens", 512, "--no-float").out
    (row,) = (line for line in shown.splitlines() if line.startswith("2 "))
    assert (
        row.count("±") == 2 and "traced" in row and "predicted" not in row and "predicted" in shown
    )


def test_a_timed_bundle_is_drawn_where_its_figures_say(hotcold, dense, plotting):
    options = (*BRIEF, "--rounds", 1, "--no-float", "--json")
    report = hotcold("compare", dense("llama-relu", "q4_0"), *options).json
    (result,) = report["results"]
    assert result["decode_tokens_per_second"] > 0 and "CPU" in result["notice"]
    assert Path(report["plot"]).read_bytes().startswith(b"\x89PNG")
    plot.check_plot(Path(report["plot"]))
    result |= {"kl": 0.2, "kl_interval": (0.1, 0.4)}
    places = result["bytes_per_token"] / 1e6, result["decode_tokens_per_second"]
    for axes, x in zip(plot.draw([result]).axes, places, strict=True):
        point, _, bars = axes.containers[0]
        np.testing.assert_allclose(point.get_xydata(), [[x, 0.2]])
        np.testing.assert_allclose(bars[-1].get_segments(), [[[x, 0.1], [x, 0.4]]])


def test_namesakes_go_by_their_paths(hotcold, dense):
    paths = [str(shutil.copytree(dense("llama-relu", "q8_0"), Path(n, "b"))) for n in "xy"]
    results = hotcold("compare", *paths, *BRIEF, "--no-float", "--json").json["results"]
    assert [result["name"] for result in results] == paths and results[1]["kl_difference"] == 0


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ((), "comparison.png exists"),
        (("-o", "plot.pdf"), ".png or .svg"),
        (("-o", "comparison.png/plot.svg"), "cannot be written"),
        (("-o", "a.svg", "absent"), "no bundle at absent"),
        (("--data", "absent.txt"), "no such file"),
        (("--reference", "m", "--no-float"), "--no-float"),
        (("--device", "tpu"), "not a device"),
        (("--vram-budget", "lots"), "not a VRAM budget"),
        (("--tokens", 0), "--tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(hotcold, monkeypatch, options, phrase):
    monkeypatch.delattr(run, "form_groups")
    Path("comparison.png").write_bytes(b"a photograph")
    hotcold("compare", FIXTURES / "v2/bundle", *options).assert_refused(phrase)
    assert Path("comparison.png").read_bytes() == b"a photograph"


def test_a_fingerprint_covers_all_that_is_scored():
    variants = [
        [Sample([1, 2, 3, 4], 1)],
        [Sample([1, 2, 3, 5], 1)],
        [Sample([1, 2, 3, 4], 2)],
        [Sample([1, 2, 3, 4], 1, [7])],
        [Sample([1, 2], 1), Sample([3, 4], 1)],
    ]
    assert len(set(map(text_fingerprint, variants))) == len(variants)
    assert text_fingerprint(variants[0]) == "acf8bc8a"  # stored figures are compared with new ones


def test_the_stages_record_their_texts_and_old_figures_say_that_they_do_not(hotcold, prepared):
    made = prepared("llama-relu")
    tune, test = (text_fingerprint(read_samples(made.work / "trace", s)) for s in ("tune", "test"))
    figures = made.trained, made.trained.held_out, made.manifest.against_float
    assert [figure.text_fingerprint for figure in figures] == [tune, test, test]
    assert f"text fingerprint {test}" in hotcold("inspect", made.bundle).out
    assert "text fingerprint not recorded" in hotcold("inspect", FIXTURES / "v1/bundle").out
