"""Bundles loaded onto emulated GPUs, and compared with the CPU."""

import numpy as np
import tiny
from hotcold.runtime import Devices
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.engine import load_model
from hotcold.runtime.loading import building
from hotcold.runtime.model.forward import Model
from hotcold.runtime.placement.budget import find_hardware
from hotcold.solver.cost import Choice, Cut, total_cost, vram_by_gpu, whole_on
from hotcold.solver.hardware import PROFILES
from msgspec.structs import replace

CONTEXT = 256
HARDWARE = replace(PROFILES["rtx3060"], reserve_bytes=0)


def budget(bundle, hardware, *shares, slots=1, context=CONTEXT):
    """For each GPU, its overhead and a share of the model."""
    problem = bundle.layout.problem(
        bundle.manifest.weights, context, slots, find_hardware(hardware)
    )
    whole = total_cost(problem, [whole_on(step, True) for step in problem.steps]).vram_bytes
    model = whole - problem.gpu_overhead
    return [problem.gpu_overhead + int(share * model) for share in shares]


def load(bundle, hardware, budgets, slots=1, **options):
    text = ",".join(f"{size}B" for size in budgets)
    where = Devices(
        device="cuda", vram_budget=text, hardware=hardware, reset_gpu_index=True, **options
    )
    return building.load(bundle, CONTEXT, 2, where, slots)


def everywhere(spec, on_gpu, neurons, gate_rows):
    """Choices that give the GPU these shares of each FFN."""
    sizes = [layer.ffn and layer.ffn.neurons for layer in spec.decoder]
    cuts = [size and Cut(int(neurons * size), int(gate_rows * size)) for size in sizes]
    return [Choice(on_gpu, cut) for cut in [*cuts, None]]


def within_plan(weights, layout, choices, context, slots=1, format="f16", hardware=HARDWARE):
    """A model whose GPUs have only the bytes that the solver is charged."""
    planned = vram_by_gpu(layout.problem(format, context, slots, hardware), choices)
    cpu = CpuBackend(weights.spec, context, 1)
    return Model(weights, HybridBackend(cpu, choices, planned, hardware))


def logits_of(model, prompt_tokens=7):
    tokens = np.random.default_rng(0).integers(3, tiny.VOCABULARY, prompt_tokens + 4).tolist()
    cache = model.new_cache()
    model.start(cache, tokens[::-1])
    logits = [model.prefill(cache, tokens[:-4])]
    logits += [model.decode(cache, token) for token in tokens[-4:-1]]
    return np.array([*logits, model.decode(cache, tokens[-1], dense=True)])


def assert_same_logits(bundle, model, prompt_tokens=7):
    assert bundle.manifest.weights == "f16", "assert_computes_the_same is for quantised weights"
    wanted = logits_of(load_model(bundle, CONTEXT), prompt_tokens)
    np.testing.assert_allclose(logits_of(model, prompt_tokens), wanted, atol=0.005 * wanted.std())
