"""Layers that differ from one another, and shared experts, through every stage."""

import shutil
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from folders import contents, write_zeros
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.bench.engine import Hotcold, Job
from hotcold.pipeline.bench.workload import Lengths, random_workload
from hotcold.pipeline.evaluation.scoring import scored_logits
from hotcold.pipeline.sources import families
from hotcold.pipeline.workdir import Work
from hotcold.runtime import Devices
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from pages import Page
from variants import VARIANTS

MODELS = {
    "mixed-layers": VARIANTS["mixed-layers"],
    "shared-experts": VARIANTS["granite-4-shared"],
    "no-first-ffn": ("llama", tiny.LLAMA | {"num_hidden_layers": 3, "mlp_bias": True}),
}
# For each layer that has an FFN, all its neurons and those that a token is routed to
NEURONS = {
    "mixed-layers": {0: (280, 120), 1: (330, 330), 2: (280, 120)},
    "shared-experts": {0: (350, 200), 1: (350, 200)},
    "no-first-ffn": {1: (330, 330), 2: (330, 330)},
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module", autouse=True)
def llama_lacks_its_first_ffn():
    """No family has a layer of attention alone, though a spec can."""

    def without_first_ffn(config, llama=families.FAMILIES["llama"]):
        whole = llama(config)
        first, *others = whole.spec.decoder
        decoder = (msgspec.structs.replace(first, blocks=first.blocks[:1]), *others)
        spec = msgspec.structs.replace(whole.spec, decoder=decoder)
        return replace(whole, spec=spec, unused=r"layers\.0\.(mlp|post_attention_layernorm)\..*")

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(families.FAMILIES, "llama", without_first_ffn)
        yield


@cache
def reference(name):
    family, settings = MODELS[name]
    options = {"hidden_act": "relu", "experts_implementation": "eager", "use_cache": False}
    model = tiny.random_model(transformers.AutoConfig.for_model(family, **settings, **options))
    if name == "no-first-ffn":
        model.model.layers[0].mlp.forward = torch.zeros_like
    return model


@pytest.fixture(scope="module")
def exact(tmp_path_factory, texts):
    """Its checkpoint is beside it, as `model`."""

    @cache
    def prepare(name):
        folder = tmp_path_factory.mktemp(name)
        reference(name).save_pretrained(folder / "model")
        tiny.make_tokenizer(name).save_pretrained(folder / "model")
        options = {"data": texts[0], "tokens": 1000, "weights": "f16", "max_kl": 0}
        return pipeline.prepare(folder / "model", folder / "bundle", **options)

    return prepare


@each_model
def test_exact_selectors_give_transformers_logits(exact, texts, name):
    prepared = exact(name)
    assert {layer.selector.kind for layer in prepared.trained.layers} == {"gate-first"}
    sample = read_samples(prepared.work / "trace", "test")[0]
    model = load_model(Bundle(prepared.bundle), 256)
    found = np.array(list(scored_logits(model, model.new_cache(), sample)))
    wanted = tiny.reference_logits(reference(name), sample.inputs)[sample.prompt :]
    # Float16 tips a router's near tie now and then.
    assert (np.abs(found - wanted).max(1) < 0.02 * wanted.std()).mean() > 0.95
    result = pipeline.evaluate(prepared.bundle, texts[1], tokens=64)
    assert result.kl < 1e-6 and result.recall == 1 and result.ffn_bytes_share < 0.8


@pytest.mark.parametrize(
    ("name", "layer", "down"),
    [
        ("mixed-layers", 1, "1.mlp.down_proj"),
        ("shared-experts", 1, "1.shared_mlp.output_linear"),
        ("no-first-ffn", 0, "1.mlp.down_proj"),
    ],
)
def test_neurons_that_take_every_token_are_counted_as_in_transformers(exact, name, layer, down):
    work, model, seen = Work(exact(name).work), reference(name), []
    module = model.get_submodule(f"model.layers.{down}")
    with module.register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten(0, -2)[1:] != 0)):
        for sample in read_samples(work.trace_folder, "fit"):
            tiny.reference_logits(model, sample.inputs)
    wanted = torch.cat(seen).float().mean(0).numpy()

    rows = pd.read_parquet(work.trace_folder / "statistics.parquet")
    assert rows.groupby("layer").size().tolist() == [total for total, _ in NEURONS[name].values()]
    counted = work.selector_arrays("decoder.1")
    for found in rows[rows["layer"] == layer]["frequency"].to_numpy(), counted["ffn.0.kept"]:
        np.testing.assert_allclose(found[-len(wanted) :], wanted, atol=0.005)
    assert (counted["ffn.0.selected"][-len(wanted) :] == 1).all()
    assert counted["ffn.0.selected"].sum() == pytest.approx(NEURONS[name][1][1])


@each_model
def test_mixed_weights_keep_their_budget_and_are_mended(exact, texts, tmp_path, name):
    work = shutil.copytree(exact(name).work, tmp_path / "work")
    trained = pipeline.train(work, max_kl=0.03, mixed=True)
    assert trained.narrowed and 0 < trained.kl <= 0.03
    kls, model = {}, exact(name).bundle.with_name("model")
    pipeline.prepare(model, tmp_path / "nearest", dense=True, weights="q4_0")
    pipeline.solve(work, hardware="rtx3060", vram_budget=0)
    pipeline.bundle(work, tmp_path / "mixed")
    for kind in "nearest", "mixed":
        kls[kind] = pipeline.evaluate(tmp_path / kind, texts[1], tokens=256, reference=model)
    assert kls["mixed"].total_kl < kls["nearest"].total_kl + 0.03
    assert Bundle(tmp_path / "mixed").manifest.narrowed == set(trained.narrowed)

    for stage in "train", "sensitivity":
        write_zeros(work / stage / "decoder.1.safetensors")
    pipeline.bundle(work, tmp_path / "mended")
    assert contents(tmp_path / "mended") == contents(tmp_path / "mixed")


@each_model
def test_plan_bench_and_report_count_each_layers_own_neurons(exact, tmp_path, name):
    bundle, (total, routed) = exact(name).bundle, np.sum(list(NEURONS[name].values()), 0)
    plan = pipeline.plan(bundle.with_name("model"))
    stored = sum(p.numel() for p in reference(name).parameters() if p.ndim > 1)
    assert plan["parameters"] == stored - 3 * 72 * 330 * (name == "no-first-ffn")
    assert plan["parameters"] - plan["active_parameters"] == 3 * 72 * (total - routed)

    workload = random_workload(tiny.VOCABULARY, Lengths(0, 2, 4))
    facts = Hotcold(Job(bundle, workload, 1, devices=Devices(device="cpu"))).facts()
    assert facts["routed_share"] == routed / total and facts["selected_share"] == 1

    pipeline.report(bundle, tmp_path / "page.html", context=16)
    page = Page(tmp_path / "page.html")
    assert page.tags.count("tr") == 1 + len(NEURONS[name])
    assert all(f"of {neurons} relu neurons" in page.text for neurons, _ in NEURONS[name].values())
