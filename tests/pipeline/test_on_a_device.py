"""The torch stages on a device that is not the CPU: a pretended one, or a real card if asked.

The quick suite takes one case of each stage. HOTCOLD_TEST_ALL=1 takes every family.
"""

from contextlib import nullcontext
from typing import get_args

import current
import exportable
import numpy as np
import pytest
import tiny
import torch
import variants
from conftest import ON_REAL_GPU
from hotcold import pipeline
from hotcold.pipeline.finetuning import end_to_end, layerwise
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.model.spec import Block
from interrupting import interrupted
from pretend_device import OPERATIONS, MixedDevices, pretend_device
from random_blocks import THOROUGH
from skipping import shortcuts_for_tiny_models
from stock_logits import random_sample

EVERY_BLOCK = ["t5", "nemotron-3-super", "qwen3.5-moe", "gemma-4-e2b", "lfm2"]
FAMILIES = [*tiny.CONFIGS, *current.CONFIGS, *variants.VARIANTS]
thorough = pytest.mark.skipif(not THOROUGH, reason="slow: HOTCOLD_TEST_ALL=1")


def on_device():
    OPERATIONS.clear()
    return nullcontext("cuda") if ON_REAL_GPU else pretend_device()


def assert_ran_there(operation):
    assert torch.cuda.max_memory_allocated() if ON_REAL_GPU else OPERATIONS[operation]


def save(name, folder):
    if name in variants.VARIANTS:
        variants.save_checkpoint(name, folder)
        tiny.make_tokenizer(name).save_pretrained(folder)
    else:
        (tiny if name in tiny.CONFIGS else current).save_checkpoint(name, folder)
    return folder


def slow(*values):
    return pytest.param(*values, marks=thorough)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: there @ here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: torch.nn.functional.linear(there, here),
        lambda there, here: torch.nn.functional.embedding(here.long(), there),
        lambda there, here: here[there.long()],
        lambda there, here: here.sum().add_(there.sum()),
        lambda there, here: there.numpy(),
        lambda there, here: torch.rand(2, device=there.device, generator=torch.Generator()),
    ],
)
def test_what_cuda_refuses_is_refused(mistake):
    with (
        on_device() as device,
        pytest.raises((RuntimeError, TypeError) if ON_REAL_GPU else MixedDevices),
    ):
        mistake(torch.eye(2, device=device), torch.eye(2))


def test_what_cuda_allows_is_computed():
    with on_device() as device:
        x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
        (x[torch.tensor([1])] * torch.tensor(2.0)).square().sum().backward()
        assert torch.zeros(2, 2).copy_(x.grad).tolist() == [[0, 0], [24, 32]]


def assert_logits_are_the_cpus(name, folder):
    checkpoint, samples = Checkpoint(str(save(name, folder))), [random_sample(name, 70)]

    def logits(device):
        model = FloatModel(checkpoint, torch.device(device))
        return model.logits(model.final_states(samples)).cpu().numpy()

    with on_device() as device:
        found = logits(device)
    assert_ran_there("mm")
    np.testing.assert_allclose(found, logits("cpu"), atol=1e-3)
    return checkpoint.spec


def test_every_kind_of_block_gives_the_cpus_logits(tmp_path):
    specs = [assert_logits_are_the_cpus(name, tmp_path / name) for name in EVERY_BLOCK]
    assert {type(block) for spec in specs for block in spec.blocks} == set(get_args(Block))


@thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gives_the_cpus_logits(tmp_path, name):
    assert_logits_are_the_cpus(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("gpt-oss", "mxfp4"),
        *(slow(name, "mixed") for name in ("llama-relu", "llama-silu", "mixtral", *EVERY_BLOCK)),
        slow("opt", "q4_0"),
        slow("smallthinker-4b", "nl2"),
        slow("gemma-4-moe", "q8_0"),
    ],
)
def test_preparing_stays_near_the_float_model(texts, tmp_path, name, weights):
    """It traces, trains, quantises, and measures the result against the checkpoint."""
    model = save(name, tmp_path / "model")
    options = {"data": texts[0], "tokens": 300, "weights": weights, "max_kl": 0.1}
    with shortcuts_for_tiny_models():
        with on_device() as device:
            made = pipeline.prepare(model, tmp_path / "there", device=device, **options)
        assert_ran_there("linalg_cholesky_ex")
        kl = made.manifest.against_float.kl
        assert 0 < kl < 0.5
        if THOROUGH:  # random draws differ between devices
            usual = pipeline.prepare(model, tmp_path / "here", device="cpu", **options)
            assert kl == pytest.approx(usual.manifest.against_float.kl, rel=0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-silu", {}),
        slow("llama-silu", {"tokens": 12_000, "gradient_checkpointing": True, "batch": 2}),
        slow("llama-silu", {"activation": "drelu"}),
        slow("llama-relu", {"sparsity": 0.95}),
        *(slow(name, {}) for name in ("mixtral", "granite-4-shared", "gpt2", "falcon-7b")),
    ],
)
def test_a_conversion_resumes_in_both_phases(texts, tmp_path, name, options):
    """What it has saved comes back on the CPU."""
    model = save(name, tmp_path / "model")
    options = {"tokens": 2048, "end_to_end": 0.3, "sparsity": 0.8, "save_minutes": 0} | options

    def convert():
        with on_device() as device:
            return pipeline.finetune(
                model, tmp_path / "out", data=texts[0], device=device, **options
            )

    for owner, function in ((layerwise, "fit"), (end_to_end.EndToEnd, "_step")):
        with interrupted(owner, function, 2):
            convert()
    (score,) = convert().held_out
    assert_ran_there("embedding")
    assert score.sparsity == pytest.approx(options["sparsity"], abs=0.1) and score.kl < 0.5


@thorough
@pytest.mark.parametrize("family", ["bamboo", "opt"])
def test_exporting(texts, tmp_path, family):
    exportable.save_checkpoint(family, tmp_path / "model")
    with on_device() as device:
        pipeline.trace(
            tmp_path / "model", tmp_path / "work", data=texts[0], tokens=500, device=device
        )
        pipeline.export(tmp_path / "work", tmp_path / "export", recall=0.9, device=device)
    assert_ran_there("mm")
    assert (tmp_path / "export" / exportable.FILE).is_file()
