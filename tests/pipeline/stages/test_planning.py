"""Knowing before the work starts: `plan`, `prepare --dense`, and the check of the disk."""

import json
import re
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pandas as pd
import pytest
import tiny
import torch
from folders import contents
from hotcold import pipeline
from hotcold.cli import show
from hotcold.pipeline import estimates
from hotcold.pipeline.bench.synthetic import SHAPES
from hotcold.pipeline.evaluation import against_dense
from hotcold.pipeline.evaluation.against_dense import scoring_samples
from hotcold.pipeline.evaluation.scoring import scored_logits
from hotcold.pipeline.sources.families import describe
from hotcold.pipeline.stages import bundling, forecast, preparing, tracing
from hotcold.pipeline.stages.forecast import prepare_seconds
from hotcold.pipeline.stages.memory import memory_bytes
from hotcold.pipeline.storage.free_space import check_disk
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.placement.budget import show_size
from hotcold.runtime.system.progress import track
from same_weights import SameWeights, recorded
from threadpoolctl import threadpool_info


def config_only(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_plan_needs_only_the_config(hotcold, tmp_path):
    model = config_only(tmp_path / "7b", SHAPES["7b"])
    relu = hotcold("plan", model, "--vram-budget", 3, "--json").json
    assert relu["parameters"] == 7_241_465_856  # Mistral 7B's, without its norms
    assert 0 < relu["vram_bytes"] <= 3 * 2**30 and not relu["fits_entirely"]
    assert hotcold("plan", model, "--hardware", "rtx4090", "--json").json["fits_entirely"]
    silu = hotcold("plan", model, "--activation", "silu", "--json").json
    sparser = hotcold("plan", model, "--activation", "drelu", "--json").json
    assert (silu["weights"], relu["weights"]) == ("mixed", "nl4")
    assert 1 < silu["speedup"] < relu["speedup"] < sparser["speedup"]
    text = hotcold("plan", model, "--activation", "silu").out
    assert all(phrase in text for phrase in ("is supported", "estimated", "contribute enough"))
    hotcold("plan", config_only(tmp_path / "m", {"model_type": "mamba"})).assert_refused("mamba")


def test_plan_compares_budgets_and_formats(hotcold, tmp_path):
    model = config_only(tmp_path / "m", SHAPES["7b"] | {"num_hidden_layers": 2})
    command = ("plan", model, "--hardware", "rtx3060")
    both = ("--vram-budget", 0, "--vram-budget", 4, "--weights", "q8_0", "--weights", "nl4")
    plans = hotcold(*command, *both, "--json").json["plans"]
    wanted = [(weights, [size]) for weights in ("q8_0", "nl4") for size in (0, 4 * 2**30)]
    assert [(plan["weights"], plan["vram_budgets"]) for plan in plans] == wanted
    assert plans[1] == hotcold(*command, "--vram-budget", 4, "--weights", "q8_0", "--json").json
    text = hotcold(*command, *both).out
    assert all(f"{plan['estimated_tokens_per_second']:,.1f}" in text for plan in plans)
    assert all(show_size(plan["work_bytes"]) in text for plan in plans)


def test_another_repeated_option_is_not_dropped_in_silence(hotcold, bundle):
    result = hotcold("solve", bundle, "--context=8", "-c", 16, "--json", "--json")
    assert result.json["context"] == 16
    assert result.err == "--context is given 2 times, and only the last counts.\n"
    budgets = ("--vram-budget", 1, "--vram-budget", 0)
    assert "only the last" not in hotcold("solve", bundle, *budgets).err
    assert "`plan` and `solve` compare" in hotcold("prepare", *budgets).err


def test_runs_of_like_layers_share_a_row(tmp_path, capsys):
    model = config_only(tmp_path / "m", SHAPES["7b"] | {"num_hidden_layers": 6})
    plan = pipeline.plan(model, hardware="rtx4090")
    layers = plan["steps"][:-1]
    assert [step["name"] for step in layers] == [f"layer {index}" for index in range(6)]
    layers[3]["gpu_neurons"] -= 1
    show.placement(plan)
    rows = re.findall(r"^(layers? \S+) .* ([\d.]+ MiB)", capsys.readouterr().out, re.MULTILINE)
    counts = {"layers 0-2": 3, "layer 3": 1, "layers 4-5": 2}
    assert rows == [(name, show_size(n * layers[0]["vram_bytes"])) for name, n in counts.items()]


def test_prepare_shows_the_whole_jobs_time_and_a_rerun_only_what_is_left(
    hotcold, checkpoint, work, tmp_path, monkeypatch
):
    seconds = {"trace": 600, "train": 3000, "bundle": 1200}
    monkeypatch.setattr(preparing, "stage_seconds", lambda *_: seconds)
    monkeypatch.setattr(bundling, "compare_with_float", lambda *_, **__: None)
    command = ("prepare", checkpoint("llama-relu"), "--device", "cpu", "-o")
    assert "0%, up to 20 min left in all" in hotcold(*command, tmp_path / "b", "-w", work).err

    def stop(*_, **__):
        list(track([1], "Tracing"))
        raise HotcoldError("Enough.")

    monkeypatch.setattr(preparing, "trace", stop)
    assert "Tracing: 0%, about 80 min left in all" in hotcold(*command, tmp_path / "new").err


def test_the_forecast_goes_by_one_thread_when_it_was_not_interrupted(monkeypatch):
    def timings(*_, **__):
        assert {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"} <= {1}
        return [0.004] * 60 + [0.001] + [0.02] * 39

    monkeypatch.setattr(forecast, "repeat", timings)
    monkeypatch.setattr(forecast, "choose_threads", lambda _: 1)
    rate = forecast._multiplications_per_second.__wrapped__()
    assert rate == pytest.approx(1000 * forecast._TIMED_WIDTH**3)


def test_the_forecast_counts_streaming_and_the_disk():
    def mixture(experts, layers=2):
        config = {"model_type": "gpt_oss", "vocab_size": 201_088, "num_attention_heads": 64}
        config |= {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": layers}
        return describe(config | {"num_local_experts": experts}, None).spec

    small, large, deep = mixture(32), mixture(128), mixture(128, 36)
    assert memory_bytes(small, "mxfp4") < memory_bytes(large, "mxfp4") < 6e9
    assert memory_bytes(deep, "mxfp4") == memory_bytes(large, "mxfp4")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forecast, "_multiplications_per_second", lambda: 45e9)
        few, many = (sum(prepare_seconds(spec, 4000, "mxfp4").values()) for spec in (small, large))
        assert few < many < 1.5 * few  # idle experts are read, but not computed
        assert sum(prepare_seconds(large, 4000, "mxfp4", 60 * 10**9).values()) > many + 300
        patch.setattr(estimates, "LARGEST_HELD", 2**40)
        assert memory_bytes(large, "mxfp4") > 12.7e9 + 4.6e9


def test_a_towers_own_type_sizes_its_checkpoint():
    spec = describe(SHAPES["7b"], None).spec
    config = {"text_config": {"dtype": "bfloat16"}}
    assert estimates.checkpoint_bytes(spec, config) == 2 * spec.parameters


def test_plans_sizes_are_near_what_preparing_writes(hotcold, checkpoint, prepared):
    options = ("--tokens", 5000, "--weights", "f16", "--json")
    plan, result = hotcold("plan", checkpoint("llama-relu"), *options).json, prepared("llama-relu")
    work, bundle = (sum(map(len, contents(f).values())) for f in (result.work, result.bundle))
    assert bundle == pytest.approx(plan["bundle_bytes"]["f16"], rel=0.12)
    # The plan also counts what is there only while predictors are fitted.
    assert 0.2 < work / plan["work_bytes"] < 1


@pytest.mark.parametrize("name", ["llama-silu", "t5"])
def test_a_dense_bundle_needs_no_calibration(
    hotcold, checkpoint, texts, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(tracing, "read_documents", None)
    arguments = ("prepare", checkpoint(name), "-o", tmp_path / "b", "--dense")
    assert hotcold(*arguments, "--weights", "f16", "--json").json["work"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
    options = ("--data", texts[1], "--tokens", 100, "--reference", checkpoint(name), "--json")
    result = hotcold("eval", tmp_path / "b", *options).json
    assert result["kl"] == result["sparsity_kl"] == 0
    assert result["total_kl"] < 1e-5
    hotcold(*arguments, "--max-kl", 0.1).assert_refused("--dense", "--max-kl")


@pytest.fixture(scope="module")
def check_scores(prepared, texts):
    """The reference may be another model with the same tokens, as before a fine-tune."""
    bundle = Bundle(prepared("llama-relu").bundle)
    model, same = load_model(bundle, 256), SameWeights("llama-relu", bundle.folder)
    (sample,) = scoring_samples(bundle, model, [str(texts[1])], 128)
    run = recorded(model, model.new_cache(), sample.inputs, prompt=128)
    original = torch.tensor(tiny.reference_logits(tiny.make_model("llama-silu"), sample.inputs))
    original, dense, sparse = (
        logits[128:].double().log_softmax(-1)
        for logits in (original, same.logits(sample.inputs), same.logits(sample.inputs, run))
    )

    def kl(p, q):
        return float((p.exp() * (p - q)).sum(1).mean())

    def perplexity(p):
        return float(p[range(128), sample.targets].mean().neg().exp())

    def check(found):
        kls = {
            "total_kl": kl(original, sparse),
            "quantization_kl": kl(original, dense),
            "sparsity_kl": kl(original, sparse) - kl(original, dense),
            "kl": kl(dense, sparse),
        }
        perplexities = {
            "perplexity": perplexity(sparse),
            "dense_perplexity": perplexity(dense),
            "reference_perplexity": perplexity(original),
        }
        for name, wanted in kls.items():
            assert found[name] == pytest.approx(wanted, abs=2e-5), name
        for name, wanted in perplexities.items():
            assert found[name] == pytest.approx(wanted, rel=5e-5), name
        agreeing = int((original.argmax(1) == sparse.argmax(1)).sum())
        assert 128 * found["total_top1_agreement"] == pytest.approx(agreeing, abs=1)

    return check


def test_the_total_kl_is_what_transformers_computes(
    hotcold, checkpoint, prepared, texts, check_scores
):
    command = ("eval", prepared("llama-relu").bundle, "--data", texts[1], "--tokens", 128)
    check_scores(hotcold(*command, "--reference", checkpoint("llama-silu"), "--json").json)
    assert "from sparsity" in hotcold(*command, "--reference", checkpoint("llama-relu")).out
    hotcold(*command, "--reference", checkpoint("t5")).assert_refused("same tokens")


def test_a_total_kl_without_the_sparse_path_is_caught(
    checkpoint, prepared, texts, check_scores, monkeypatch
):
    def always_dense(*arguments, dense=False, intercept=None):
        return scored_logits(*arguments, True, intercept)

    monkeypatch.setattr(against_dense, "scored_logits", always_dense)
    folder, reference = prepared("llama-relu").bundle, checkpoint("llama-silu")
    found = pipeline.evaluate(folder, texts[1], tokens=128, reference=reference)
    with pytest.raises(AssertionError, match="total_kl"):
        check_scores(vars(found))


def test_a_small_disk_is_refused_before_anything_is_written_or_fetched(
    hotcold, tmp_path, monkeypatch
):
    config = config_only(tmp_path / "hub", SHAPES["7b"]) / "config.json"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    for free in (2, 30):
        usage = SimpleNamespace(free=free * 2**30)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        # 30 GiB would do for the checkpoint or for the bundle, but not for both.
        result = hotcold("prepare", "some/model", "-o", tmp_path / "b", "--dense")
        result.assert_refused("GiB on the disk", f"{free}.0 GiB free")
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


def test_what_an_interrupted_run_has_written_counts_towards_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=600))
    with pytest.raises(HotcoldError, match="600 B free"):
        check_disk({tmp_path / "a": 500, tmp_path / "b": 500})
    (tmp_path / "a").mkdir()
    (tmp_path / "a/part").write_bytes(bytes(500))
    check_disk({tmp_path / "a": 500, tmp_path / "b": 500})


def test_two_processes_write_the_trace_that_one_does(checkpoint, prepared, texts, tmp_path):
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    trace = ["-m", "hotcold.cli", "trace", checkpoint("opt"), "-w", tmp_path / "w", "--json"]
    trace += ["--data", texts[0], "--tokens", 5000, "--device", "cpu"]
    command = list(map(str, [sys.executable, "-m", *launch, *trace]))
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Tracing ") == 2
    shared, alone = json.loads(result.stdout), prepared("opt")
    assert (shared["shards"], shared["fingerprint"]) == (2, alone.traced.fingerprint)
    found, wanted = (
        pd.read_parquet(w / "trace/statistics.parquet") for w in (tmp_path / "w", alone.work)
    )
    pd.testing.assert_frame_equal(found, wanted, atol=1e-3, rtol=1e-4)
    assert contents(tmp_path / "w/trace").keys() == contents(alone.work / "trace").keys()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
