"""Experts and tables that are read in pieces give what they give when they are held whole."""

import shutil
from collections import Counter
from contextlib import contextmanager
from functools import cache

import current
import numpy as np
import pytest
import torch
from hotcold import pipeline
from hotcold.pipeline import estimates
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.quantizing.gptq import Gptq
from hotcold.pipeline.quantizing.gradients import Sums, through_head, through_layer
from hotcold.pipeline.quantizing.quantizer import Quantizer
from hotcold.pipeline.quantizing.sensitivity import read_sensitivity
from hotcold.pipeline.sources import streaming
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.stored_tensors import Stored
from hotcold.pipeline.workdir import Work
from hotcold.predictors.options import FEWEST_VISITS
from hotcold.predictors.routing import Routing
from hotcold.predictors.streamed import Streamed, by_row
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.blocks import DOWN, GATE, UP
from hotcold.runtime.model.formats import decode, encode
from hotcold.runtime.model.mixers import LAYER_TABLE
from hotcold.runtime.model.selector import EXPERT
from safetensors.torch import load_file, save_file
from stock_logits import random_sample

CPU, UNSEEN = torch.device("cpu"), 2
FAMILIES = [
    "gpt-oss",  # interleaved, with biases
    "glm-4.5",  # single experts, and a shared one
    "nemotron-3-nano",  # ungated, with a shared MLP as wide as two
    "nemotron-3-super",  # latent
    "granite-4-h-moe",  # fused, shared and scaled, with a tied head
    "qwen3-vl-moe",  # fused and transposed
    "gemma-4-moe",  # down has two sources
    "gemma-4-e2b",  # each layer has some columns of one table
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: current.save_checkpoint(name, tmp_path_factory.mktemp("model")))


@contextmanager
def streamed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates, "LARGEST_HELD", 0)
        patch.setattr(streaming, "_PIECE_WEIGHTS", 10_000)
        yield


def both_ways(function):
    held = function()
    with streamed():
        return held, function()


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        torch.testing.assert_close(found[name], values, rtol=1e-3, atol=1e-4 * values.abs().max())


def loaded(checkpoint):
    parts = {part: checkpoint.load(part) for part in checkpoint.spec.parts}
    return {(part, name): tensor for part in parts for name, tensor in parts[part].items()}


def assert_loads_alike(folder):
    held, found = both_ways(lambda: loaded(Checkpoint(str(folder))))
    assert found.keys() == held.keys()
    for key, tensor in held.items():
        assert torch.equal(by_row(found[key], torch.clone), tensor), key
    return held, {name for (_, name), tensor in found.items() if isinstance(tensor, Streamed)}


@torch.no_grad()
def forward_and_backward(checkpoint, samples):
    model, found = FloatModel(checkpoint, CPU), {}
    hidden = [model.embed([sample.inputs for sample in samples])]
    for index, part in enumerate(model.spec.decoder_parts):
        hidden.append(model.run_layer(index, model.load(part), hidden[-1], samples, None))
    found["logits"] = model.logits(model.normalize_output(hidden[-1]))
    gradient = through_head(model, hidden.pop(), Sums(), 0)
    for index, part in reversed(list(enumerate(model.spec.decoder_parts))):
        layer, sums = model.load(part), Sums()
        gradient = through_layer(model, index, layer, samples, None, hidden.pop(), gradient, sums)
        found |= {(part, "hessian", name): hessian for name, hessian in sums.hessians.items()}
        found |= {(part, "rows", name): rows for name, rows in sums.rows.items()}
    return found | {"gradient": gradient}


@pytest.mark.parametrize("name", FAMILIES)
def test_weights_logits_gradients_and_bundled_rows_are_the_same(saved, name):
    checkpoint = Checkpoint(str(saved(name)))
    _, names = assert_loads_alike(saved(name))
    assert names >= {"embedding.weight", *([LAYER_TABLE] if "e2b" in name else [GATE, DOWN])}

    samples = [random_sample("", length) for length in (40, 3)]
    held, found = both_ways(lambda: forward_and_backward(checkpoint, samples))
    assert_close(found, held)
    for part in checkpoint.spec.decoder_parts:  # every matrix of a block can be calibrated
        matrices = [n for n in checkpoint.spec.tensors(part) if n.endswith(".weight")]
        assert all((part, "rows", n) in held for n in matrices if "token_input" not in n)

    quantizer = Quantizer(checkpoint, "q4_0", unchanged=Counter())
    held, found = both_ways(lambda: [quantizer.quantize_part(p, {}) for p in checkpoint.spec.parts])
    np.testing.assert_equal(found, held)


def edited(folder, copy, change):
    shutil.copytree(folder, copy)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    return copy


def test_one_expert_beyond_float16_rescales_the_layer_alike(saved, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.1.mlp.experts.4.down_proj.weight"][:, 7] *= 2.0**22
        tensors["model.layers.1.mlp.experts.5.gate_proj.weight"][:, 3] *= 2.0**22

    held, _ = assert_loads_alike(edited(saved("glm-4.5"), tmp_path / "large", enlarge))
    assert all(held["decoder.1", name].abs().max() < 65_504 for name in (GATE, UP, DOWN))


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda stack: stack[:5].clone(), "another shape"),
        (lambda stack: stack[:, :60].clone(), "another shape"),
        (lambda stack: stack.index_fill(0, torch.tensor(5), torch.nan), "not finite"),
    ],
)
def test_a_damaged_expert_is_refused_when_its_layer_is_loaded(saved, tmp_path, damage, phrase):
    def change(tensors, name="model.layers.0.mlp.experts.down_proj"):
        tensors[name] = damage(tensors[name])

    checkpoint = Checkpoint(str(edited(saved("gpt-oss"), tmp_path / "damaged", change)))
    with streamed(), pytest.raises(HotcoldError, match=f"down_proj.*{phrase}"):
        checkpoint.load("decoder.0")


@torch.no_grad()
def test_a_pass_reads_each_routed_expert_once_and_no_other(saved, monkeypatch):
    reads, read = Counter(), Stored.read

    def counted(stored, rows):
        reads[stored.name.rpartition(".")[2], rows.start] += 1
        return read(stored, rows)

    model = FloatModel(Checkpoint(str(saved("gpt-oss"))), CPU)
    with streamed():
        layer = model.load("decoder.0")
    for samples, experts in ([random_sample("", 100)] * 12, 6), ([random_sample("", 2)], 2):
        hidden = model.embed([sample.inputs for sample in samples])
        with monkeypatch.context() as patch:
            patch.setattr(Stored, "read", counted)
            model.run_layer(0, layer, hidden, samples, None)
        assert len(reads) == 2 * experts and set(reads.values()) == {1}  # gate with up, and down
        reads.clear()


@pytest.fixture(scope="module", params=[("gpt-oss", "mixed"), ("nemotron-3-nano", "q8_0")])
def held_and_found(request, saved, texts, tmp_path_factory):
    """Prepared both ways. Its routers never choose the expert `UNSEEN`."""

    def shun(tensors):
        for name in tensors:
            if name.endswith(("router.bias", "correction_bias")):
                tensors[name][UNSEEN] = -100

    (name, weights), folder = request.param, tmp_path_factory.mktemp("prepared")
    model, text = edited(saved(name), folder / "model", shun), {"data": texts[0], "tokens": 400}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimates, "_SHORTLISTS", (40,))  # so that the head may be screened
        held = pipeline.prepare(model, folder / "held", weights=weights, max_kl=0.1, **text)
        with streamed():
            # The last bit of a Hessian can tip a whole row of levels, so both get the same.
            pipeline.trace(model, folder / "found.work", **text)
            shutil.copytree(held.work / "rounded", folder / "found.work/rounded")
            return held, pipeline.prepare(model, folder / "found", weights=weights, max_kl=0.1)


def test_preparing_gives_the_same_bundle(held_and_found):
    held, found = held_and_found
    assert held.trained.kl > 0 and found.trained.narrowed == held.trained.narrowed
    assert found.trained.shortcuts == held.trained.shortcuts
    for ours, theirs in zip(found.trained.layers, held.trained.layers, strict=True):
        assert ours.selector == theirs.selector
        assert ours.kept == pytest.approx(theirs.kept, rel=0.02)
    kl = held.manifest.against_float.kl
    assert found.manifest.against_float.kl == pytest.approx(kl, rel=0.05)
    for part in held.manifest.spec.parts * (held.manifest.weights == "mixed"):
        ours, theirs = (read_sensitivity(Work(each.work), part) for each in (found, held))
        assert ours.narrowing == pytest.approx(theirs.narrowing, rel=1e-3)
        assert ours.ffn == pytest.approx(theirs.ffn, rel=1e-3)


def test_an_expert_that_no_token_reached_is_cold_but_whole_and_not_free(held_and_found):
    bundle = Bundle(held_and_found[1].bundle)
    for part, selector in zip(bundle.spec.ffn_parts, bundle.manifest.selectors, strict=True):
        tensors, ffn = bundle.parts[part], bundle.spec.ffn(part)
        unseen = tensors[EXPERT] == UNSEEN
        assert unseen[-ffn.expert_width :].all()
        for name in selector.frequencies:
            np.testing.assert_allclose(tensors[name][unseen], 1 / 400, rtol=0.4)
        for name in selector.thresholds(0):
            assert not tensors[name][unseen].any()
    assert any(selector.kind != "dense" for selector in bundle.manifest.selectors)


def test_narrowing_is_charged_for_experts_that_were_hardly_seen():
    visits = torch.tensor([300, 80, 20, 0])
    sums = Sums(rows={GATE: 0.5 * visits.repeat_interleave(3)}, visits=visits)
    wanted = torch.tensor([300, 80, FEWEST_VISITS, FEWEST_VISITS]).repeat_interleave(3)
    torch.testing.assert_close(sums.cautious_rows(GATE), 0.5 * wanted)


def test_calibrated_rounding_is_the_same_and_helps_an_expert_that_no_token_reached(saved):
    torch.manual_seed(0)
    held, found = both_ways(lambda: Checkpoint(str(saved("glm-4.5"))).load("decoder.1")[GATE])
    inputs = torch.randn(900, 8) @ torch.randn(8, 64) + 0.3 * torch.randn(900, 64)
    sums, routing = Sums(), Routing(7, torch.tensor([[0, 1]] * 600), torch.ones(600, 2))
    sums.add(GATE, inputs[:600], torch.randn(600, 96), routing)
    encoded = Gptq(sums.hessians[GATE]).quantize(found, "q3")
    assert (encoded == Gptq(sums.hessians[GATE]).quantize(held, "q3")).mean() > 0.999

    def error(encoded, unseen=slice(96, None)):
        rows = torch.from_numpy(decode(encoded, "q3", 64))
        return (inputs[600:] @ (rows - held)[unseen].T).square().mean()

    assert error(encoded) < 0.5 * error(encode(held.numpy(), "q3"))
