"""The parts of `finetune`: a model taken apart, the text, the budget and the rectifier."""

from contextlib import suppress

import current
import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from hotcold import pipeline
from hotcold.pipeline.finetuning import budget, export, text
from hotcold.pipeline.finetuning.end_to_end import l1_weight
from hotcold.pipeline.finetuning.ffn import Activation, Ffn
from hotcold.pipeline.finetuning.layouts import check_convertible
from hotcold.pipeline.finetuning.network import Network
from hotcold.pipeline.finetuning.sensitivity import share_out
from hotcold.pipeline.finetuning.text import Text
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.families import FAMILIES
from hotcold.runtime import HotcoldError
from stock_scores import assert_reports, held_out_windows, stock_scores

CPU = torch.device("cpu")
# Every family, and each arrangement of a block. Llama has the other file.
NAMES = ["opt-350m", "opt-bare", "falcon-7b", "falcon-40b", "falcon-serial", "gpt2-scaled"]
NAMES += [
    "mistral",
    "qwen2",
    "qwen3",
    "arcee",
    "nemotron",
    "persimmon",
    "yarn",
    "granite",
    "granite-4",
]
NAMES += ["mixtral", "qwen3-moe", "mixed-layers", "granite-moe", "granite-4-shared"]
CURRENT = ["phi-3", "smollm3", "ministral"]


def test_every_family_is_covered():
    convertible = set()
    for kind, settings in variants.VARIANTS.values():
        with suppress(HotcoldError):
            check_convertible(transformers.AutoConfig.for_model(kind, **settings).to_dict())
            convertible.add(kind)
    assert {variants.VARIANTS[name][0] for name in NAMES} == convertible
    stock = {family for family in FAMILIES if family in transformers.CONFIG_MAPPING}
    stock -= {own.get("text_config", own)["model_type"] for own in current.CONFIGS.values()}
    assert stock - {kind for kind, _ in variants.VARIANTS.values()} == {"t5"}
    for name in current.CONFIGS.keys() - CURRENT:
        with pytest.raises(HotcoldError, match="`hotcold prepare` takes it as it is"):
            check_convertible(current.CONFIGS[name])


@pytest.mark.parametrize("name", NAMES + CURRENT)
def test_a_model_taken_apart_computes_the_same_and_is_put_back(name, tmp_path, monkeypatch):
    models = current if name in CURRENT else variants
    checkpoint = Checkpoint(str(models.save_checkpoint(name, tmp_path / "source")))
    network, reference = Network(checkpoint, 150, CPU, torch.float32), models.make_model(name)
    tokens = torch.randint(3, tiny.VOCABULARY, (2, 150), generator=torch.manual_seed(0))
    hidden, blocks = network.embed(tokens), list(map(network.block, range(network.depth)))
    for block in blocks:
        x, rest = block.around_ffn(hidden)
        hidden = block(hidden)
        torch.testing.assert_close(
            block.finish(rest + block.layout.scale * block.ffn(x)), hidden, atol=1e-4, rtol=1e-4
        )
    np.testing.assert_allclose(network.logits(hidden), reference(tokens).logits, atol=2e-4)

    monkeypatch.setattr(text, "_TOP_K", 1)
    with network.whole() as model:  # with a cache, and past any sliding window
        written = text.sample(model, tokens[:, :20], 26, torch.Generator())
    assert written[:, 20:].equal(reference(written).logits[:, 19:-1].argmax(-1))

    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    export.export(checkpoint, network, blocks, Activation("relu"), tmp_path / "copy")
    assert len(list((tmp_path / "copy").glob("*.safetensors"))) > 1
    copy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    torch.testing.assert_close(copy.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert getattr(copy.config, checkpoint.description.activation_key) == "relu"
    assert Checkpoint(str(tmp_path / "copy")).spec.ffns[0].activation == "relu"


MAX_KLS = {
    "opt-350m": 0.008,
    "falcon-7b": 0.02,
    "gpt2": 0.013,
    "qwen3": 0.14,
    "nemotron": 0.4,
    "granite-4": 0.009,
}


@pytest.mark.parametrize("name", MAX_KLS)
def test_other_families_convert(name, tmp_path, texts):
    source = variants.save_checkpoint(name, tmp_path / "source")
    tiny.make_tokenizer(name).save_pretrained(source)
    options = {"sparsity": 0.96 if name == "opt-350m" else 0.75, "tokens": 6000, "end_to_end": 0.2}
    with held_out_windows() as windows:
        record = pipeline.finetune(source, tmp_path / "out", data=texts[0], **options)
    assert_reports(record, stock_scores(tmp_path / "out", source, windows["calibration.txt"]))
    assert record.held_out[0].sparsity == pytest.approx(options["sparsity"], abs=0.04)
    assert record.held_out[0].kl < MAX_KLS[name]
    assert record.recipe.activation.name == ("relu2" if name == "nemotron" else "relu")


def test_the_rectifier_reaches_idle_neurons_without_asking_for_more_firing():
    torch.manual_seed(0)
    ffn = Ffn(8, 32, False, True, Activation("relu")).to_empty(device="cpu").train()
    for tensor in ffn.parameters():
        torch.nn.init.normal_(tensor)
    x = torch.randn(200, 8)
    activations = ffn.activations(x)
    torch.testing.assert_close(activations, ffn.gate(x).relu())
    (-activations[ffn.gate(x) < 0].sum()).backward()  # a plain ReLU would give no gradient
    pull = ffn.gate.bias.grad * ffn.spread
    assert pull.abs().sum() > 10 and abs(pull.sum()) < 0.01


def test_layers_with_more_at_stake_fire_more_within_their_limits():
    shares = share_out([1, 1, 2, 1000], 0.2, [1, 0.05, 1, 1])
    assert sum(shares) / 4 == pytest.approx(0.2, abs=1e-4)
    assert shares[1] == pytest.approx(0.05) and shares[0] < shares[2] < shares[3] < 0.5


def test_sources_are_mixed_by_the_root_of_their_size():
    mix = Text({"large": torch.arange(90)[:, None], "small": -1 - torch.arange(10)[:, None]}, {})
    assert (mix.mixed(20) < 0).sum() == 5
    assert sorted(mix.mixed(1000).flatten().tolist()) == list(range(-10, 90))
    endless = mix.endless()
    drawn, new = zip(*(next(endless) for _ in range(200)), strict=True)
    assert drawn[0] == 89 and (torch.cat(drawn) < 0).sum() == 50 and sum(new) == 100


def test_a_late_run_still_finishes_its_schedule():
    clock = budget.Clock()
    assert list(budget.by_clock(clock, -5)) == list(budget.by_steps(0))
    pace = budget.by_clock(clock, 1000)
    assert max(next(pace) for _ in range(500)) < 0.01
    clock.set(1001)
    assert list(pace) == []


def test_the_l1_penalty_rises_and_then_stays():
    weights = [l1_weight(2, done) for done in (0, 0.1, 0.25, 0.5, 0.9)]
    assert weights == sorted(weights) and weights[0] == 0 and weights[-2:] == [2, 2]
