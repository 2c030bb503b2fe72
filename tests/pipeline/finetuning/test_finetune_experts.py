"""`finetune` on mixtures of experts. `test_finetune_parts.py` takes each family apart."""

import copy
from functools import cache
from unittest import mock

import pytest
import tiny
import torch
import transformers
import variants
from hotcold import pipeline
from hotcold.pipeline.finetuning import budget, end_to_end, layerwise, rectifying_experts
from hotcold.pipeline.finetuning.experts import Experts
from hotcold.pipeline.finetuning.ffn import Activation
from hotcold.pipeline.finetuning.fitting import Examples, fit
from hotcold.pipeline.finetuning.network import Network
from hotcold.pipeline.finetuning.sensitivity import lowered
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.families import describe
from hotcold.runtime import Engine, HotcoldError
from interrupting import interrupted
from safetensors.torch import load_file
from stock_logits import assert_float_logits_match
from stock_scores import assert_reports, held_out_windows, load_stock, stock_scores

QUICK = {"sparsity": 0.7, "tokens": 2048, "end_to_end": 0.3, "device": "cpu"}
RELU = Activation("relu")


@pytest.fixture(scope="module", autouse=True)
def in_float32():
    """So that scores can be checked closely on any CPU."""
    with mock.patch.object(budget, "choose_dtype", lambda _: torch.float32):
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def save(name, as_published=True):
        folder = tmp_path_factory.mktemp(name)
        variants.make_model(name).save_pretrained(folder, save_original_format=as_published)
        tiny.make_tokenizer(name).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def converted(source, texts, tmp_path_factory):
    @cache
    def convert(name, as_published=True):
        folder = tmp_path_factory.mktemp("converted")
        with held_out_windows() as windows:
            record = pipeline.finetune(source(name, as_published), folder, data=texts[0], **QUICK)
        return folder, record, windows["calibration.txt"]

    return convert


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "as_published", "stored"),
    [
        ("mixtral", True, "experts.4.w3.weight"),
        ("mixed-layers", False, "mlp.experts.gate_up_proj"),
        ("granite-4-shared", True, "block_sparse_moe.input_linear.weight"),
    ],
)
def test_transformers_runs_the_result_as_it_was_scored(
    source, converted, name, as_published, stored
):
    (folder, record, windows), original = converted(name, as_published), source(name, as_published)
    assert_reports(record, stock_scores(folder, original, windows))
    assert record.held_out[0].sparsity == pytest.approx(0.7, abs=0.03)
    model = load_stock(folder)
    assert model.config.hidden_act == "relu"
    assert_float_logits_match(folder, model)

    before, after = weights(original), weights(folder)
    assert before.keys() == after.keys() and any(key.endswith(stored) for key in after)
    same = {key for key in before if ".layers." in key and before[key].equal(after[key])}
    assert same == {key for key in before if key.endswith(".gate.weight") or "router" in key}


def test_the_result_is_prepared_and_runs(converted, tmp_path):
    folder = converted("granite-4-shared", True)[0]
    pipeline.prepare(folder, tmp_path / "b", dense=True, weights="f16", vram_budget=0)
    prompt, model = list(range(5, 30)), load_stock(folder)
    written = Engine(tmp_path / "b", threads=1).generate(prompt, max_tokens=4).token_ids
    wanted = tiny.reference_logits(model, prompt + written)[len(prompt) - 1 : -1].argmax(1)
    assert written == wanted.tolist()


def test_both_phases_resume_to_the_same_weights(source, converted, texts, tmp_path):
    options = QUICK | {"data": texts[0], "save_minutes": 0}

    for stop in ((layerwise, "fit", 2), (end_to_end.EndToEnd, "_step", 3)):
        with interrupted(*stop):
            pipeline.finetune(source("mixtral"), tmp_path, **options)
    with mock.patch.object(layerwise, "fit", side_effect=AssertionError):
        pipeline.finetune(source("mixtral"), tmp_path, **options)
    wanted = weights(converted("mixtral", True)[0])
    torch.testing.assert_close(weights(tmp_path), wanted, atol=0, rtol=0)


def test_drelu_in_bfloat16_with_recomputed_layers(source, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "choose_dtype", lambda _: torch.bfloat16)
    options = QUICK | {"activation": "drelu", "sparsity": 0.85, "gradient_checkpointing": True}
    record = pipeline.finetune(source("granite-moe", False), tmp_path, **options)
    assert record.precision == "bfloat16" and record.held_out[0].kl < 0.1
    assert record.held_out[0].sparsity == pytest.approx(0.85, abs=0.03)
    assert Checkpoint(str(tmp_path)).spec.ffns[0].activation == "drelu"


def spec_of(**settings):
    return describe(transformers.MixtralConfig(**settings).to_dict()).spec


def smooth_experts():
    """Gates that are mostly negative, as real ones are, and a last expert that nothing chooses."""
    torch.manual_seed(0)
    spec = spec_of(hidden_size=32, num_attention_heads=8, intermediate_size=64, num_local_experts=5)
    ffn = Experts(spec.ffns[0], Activation("silu")).to_empty(device="cpu").requires_grad_(False)
    for tensor in (ffn.router, *ffn.parameters()):
        tensor.normal_(0, 32**-0.5)
    x = torch.randn(3000, 32) * torch.linspace(2, 0.1, 32) ** 2 / 2
    x[:, 0], ffn.router[:, 0], ffn.router[-1, 0] = 4, 0, -9
    for unit in ffn.units:
        unit.gate.weight[:, 0] = -0.2
        unit.constant = torch.eye(32)[0] / 4
    return ffn.eval(), x


def error(found, wanted):
    return ((found - wanted).square().sum() / wanted.square().sum()).item()


def test_always_active_neurons_make_up_for_what_a_relu_drops(monkeypatch):
    original, x = smooth_experts()
    errors = []
    for most in rectifying_experts.MOST_LINEAR, 0:
        monkeypatch.setattr(rectifying_experts, "MOST_LINEAR", most)
        ffn = copy.deepcopy(original)
        rectifying_experts.rectify_experts(ffn, RELU, x[:2000], torch.ones(2000, 1), 0.35)
        errors.append(error(ffn(x[2000:]), original(x[2000:])))
        assert ffn.firing < 0.36
    assert errors[0] < 0.7 * errors[1]


def test_an_expert_without_tokens_is_converted_and_a_rare_one_hardly_trained():
    original, x = smooth_experts()
    x[:3, 1], original.router[-1, 1] = 30, 3  # so that three tokens do choose the last
    assert [own for _, own, _, _ in original.deal(x, 0)][-1] == 3
    moves = {}
    for name, rows in ("never", x[3:]), ("rarely", x):
        examples = Examples(rows, original(rows), torch.ones(len(rows), 1), torch.eye(32))
        started, trained = copy.deepcopy(original), copy.deepcopy(original)
        fit(started, RELU, examples, 0.35, 512, [])
        fit(trained, RELU, examples, 0.35, 512, budget.by_steps(30))
        pairs = zip(trained.units, started.units, strict=True)
        moves[name] = [(new.up.weight - old.up.weight).norm() for new, old in pairs]
        last, swapped = trained.units[-1], copy.deepcopy(original.units[-1])
        wanted, swapped.activation = swapped(x[3:]), RELU
        assert error(last(x[3:]), wanted) < 0.8 * error(swapped(x[3:]), wanted)
        assert last.firing < 0.4
    assert moves["never"][-1] == 0 and 0 < moves["rarely"][-1] < 0.05 * min(moves["rarely"][:-1])


def test_a_mixture_is_not_given_more_firing_than_it_can_use():
    assert lowered([0.9, 0.9, 0.9], {0: 0.2, 1: 0.4}, 0.3) == [0.2, 0.4, 0.9]
    assert lowered([0.9, 0.9, 0.9], {0: 0.2, 1: 0.4}, 0.6) == pytest.approx([0.35, 0.55, 0.9])


def test_estimates_count_the_experts_that_are_not_routed(hotcold, source, tmp_path, monkeypatch):
    mixtral, all_routed = spec_of(), spec_of(num_experts_per_tok=8)  # the defaults are 8x7B's
    assert budget.training_bytes(mixtral) / 20 == pytest.approx(46.7e9, rel=0.01)
    assert budget.fitting_bytes(mixtral) == 16 * 8 * 3 * 4096 * 14336
    costs = zip(*(budget.token_costs(spec, 512) for spec in (mixtral, all_routed)), strict=True)
    assert all(some > every for some, every in costs)
    assert budget.fit_batch(spec_of(num_local_experts=128, num_experts_per_tok=8).ffns[0]) == 2048
    monkeypatch.setattr(budget, "memory_of", lambda _: 16 * 5 * 3 * 72 * 50 - 1)
    result = hotcold("finetune", source("mixtral"), "-o", tmp_path / "out")
    result.assert_refused("one layer", "more memory")


def test_experts_of_another_shape_are_refused(tmp_path):
    variants.edit_config(variants.save_checkpoint("granite-moe", tmp_path), intermediate_size=40)
    network = Network(Checkpoint(str(tmp_path)), 16, torch.device("cpu"), torch.float32)
    with pytest.raises(HotcoldError, match=r"input_linear\.weight has another shape"):
        network.block(0)
