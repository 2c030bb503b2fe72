"""What the stages produce, checked against transformers, and how they rerun and resume."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from folders import Interrupted, contents
from hotcold import pipeline
from hotcold.data import traces
from hotcold.pipeline.calibration.samples import encode_document, passages, text_of, windows
from hotcold.pipeline.evaluation.scoring import scored_logits
from hotcold.pipeline.quantizing.quantizer import Quantizer
from hotcold.pipeline.stages import bundling, trace_shards, training
from hotcold.pipeline.storage.staging import claim
from hotcold.pipeline.workdir import PLACES, Work
from hotcold.predictors.neighbours import places_by_company
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.twin import project
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.forward import watching
from hotcold.runtime.placement.layout import cpu_scratch_bytes
from placed import assert_same_logits
from safetensors.numpy import load_file


def test_the_trace_holds_what_transformers_computes(prepared):
    folder, model = prepared("llama-relu").work / "trace", tiny.make_model("llama-relu")
    layer, inputs, activations = model.model.layers[1], [], []
    layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: activations.append(x[0][0]))
    for sample in traces.read_samples(folder, "fit"):
        tiny.reference_logits(model, sample.inputs)

    rows = pd.read_parquet(folder / "activations").query("layer == 1")
    assert rows["sample"].nunique() == len(inputs)
    stored = np.stack(rows["input"]) * rows["scale"].to_numpy()[:, None]
    np.testing.assert_allclose(stored, torch.cat(inputs), rtol=1e-3, atol=1e-4)
    active = [np.flatnonzero(row).tolist() for row in torch.cat(activations).numpy()]
    assert np.mean([list(a) == b for a, b in zip(rows["active"], active, strict=True)]) > 0.995

    statistics = pd.read_parquet(folder / "statistics.parquet").query("layer == 1")
    later = torch.cat([rows[1:] for rows in activations])
    np.testing.assert_allclose(statistics["frequency"], (later != 0).float().mean(0), atol=1e-3)
    np.testing.assert_allclose(statistics["mean_magnitude"], later.abs().mean(0), atol=1e-5)


def test_inputs_beyond_float16_survive_the_trace(tmp_path):
    residuals = np.array([[3e6, 1, -2e5], [1e-3, 2e-3, 0]], np.float32)
    traces.write_shard(traces.shard_path(tmp_path, 0, 0), np.zeros(2), np.ones(2), residuals, None)
    np.testing.assert_allclose(traces.read_residuals(tmp_path, 0, 0), residuals, rtol=1e-3)


def test_t5_is_traced_on_its_own_outputs_to_prefixed_inputs(prepared):
    sample = traces.read_samples(prepared("t5").work / "trace", "fit")[0]
    assert tiny.make_tokenizer("t5").decode(sample.source).startswith("translate: ")
    logits = tiny.reference_logits(tiny.make_model("t5"), sample.inputs, sample.source)
    assert (logits.argmax(1) == sample.tokens[1:]).mean() > 0.9  # written in q8_0


def test_sources_are_mixed_and_chats_use_the_template(checkpoint, tmp_path):
    chat = {"messages": [{"role": "user", "content": "zebra " * 20}]}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(chat)}\n" * 200)
    (tmp_path / "b.txt").write_text("quail " * 50_000)
    data = [tmp_path / "a.jsonl", tmp_path / "b.txt"]
    pipeline.trace(checkpoint("llama-silu"), tmp_path / "w", data=data, tokens=2000)
    decode = tiny.make_tokenizer("llama").decode
    texts = [decode(sample.tokens) for sample in traces.read_samples(tmp_path / "w/trace", "fit")]
    assert sum("<s>user\nzebra" in text for text in texts) == 4
    assert sum("quail" in text for text in texts) == 4


def test_an_enormous_chat_or_line_is_never_tokenised_whole():
    chat = [{"role": role, "content": "word " * 10**6} for role in ("user", "assistant")]
    assert max(len(text_of(each)) for each in passages([chat, "word " * 10**6])) == 100_000


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama-relu", {"predicted"}),
        ("opt", {"predicted"}),
        ("llama-silu", {"contribution"}),
    ],
)
def test_selectors_suit_the_model_and_keep_the_budget_on_new_text(prepared, texts, name, kinds):
    result = prepared(name)
    assert {layer.selector.kind for layer in result.trained.layers} <= kinds
    evaluation = pipeline.evaluate(result.bundle, texts[1], tokens=1024)
    assert 0 < evaluation.kl <= 0.002
    assert evaluation.ffn_bytes_share < (0.5 if kinds == {"predicted"} else 0.95)


def test_a_budget_of_zero_is_exact_and_a_larger_one_reads_less(work, tmp_path, texts, monkeypatch):
    monkeypatch.setattr(training, "find_options", None)  # another budget fits nothing again
    results = []
    for max_kl in (0, 0.05):
        kinds = {layer.selector.kind for layer in pipeline.train(work, max_kl=max_kl).layers}
        assert kinds == {"predicted" if max_kl else "gate-first"}
        pipeline.solve(work, weights="f16")
        pipeline.bundle(work, tmp_path / "b")
        results.append(pipeline.evaluate(tmp_path / "b", texts[1], tokens=256))
    assert results[0].kl < 1e-5 < results[1].kl
    assert results[0].recall > 0.999
    assert 1 > results[0].ffn_bytes_share > results[1].ffn_bytes_share


def test_eval_matches_masking_the_neurons_in_transformers(prepared, texts):
    bundle, model = Bundle(prepared("opt").bundle), tiny.make_model("opt")
    for matrix in (tensor for name, tensor in model.named_parameters() if "positions" not in name):
        if matrix.ndim == 2:  # as the bundle stores it
            matrix.copy_(matrix.half())
    documents = passages([texts[1].read_text("utf-8")[:2000]])
    sample = next(
        windows(bundle.tokenizer, (encode_document(bundle.tokenizer, d) for d in documents), 256)
    )
    dense = torch.tensor(tiny.reference_logits(model, sample.inputs)[128:]).log_softmax(-1)

    counts = np.zeros(4)  # active, computed, bytes read, dense bytes

    # The runtime's own selections: a score near zero can fall either way in another program.
    selections, runtime = ([], []), load_model(bundle, 256)
    note = watching(lambda _, index, activity: selections[index].append(activity.selected))
    list(scored_logits(runtime, runtime.new_cache(), sample, intercept=note))

    def masker(index):
        predictor = bundle.weights.ffns[index].predictor
        order = load_file(bundle.folder / f"decoder.{index}.safetensors")["ffn.0.original_index"]

        def mask(_, inputs, gates):
            features = np.maximum(project(predictor.features, inputs[0].numpy()[128:]), 0)
            chosen = np.stack(selections[index])
            assert (chosen == (project(predictor.scores, features) > 0)).mean() > 0.998
            selected = torch.tensor(chosen)[:, np.argsort(order)]
            active, row = gates[128:] > 0, 96 * 2
            computed = (active & selected).sum()
            read = row * (selected.sum() + computed)
            read += 128 * (predictor.features.bytes + predictor.scores.bytes)
            counts[:] += [active.sum(), computed, read, 2 * row * active.numel()]
            gates[128:] *= selected

        return mask

    for index, layer in enumerate(model.model.decoder.layers):
        layer.fc1.register_forward_hook(masker(index))
    sparse = torch.tensor(tiny.reference_logits(model, sample.inputs)[128:]).log_softmax(-1)

    result, targets = (
        pipeline.evaluate(bundle.folder, texts[1], tokens=128),
        (range(128), sample.targets),
    )
    assert result.dense_perplexity == pytest.approx(float((-dense[targets].mean()).exp()), rel=1e-3)
    assert result.perplexity == pytest.approx(float((-sparse[targets].mean()).exp()), rel=1e-3)
    assert result.kl == pytest.approx(
        float((dense.exp() * (dense - sparse)).sum(1).mean()), rel=0.01
    )
    agreement = float((dense.argmax(1) == sparse.argmax(1)).float().mean())
    assert result.top1_agreement == pytest.approx(agreement, abs=0.02)
    assert result.recall == pytest.approx(counts[1] / counts[0], abs=2e-3)
    assert result.ffn_bytes_share == pytest.approx(counts[2] / counts[3], abs=2e-3)


def test_coarser_formats_are_smaller_and_record_their_cost(work, tmp_path):
    kls, sizes = [], []
    pipeline.train(work, max_kl=0.001)  # so that skipping does not hide what the formats cost
    for weights in ("f16", "q8_0", "q4_0"):
        plan = pipeline.solve(work, weights=weights, context=1)
        kls.append(pipeline.bundle(work, tmp_path / weights).against_float.kl)
        bundle = Bundle(tmp_path / weights)
        sizes.append(bundle.bytes)
        scratch = cpu_scratch_bytes(bundle.spec, 1)
        stored = [t for part in bundle.parts.values() for t in part.values()]
        weight_bytes = sum(np.asarray(getattr(t, "data", t)).nbytes for t in stored)
        assert plan["ram_bytes"] - scratch == weight_bytes + 2 * (
            2 * 2 * 64
        )  # and one position's KV
    assert sizes == sorted(sizes, reverse=True)
    assert kls[2] > 3 * kls[0] > 0 and kls[2] - kls[0] > 5 * abs(kls[1] - kls[0])


def test_neurons_are_stored_hottest_first(prepared):
    layout = Bundle(prepared("opt").bundle).layout
    heat = layout.selected[0] + layout.kept[0]
    assert (np.diff(heat) <= 0).all()
    assert heat[0] > 3 * heat[-1]


def test_neurons_that_fire_together_are_put_side_by_side_within_their_band():
    random, company = np.random.default_rng(0), np.arange(1024) % 8
    needed = (random.random((400, 8)) < 0.2)[:, company] & (random.random((400, 1024)) < 0.8)
    order = np.argsort(places_by_company(-np.arange(1024.0), torch.from_numpy(needed)))
    assert (order // 64 == np.arange(1024) // 64).all()
    assert np.count_nonzero(np.diff(company[order])) < 16 * 8


def test_that_order_is_the_bundles_and_changes_no_logit(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("hotcold.predictors.neighbours._NARROWEST_BAND", 1)
    work = Work(shutil.copytree(prepared("opt").work, tmp_path / "work"))
    training.mend_selectors(work, [0, 1])
    pipeline.bundle(work.folder, tmp_path / "b")
    bundle, places = Bundle(tmp_path / "b"), work.selector_arrays("decoder.0")[PLACES]
    stored = bundle.mapped["decoder.0"].tensors
    assert PLACES not in stored and (np.diff(bundle.layout.kept[0]) > 0).any()
    assert (places[stored["ffn.0.original_index"]] == np.arange(len(places))).all()
    assert_same_logits(Bundle(prepared("opt").bundle), load_model(bundle, 256))


@pytest.mark.parametrize(
    ("module", "function", "calls"),
    [
        (trace_shards, "_trace_shard", 2),
        (training, "find_options", 2),
        (Quantizer, "quantize_part", 3),
    ],
)
def test_an_interrupted_stage_resumes(
    prepared, checkpoint, texts, tmp_path, monkeypatch, module, function, calls
):
    wanted, real, seen = contents(prepared("opt").bundle), getattr(module, function), []

    def fail_second_call(*arguments):
        seen.append(1)
        if len(seen) == 2:
            raise Interrupted
        return real(*arguments)

    def prepare():
        options = {"data": texts[0], "tokens": 5000, "weights": "f16", "max_kl": 0.002}
        pipeline.prepare(checkpoint("opt"), tmp_path / "b", **options)

    monkeypatch.setattr(module, function, fail_second_call)
    with pytest.raises(Interrupted):
        prepare()
    assert not (tmp_path / "b/manifest.json").exists()
    prepare()
    prepare()
    assert len(seen) == calls + 1  # only the failed call was repeated
    assert contents(tmp_path / "b") == wanted


def test_a_failed_rebuild_keeps_the_old_bundle_and_a_good_one_keeps_other_files(
    work, bundle, monkeypatch
):
    (bundle / "notes.txt").write_text("mine")
    before = contents(bundle)
    pipeline.solve(work, weights="q4_0")

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(bundling, "compare_with_float", fill_disk)
        pipeline.bundle(work, bundle)
    assert before.items() <= contents(bundle).items()
    assert pipeline.bundle(work, bundle).weights == "q4_0"
    assert contents(bundle).keys() == before.keys()


def test_two_runs_do_not_share_a_work_folder(work):
    with claim(work, "work folder", "work.json"), pytest.raises(HotcoldError, match="Another"):
        pipeline.train(work)
