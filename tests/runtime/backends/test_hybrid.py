"""Whole models on the hybrid backend: the same logits as the CPU's, inside the planned memory."""

import functools
import os
import shutil

import numpy as np
import pytest
import tiny
from hotcold import pipeline
from hotcold.pipeline.bench import machine as measuring
from hotcold.pipeline.bench.engine import Hotcold, HotcoldDense, Job
from hotcold.pipeline.bench.workload import Lengths, random_workload
from hotcold.runtime import Devices, Engine, HotcoldError
from hotcold.runtime.backends.cpu.backend import CpuBackend, CpuFeedForward
from hotcold.runtime.backends.gpu import driver
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.gpu.uploading import Uploader
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.loading import building, placements
from hotcold.runtime.model.forward import Model
from hotcold.runtime.placement.gpu_memory import SLACK, scratch_bytes
from hotcold.solver.cost import Choice, Cut, vram_by_gpu
from hotcold.solver.hardware import MIB, PROFILES
from placed import CONTEXT, assert_same_logits, budget, load, logits_of
from random_blocks import IN_FLOAT
from same_weights import SameWeights, assert_computes_the_same, recorded


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("shares", [(0,), (0.08,), (0.3,), (0.6,), (1,), (0.3, 0.3), (0.7, 0.7)])
def test_every_budget_gives_the_cpus_logits(gpus, in_float, prepared, hardware, name, shares):
    gpus(len(shares))
    bundle = Bundle(prepared(name).bundle)
    # Placed for time, the hot part of the model could fit the first of two roomy GPUs.
    objective = "layers" if sum(shares) > 1 else "time"
    loaded = load(bundle, hardware, budget(bundle, hardware, *shares), objective=objective)
    used = loaded.model.backend.workspaces if loaded.placement else []
    assert len(used) == np.count_nonzero(shares)
    assert_same_logits(bundle, loaded.model)


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("share", [0.3, 1])
def test_prompts_on_tensor_cores_give_the_cpus_logits(gpus, prepared, hardware, name, share):
    """Decoding densely afterwards, so that no neuron can be tipped over its threshold."""

    def logits(model):
        model.start(cache := model.new_cache(), tokens[::-1])
        return np.array([model.prefill(cache, tokens), model.decode(cache, 5, dense=True)])

    gpus()
    bundle, tokens = Bundle(prepared(name).bundle), list(range(3, 73))
    model = load(bundle, hardware, budget(bundle, hardware, share)).model
    got, wanted = logits(model), logits(load_model(bundle, CONTEXT))
    assert "prefill" in model.backend.fast
    assert np.linalg.norm(got - wanted) < 0.005 * np.linalg.norm(wanted)


@pytest.fixture(scope="module")
def quantised(prepared, tmp_path_factory):
    @functools.cache
    def make(weights):
        folder = tmp_path_factory.mktemp(weights)
        work = shutil.copytree(prepared("llama-relu").work, folder / "work")
        pipeline.solve(work, weights=weights)
        pipeline.bundle(work, folder / "bundle")
        return Bundle(folder / "bundle")

    return make


@pytest.mark.parametrize("weights", ["q8_0", "q4_0", "mxfp4", "nl2"])
@pytest.mark.parametrize("share", [0, 0.2, 0.7, 1])
def test_quantised_bundles_compute_as_transformers(
    gpus, in_float, quantised, hardware, weights, share
):
    gpus()
    bundle = quantised(weights)
    loaded = load(bundle, hardware, budget(bundle, hardware, share))
    assert bool(loaded.placement) == bool(share)
    assert_computes_the_same(loaded.model, SameWeights("llama-relu", bundle.folder))


@pytest.mark.parametrize("weights", ["q8_0", "q4_0"])
@pytest.mark.parametrize("module", ["layers.0.self_attn.k_proj", "layers.1.mlp.down_proj", "norm"])
def test_weights_that_are_half_a_percent_off_are_caught(gpus, quantised, weights, module):
    gpus()
    bundle = quantised(weights)
    faulty = SameWeights("llama-relu", bundle.folder)
    faulty.llama.model.get_submodule(module).weight *= 1.005
    with pytest.raises(AssertionError, match="in every text"):
        assert_computes_the_same(placed(bundle, "led by the GPU"), faulty)


@pytest.mark.parametrize("name", ["llama-relu", "t5"])
def test_a_prompt_of_several_chunks_streams_its_cold_weights(
    gpus, prepared, hardware, monkeypatch, name
):
    gpus()
    bundle, streamed, real = Bundle(prepared(name).bundle), [], Uploader.stream
    monkeypatch.setattr(Uploader, "stream", lambda *a: streamed.append(1) or real(*a))
    model = load(bundle, hardware, budget(bundle, hardware, 0.3)).model
    assert_same_logits(bundle, model, prompt_tokens=200)
    assert streamed


@pytest.mark.parametrize("seed", range(25))
def test_allocations_equal_the_plan_and_stay_within_the_budget(emulate, prepared, hardware, seed):
    rng, machine = np.random.default_rng(seed), emulate(2**30, 2**30)
    bundle, slots = Bundle(prepared(list(tiny.CONFIGS)[seed % 5]).bundle), int(rng.integers(1, 4))
    budgets = budget(bundle, hardware, *rng.uniform(0.1, 1.1, rng.integers(1, 3)), slots=slots)
    loaded = load(bundle, hardware, budgets, slots)
    for _ in range(slots):
        loaded.model.new_cache()
    planned = vram_by_gpu(bundle.layout.problem_of(loaded.placement), loaded.placement.choices)
    assert {gpu: size + MIB for gpu, size in machine.allocated.items()} == planned
    for gpu, work in loaded.model.backend.workspaces.items():
        assert planned[gpu] <= budgets[gpu]
        # Nor is the plan padded: all but the allowance for alignment and final norms is in use.
        assert machine.allocated[gpu] - work.gpu.used_bytes < 10 * SLACK + 4096


@pytest.mark.skipif(not os.environ.get("HOTCOLD_TEST_GPU"), reason="needs a real GPU")
def test_the_driver_sees_no_more_than_the_planned_memory(prepared, hardware):
    bundle, before = Bundle(prepared("opt").bundle), driver.find_cards([0])[0].free_bytes
    (size,) = budget(bundle, hardware, 1)
    model = load(bundle, hardware, [size]).model
    logits_of(model)
    # The driver hands out memory in steps of 2 MiB, and loads each kernel on first use.
    assert before - driver.find_cards([0])[0].free_bytes <= size + 16 * MIB


@pytest.mark.parametrize(
    ("choice", "transfers"), [("whole", 0), ("led by the GPU", 1), ("led by the CPU", 1)]
)
def test_decoding_allocates_nothing_and_transfers_once_each_way(emulate, bundle, choice, transfers):
    machine, opened = emulate(2**30), Bundle(bundle)
    model = placed(opened, choice, IN_FLOAT - {"graphs"})
    cache = model.new_cache()
    model.prefill(cache, [5])
    machine.counts.clear()
    model.decode(cache, 6)
    ends = choice != "led by the CPU"  # the token goes up, and the logits come down
    assert machine.counts["uploads"] == machine.counts["downloads"] == 2 * transfers + ends
    assert machine.counts["allocations"] == 0
    assert machine.counts["launches"] <= 2 * 9 + 1


def placed(bundle, choice, fast=IN_FLOAT - {"streaming"}):
    count, on_gpu = 330 if choice == "whole" else 100, choice != "led by the CPU"
    choices = [Choice(on_gpu, Cut(count, count))] * 2 + [Choice(on_gpu)]
    planned = {0: scratch_bytes(bundle.spec, CONTEXT) + 2 * MIB}
    cpu = CpuBackend(bundle.spec, CONTEXT, 2)
    return Model(bundle.weights, HybridBackend(cpu, choices, planned, PROFILES["rtx3060"], fast))


@pytest.mark.parametrize("choice", ["led by the GPU", "led by the CPU"])
def test_hot_neurons_are_in_flight_while_the_cpu_computes(emulate, bundle, monkeypatch, choice):
    machine, queued = emulate(2**30), []
    model, real = placed(Bundle(bundle), choice), CpuFeedForward.run

    def spy(ffn, batch, *arguments):
        if batch.mode == "sparse":
            queued.append(len(machine.streams[0]._queue))
        real(ffn, batch, *arguments)

    monkeypatch.setattr(CpuFeedForward, "run", spy)
    logits_of(model)
    assert len(queued) == 6 and min(queued) >= 2


@pytest.mark.parametrize(
    ("choice", "event", "prompt_tokens"),
    [
        ("led by the GPU", "downloaded", 7),
        ("led by the CPU", "downloaded", 7),
        ("whole", "uploaded", 200),
    ],
)
def test_a_dropped_wait_is_caught(emulate, bundle, choice, event, prompt_tokens):
    emulate(2**30)
    opened = Bundle(bundle)
    assert_same_logits(opened, placed(opened, choice), prompt_tokens)
    faulty = placed(opened, choice)
    getattr(faulty.backend.workspaces[0].bus, event).synchronize = lambda: None
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_logits(opened, faulty, prompt_tokens)


def test_eval_on_a_gpu_agrees_with_the_cpu(gpus, in_float, prepared, tmp_path, hardware):
    """In some texts, float noise tips a neuron over its threshold. Others must agree closely."""
    gpus()
    folder = prepared("opt").bundle
    (size,) = budget(Bundle(folder), hardware, 0.5, slots=2)
    split = Devices(device="cuda", vram_budget=f"{size}B", hardware=hardware)
    close = []
    for index in range(3):
        (text := tmp_path / f"{index}.txt").write_text(tiny.TEXT[3000 * index :][:3000], "utf-8")
        on_gpu, on_cpu = (
            vars(pipeline.evaluate(folder, text, tokens=12, devices=where))
            for where in (split, Devices(device="cpu"))
        )
        assert on_gpu["perplexity"] == pytest.approx(on_cpu["perplexity"], rel=0.02)
        assert on_gpu.pop("text_fingerprint") == on_cpu.pop("text_fingerprint")
        measured = {name: value for name, value in on_gpu.items() if value is not None}
        wanted = {name: value for name, value in on_cpu.items() if value is not None}
        close.append(measured == pytest.approx(wanted, rel=0.001, abs=1e-4))
    assert any(close)


def test_bench_reports_the_gpus_share_and_the_waits(gpus, bundle, hardware):
    gpus()
    opened, work = Bundle(bundle), random_workload(tiny.VOCABULARY, Lengths(0, 8, 16))
    (size,) = budget(opened, hardware, 0.5, context=work.context)
    where = Devices(device="cuda", vram_budget=f"{size}B", hardware=hardware)
    job = Job(bundle, work, 2, devices=where)
    sparse = Hotcold(job)
    sparse.run()
    facts = sparse.facts()["gpu"]

    def share_on_gpu(layers):
        hot = zip(layers, sparse.loaded.placement.gpu_neurons, strict=True)
        return sum(kept[:count].sum() for kept, count in hot) / np.sum(layers)

    on_cpu = load_model(opened, CONTEXT)
    run = recorded(on_cpu, on_cpu.new_cache(), work.prompt + work.decoded, prompt=8)
    counted = share_on_gpu([kept[8:].sum(0).numpy() for *_, kept in run.layers])
    planned = share_on_gpu([opened.parts[f"decoder.{index}"]["ffn.0.kept"] for index in (0, 1)])
    assert 0.1 < planned < 0.99
    assert facts["planned_activation_share"] == pytest.approx(planned, rel=1e-4)
    assert facts["activation_share"] == pytest.approx(counted, abs=0.003)
    assert facts["cpu_wait_seconds"] > 0 and facts["gpu_wait_seconds"] >= 0
    dense = HotcoldDense(Job(bundle, job.workload, 2, devices=where, vram_bytes=sparse.vram_bytes))
    assert set(dense.loaded.placement.gpu_neurons) == {0, 330}


@pytest.fixture
def solves(monkeypatch):
    """The VRAM budgets of each solve at run time."""
    calls, real = [], placements.place
    monkeypatch.setattr(placements, "place", lambda *a: calls.append(a[2].vram) or real(*a))
    return calls


def test_a_given_budget_is_solved_once_and_cached_outside_the_bundle(
    emulate, hotcold, bundle, solves
):
    emulate(2**32)
    before = {path: path.read_bytes() for path in bundle.iterdir()}
    generate = ("generate", bundle, "-p", "a", "-n", 2, "--vram-budget")
    for options in (("1",), ("1GiB",), ("2",), ("1", "-c", 64), ("1", "--reset-gpu-index")):
        assert "of Emulated RTX 4090" in hotcold(*generate, *options).err
    assert solves == [(2**30,), (2**31,), (2**30,), (2**30,)]
    assert before == {path: path.read_bytes() for path in bundle.iterdir()}


def test_the_shipped_placement_is_used_if_it_fits(emulate, bundle, solves):
    emulate(2**32)
    assert "Using" in Engine(bundle).notice  # solved with no budget, so the free VRAM is taken
    assert solves.pop() == (2**32 - 256 * MIB,)  # 512 for the display; the reserve is taken
    pipeline.solve(bundle, vram_budget=1)
    assert "Using" in Engine(bundle).notice
    assert not solves
    emulate(512 * MIB)
    assert "wholly on the CPU" in Engine(bundle).notice
    assert solves == [(0,)]


def test_disabling_the_index_keeps_neurons_off_the_gpu(emulate, bundle, hardware):
    emulate(2**32)
    options = Devices(vram_budget=1, hardware=hardware, objective="attention")
    choices = building.load(Bundle(bundle), CONTEXT, 1, options).placement.choices
    assert [(c.dense_on_gpu, c.gpu_gate_rows) for c in choices] == [(True, 0)] * 3


def test_without_a_gpu_auto_says_why_and_cuda_fails(hotcold, bundle, monkeypatch):
    def no_driver(name):
        raise OSError(name)

    monkeypatch.setattr(driver, "ctypes", type("ctypes", (), {"CDLL": no_driver}))
    generate = ("generate", bundle, "-p", "a", "-n", 2)
    result = hotcold(*generate, "--vram-budget", 8, "--disable-gpu-index")
    assert result.status == 0 and "wholly on the CPU. No NVIDIA driver" in result.err
    hotcold(*generate, "--device", "cuda").assert_refused("No NVIDIA driver", "Install")
    hotcold(*generate, "--device", "tpu").assert_refused("auto, cpu or cuda")
    hotcold(*generate, "--vram-budget", "lots").assert_refused("not a VRAM budget")


@pytest.mark.parametrize("taken_since", [False, True])
def test_running_out_of_memory_names_a_budget_that_works(emulate, bundle, taken_since):
    machine = emulate(2**32 if taken_since else MIB)
    machine.allocated[0] = 2**32 - MIB if taken_since else 0
    with pytest.raises(HotcoldError, match="Out of GPU memory") as caught:
        Engine(bundle, devices=Devices(vram_budget=8))
    suggested = str(caught.value).rpartition("--vram-budget ")[2].rstrip(".")
    assert (
        Engine(bundle, devices=Devices(vram_budget=suggested)).generate("a", max_tokens=1).token_ids
    )
    with pytest.raises(HotcoldError, match="2 VRAM budgets"):
        Engine(bundle, devices=Devices(vram_budget="1G,1G"))


@pytest.mark.parametrize("with_gpu", [False, True])
def test_a_measured_profile_can_be_solved_with(
    emulate, hotcold, bundle, tmp_path, monkeypatch, with_gpu
):
    emulate(*[2**30] * with_gpu)
    monkeypatch.setattr(measuring, "SHAPE", (256, 512, 1))
    profile = hotcold("hardware", "-o", tmp_path / "pc.json").json
    assert profile["vram_bytes"] == 2**30 * with_gpu
    assert (
        hotcold("solve", bundle, "--hardware", tmp_path / "pc.json", "--json").json["hardware"]
        == profile["name"]
    )
    mine = shutil.copy(bundle / "manifest.json", tmp_path / "mine.json")
    hotcold("hardware", "-o", mine).assert_refused("not a hardware profile")
