"""A bundle with experts: what the loader refuses, and what placing it counts."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hotcold.pipeline.bench.synthetic import synthetic_bundle
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.selector import EXPERT, Selector
from hotcold.runtime.placement.gpu_memory import SLACK
from hotcold.runtime.placement.layout import Layout
from hotcold.runtime.system.tensor_files import map_tensors, write_tensors
from hotcold.solver.cost import vram_by_gpu
from hotcold.solver.hardware import MIB, PROFILES
from placed import assert_same_logits, budget, load
from random_blocks import model_spec
from random_experts import mixture


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return synthetic_bundle(tmp_path_factory.mktemp("experts"), "tiny-moe", "f16", None)


@pytest.mark.parametrize(
    ("neurons", "value", "phrase"),
    [
        (slice(5, 6), 7, "changes within a run"),
        (slice(128), 7, "each expert 256 neurons"),
        (slice(128), 8, "each expert 256 neurons"),
        (slice(128), -1, "each expert 256 neurons"),
    ],
)
def test_neurons_of_the_wrong_expert_are_refused(experts, tmp_path, neurons, value, phrase):
    folder, name = shutil.copytree(experts.folder, tmp_path / "b"), "decoder.1.safetensors"
    tensors = map_tensors(experts.folder / name)
    tensors[EXPERT] = tensors[EXPERT].copy()
    tensors[EXPERT][neurons] = value
    write_tensors(folder / name, tensors)
    with pytest.raises(HotcoldError, match=f"{name} is damaged.*{phrase}"):
        Bundle(folder)


@pytest.mark.parametrize("share", [0.3, 1])
def test_a_gpu_allocates_what_was_planned(emulate, experts, hardware, share):
    machine = emulate(2**30)
    loaded = load(experts, hardware, budget(experts, hardware, share))
    assert_same_logits(experts, loaded.model, prompt_tokens=2)
    planned = vram_by_gpu(experts.layout.problem_of(loaded.placement), loaded.placement.choices)
    assert planned == {0: machine.allocated[0] + MIB}
    assert machine.allocated[0] - loaded.model.backend.workspaces[0].gpu.used_bytes < 8 * SLACK


def test_a_token_is_charged_for_its_routed_experts_and_the_router():
    def layer(layout):
        return layout.problem("f16", 16, 1, PROFILES["rtx3060"]).steps[0]

    model = mixture(64, 128, count=8, routed=2)
    plain = model_spec(64, 256)
    router, lists = 8 * 64 * 4, 2 * 256 * 4
    for selector in Selector(kind="dense"), Selector(kind="predicted", width=32):
        mixed, same = (
            layer(replace(Layout.dense(m), selectors=[selector] * len(m.ffns)))
            for m in (model, plain)
        )
        assert mixed.read_bytes == same.read_bytes + router + lists
        for costs in "gate_costs", "other_costs":
            np.testing.assert_allclose(
                getattr(mixed.segment, costs)[-1], getattr(same.segment, costs)[-1]
            )
