"""The 8-bit KV cache, and prompt attention's tiles."""

import json

import numpy as np
import pytest
from hotcold.runtime import Devices, Engine, HotcoldError
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.twin import in_eight_bits
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.loading.building import load
from hotcold.runtime.placement.gpu_memory import SLACK
from hotcold.runtime.placement.layout import Layout
from hotcold.solver.cost import all_in_ram
from hotcold.solver.hardware import PROFILES
from random_blocks import CONTEXT, Random, attention_model, run_attention


@pytest.mark.parametrize("kv", ["f16", "q8_0"])
@pytest.mark.parametrize("window", [0, 70])
def test_how_a_prompt_is_cut_changes_no_bit(kv, window):
    model, random = attention_model(True, head_size=64, kv=kv, window=window), Random("q4_0")
    weights, x = random.attention(model.attentions[0]), random.floats(290, 70)
    whole, *cut = (
        run_attention(
            CpuBackend(model, CONTEXT, threads), weights, x, [("prefill", n) for n in sizes]
        )
        for threads, sizes in [(1, [290]), (2, [1, 64, 7, 130, 88]), (5, [63, 2, 225])]
    )
    assert all(np.array_equal(whole, other) for other in cut)


def test_rotating_keeps_small_numbers_beside_a_huge_one():
    heads = np.random.default_rng(0).standard_normal((100, 128))
    heads[:, 5] = 200
    step = 200 / 127
    plain = np.rint(heads / step) * step
    assert (in_eight_bits(heads) - heads).std() < (plain - heads).std() / 8


@pytest.fixture
def llama(prepared):
    return Bundle(prepared("llama-silu").bundle)


def test_a_run_allocates_what_the_solver_counts_and_stays_near_float16(llama):
    tokens, logits, held = list(range(3, 203)), {}, {}
    for kv in ("f16", "q8_0"):
        model = load(llama, 256, 1, Devices(device="cpu", kv=kv)).model
        model.prefill(cache := model.new_cache(), tokens)
        logits[kv] = model.decode(cache, 7, dense=True)
        held[kv] = sum(state.rows.nbytes for state in cache.states.values())
    assert 0 < np.abs(logits["q8_0"] - logits["f16"]).max() < 0.05 * logits["f16"].std()
    assert held["q8_0"] / held["f16"] == 36 / 64
    wide, narrow = (
        Layout.dense(llama.spec).problem("f16", 256, 3, PROFILES["rtx3060"], kv) for kv in held
    )
    saved = all_in_ram(wide).ram_bytes - all_in_ram(narrow).ram_bytes
    assert saved == 3 * (held["f16"] - held["q8_0"])


def test_a_run_takes_the_cache_that_was_solved_for(hotcold, checkpoint, tmp_path):
    hotcold("prepare", checkpoint("llama-silu"), "-o", tmp_path / "b", "--dense", "--kv", "q8_0")
    assert json.loads((tmp_path / "b/placement.json").read_text())["kv"] == "q8_0"
    for given, used in (None, "q8_0"), ("f16", "f16"):
        model = load(Bundle(tmp_path / "b"), 64, 1, Devices(device="cpu", kv=given)).model
        assert {attention.kv for attention in model.spec.attentions} == {used}
    hotcold("generate", tmp_path / "b", "-p", "a", "-n", 2, "--kv", "q8_0")


def test_another_format_is_refused(llama):
    with pytest.raises(HotcoldError, match="'q4_0' is not a format for the KV cache"):
        Engine(llama.folder, devices=Devices(kv="q4_0"))


def test_a_gpu_has_the_same_cache_in_the_bytes_that_it_is_charged(gpus, in_float, llama):
    gpus()
    on_cpu = load(llama, 64, 1, Devices(device="cpu", kv="q8_0")).model
    loaded = load(llama, 64, 1, Devices(device="cuda", vram_budget="2GiB", kv="q8_0"))
    assert all(choice.dense_on_gpu for choice in loaded.placement.choices)
    wanted, found = (m.prefill(m.new_cache(), list(range(3, 13))) for m in (on_cpu, loaded.model))
    np.testing.assert_allclose(found, wanted, atol=0.01 * wanted.std())
    gpu = loaded.model.backend.workspaces[0].gpu
    assert gpu._memory.nbytes - gpu.used_bytes < 8 * SLACK
