"""Calibrated quantisation, the sensitivities behind it, and bundles of mixed weights."""

import shutil
import weakref

import numpy as np
import pytest
import tiny
import torch
from folders import Interrupted, contents
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.quantizing import gptq_blocks, sensitivity
from hotcold.pipeline.quantizing.gptq import Gptq
from hotcold.pipeline.stages import training
from hotcold.pipeline.workdir import Work
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.formats import decode, encode, nearest_scales
from hotcold.runtime.placement.layout import cpu_scratch_bytes
from placed import budget, load
from safetensors.torch import load_file, save_file
from same_weights import SameWeights, assert_computes_the_same

MAX_KL = 0.02


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q3", "nl4", "nl3", "nl2"])
@pytest.mark.parametrize("width", [7, 300])
def test_gptq_harms_unseen_inputs_less_and_about_as_estimated(format, width):
    torch.manual_seed(0)
    mixing = torch.randn(width, width) / torch.arange(1, width + 1)[:, None] ** 0.7
    seen, unseen = torch.randn(2, 4000, width) @ mixing
    weights, quantizer = torch.randn(200, width), Gptq(seen.T @ seen)

    def harm(encoded):
        errors = torch.from_numpy(decode(encoded, format, width)) - weights
        return float((unseen @ errors.T).square().sum())

    found = harm(quantizer.quantize(weights, format))
    assert found < 0.7 * harm(encode(weights.numpy(), format))
    # The estimate includes the damping, so on inputs as correlated as these it runs high.
    assert 0.3 < found / quantizer.expected_cost(weights, torch.ones(200), format) < 1.5


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q3", "nl4", "nl3", "nl2"])
def test_the_compiled_rounding_is_torchs(format):
    torch.manual_seed(0)
    wanted = torch.randn(32, 300) * torch.logspace(-7, 0.5, 300)
    wanted[:, 7] = 0
    given = (
        wanted,
        wanted * (1 + torch.randn(32, 300) / 20),
        torch.randn(32, 32) / 9,
        torch.rand(32),
    )
    blocks = []
    for rounding in gptq_blocks.round_in_torch, gptq_blocks.round_natively:
        results = torch.empty(32, 300, dtype=torch.int8), torch.empty(300), torch.empty(32, 300)
        rounding(block := gptq_blocks.Block(*given, *results), format)
        blocks.append(block)
    ours, theirs = ((block.levels * block.scales).double() for block in blocks)
    assert (ours == theirs).all(0).float().mean() > 0.95  # the rest meet ties
    scales = blocks[1].scales.numpy()
    np.testing.assert_array_equal(nearest_scales(scales, format), scales)
    torch.testing.assert_close(blocks[1].errors, wanted - theirs.float())


def test_lots_of_rows_on_several_threads_come_out_as_on_one(monkeypatch):
    """Threads that fill a cache together each get arrays of their own, which only they hold."""
    torch.manual_seed(0)
    weights, quantizer = torch.randn(4000, 128), Gptq(torch.eye(128))
    wanted, fresh, threads = (
        quantizer.quantize(weights, "nl4"),
        gptq_blocks._grid.__wrapped__,
        torch.get_num_threads(),
    )

    def spoiled_once_dropped(format):
        arrays = fresh(format)
        views = tuple(array[:] for array in arrays)
        for view, array in zip(views, arrays, strict=True):
            weakref.finalize(view, array.fill, 1)
        return views

    monkeypatch.setattr(gptq_blocks, "_grid", spoiled_once_dropped)
    torch.set_num_threads(2)
    try:
        np.testing.assert_array_equal(quantizer.quantize(weights, "nl4"), wanted)
    finally:
        torch.set_num_threads(threads)


def test_zero_weights_and_inputs_stay_zero():
    for format in ("q4_0", "q3"):
        encoded = Gptq(torch.zeros(40, 40)).quantize(torch.zeros(3, 40), format)
        assert not decode(encoded, format, 40).any()


@pytest.fixture(scope="module")
def mixed(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    work = shutil.copytree(prepared("llama-silu").work, folder / "work")
    trained = pipeline.train(work, max_kl=MAX_KL, mixed=True)
    for weights in ("nl4", "mixed"):
        pipeline.solve(work, weights=weights, context=1)
        pipeline.bundle(work, folder / weights)
    return Work(work), trained, Bundle(folder / "mixed"), Bundle(folder / "nl4")


@pytest.mark.parametrize(
    ("name", "module"), [("attention.output", "self_attn.o_proj"), ("ffn.0.down", "mlp.down_proj")]
)
def test_a_narrowings_estimate_is_near_its_kl_in_transformers(mixed, name, module):
    work, model, key = mixed[0], tiny.make_model("llama-silu"), f"{name}.weight"
    weight = model.get_submodule(f"model.layers.0.{module}").weight
    stored = weight.T if "down" in name else weight
    inputs = [sample.inputs for sample in read_samples(work.trace_folder, "test")]

    def predictions():
        return model(torch.tensor(inputs)).logits.log_softmax(-1)

    wanted, original, kls = predictions(), stored.clone(), []
    quantizer = sensitivity.read_quantizer(work, torch.device("cpu"), "decoder.0", key, "nl4")
    for format in ("nl4", "nl3"):
        stored.copy_(
            torch.from_numpy(decode(quantizer.quantize(original, format), format, len(stored.T)))
        )
        kls.append(float((wanted.exp() * (wanted - predictions())).sum(-1).mean()))
    estimate = sensitivity.read_sensitivity(work, "decoder.0").narrowing[key]
    assert 0.5 < (kls[1] - kls[0]) / estimate < 2


def test_a_mixed_bundle_keeps_its_budget_and_its_plan_counts_its_bytes(mixed, checkpoint, texts):
    work, trained, narrow, wide = mixed
    assert narrow.manifest.narrowed == set(trained.narrowed) != set()
    assert trained.speedup > trained.sparsity_speedup >= 1
    one, other = (
        pipeline.evaluate(b.folder, texts[1], tokens=1024, reference=checkpoint("llama-silu"))
        for b in (narrow, wide)
    )
    assert 0.4 * MAX_KL < one.total_kl - other.quantization_kl < MAX_KL

    stored = [tensor for part in narrow.parts.values() for tensor in part.values()]
    held = sum(np.asarray(getattr(tensor, "data", tensor)).nbytes for tensor in stored)
    for folder in (work.folder, narrow.folder):
        planned = pipeline.solve(folder, context=1)["ram_bytes"]
        assert planned - cpu_scratch_bytes(narrow.spec, 1) == held + 2 * (2 * 2 * 64)  # and KV


def test_the_cpu_and_a_gpu_run_a_mixed_bundle_as_transformers_does(gpus, mixed, hardware):
    gpus()
    for share in (0, 0.3, 1):
        loaded = load(mixed[2], hardware, budget(mixed[2], hardware, share))
        assert_computes_the_same(loaded.model, SameWeights("llama-silu", mixed[2].folder))


def test_calibration_beats_rounding_to_nearest(mixed, checkpoint, texts, tmp_path):
    model = checkpoint("llama-silu")
    pipeline.prepare(model, tmp_path / "nearest", dense=True, weights="nl4")
    calibrated, nearest = (
        pipeline.evaluate(folder, texts[1], tokens=512, reference=model).quantization_kl
        for folder in (mixed[3].folder, tmp_path / "nearest")
    )
    assert calibrated < 0.8 * nearest


def test_measuring_sensitivity_resumes(mixed, prepared, tmp_path, monkeypatch):
    work = Work(shutil.copytree(prepared("llama-silu").work, tmp_path / "work"))
    model, real, parts = (
        FloatModel(work.checkpoint, torch.device("cpu")),
        sensitivity._summarize,
        [],
    )

    def fail_second_call(part, *arguments):
        parts.append(part)
        if len(parts) == 2:
            raise Interrupted
        return real(part, *arguments)

    monkeypatch.setattr(sensitivity, "_summarize", fail_second_call)
    with torch.no_grad():
        with pytest.raises(Interrupted):
            sensitivity.measure(work, model)
        sensitivity.measure(work, model)
    assert parts == ["shared", "decoder.1", "decoder.1", "decoder.0"]
    assert contents(work.sensitivity_folder) == contents(mixed[0].sensitivity_folder)


def test_a_large_models_trace_saves_the_backward_pass_its_first_half(
    mixed, checkpoint, texts, tmp_path, monkeypatch
):
    monkeypatch.setattr(sensitivity, "default_weights", lambda spec: "mixed")
    pipeline.trace(checkpoint("llama-silu"), tmp_path, data=texts[0], tokens=5000)
    work = Work(tmp_path)
    model, run = FloatModel(work.checkpoint, torch.device("cpu")), []
    real = model.run_layer
    model.run_layer = lambda *given: (run.append(torch.is_grad_enabled()), real(*given))[1]
    with torch.no_grad():
        sensitivity.measure(work, model)
    assert run and all(run)
    assert contents(work.sensitivity_folder) == contents(mixed[0].sensitivity_folder)


def test_inputs_that_no_backward_pass_needs_do_not_stay(checkpoint, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "default_weights", lambda spec: "mixed")
    for tokens in 200, 300:
        pipeline.trace(checkpoint("llama-silu"), tmp_path / "b.work", data=texts[0], tokens=tokens)
        assert len(list(tmp_path.glob("b.work/sensitivity/.*/.input-1-0.safetensors"))) == 1
    pipeline.prepare(checkpoint("llama-silu"), tmp_path / "b", weights="f16", max_kl=0)
    assert not list(tmp_path.glob("b.work/sensitivity/.*"))


def test_layers_that_are_fitted_side_by_side_come_out_the_same(prepared, tmp_path, monkeypatch):
    before, threads = prepared("llama-relu"), torch.get_num_threads()
    work = shutil.copytree(
        before.work, tmp_path / "w", ignore=shutil.ignore_patterns("predictors", "train")
    )
    monkeypatch.setattr(training, "layers_at_once", lambda spec: 2)
    torch.set_num_threads(2)
    try:
        trained = pipeline.train(work, max_kl=before.trained.max_kl)
    finally:
        torch.set_num_threads(threads)
    for ours, theirs in zip(trained.layers, before.trained.layers, strict=True):
        assert ours.selector == theirs.selector
        assert ours.selected == pytest.approx(theirs.selected, abs=0.01)


def test_an_encoder_decoder_can_be_mixed(prepared, tmp_path):
    work = shutil.copytree(prepared("t5").work, tmp_path / "work")
    with pytest.raises(HotcoldError, match="--mixed"):
        pipeline.solve(work, weights="mixed")
    assert pipeline.train(work, max_kl=0.05, mixed=True).narrowed
    assert pipeline.solve(work)["weights"] == "mixed"
    assert pipeline.bundle(work, tmp_path / "b").against_float.kl < 0.05


def test_weights_too_large_for_uneven_levels_are_mixed_from_even_ones(tmp_path, checkpoint, texts):
    model = shutil.copytree(checkpoint("llama-silu"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = 100
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    options = {"data": [texts[0]], "tokens": 300, "weights": "mixed", "max_kl": 0.02}
    made = pipeline.prepare(model, tmp_path / "b", **options)
    formats = made.manifest.files["decoder.1.safetensors"].formats
    assert formats["ffn.0.up.weight"] == "q4_0" and set(formats.values()) <= {"q4_0", "q3"}
    assert made.manifest.mix == made.trained.mix
