"""Hot neurons that follow the text: the twin's results, from fewer bytes of RAM."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.adapting import Swapper
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.forward import Model, watching
from hotcold.solver.cost import Choice, Cut
from placed import HARDWARE
from random_blocks import CONTEXT, IN_FLOAT, Random, model_spec
from random_experts import expert_model, mixture

STREAMING = msgspec.structs.replace(HARDWARE, cpu_multiplies_per_second=2e10)  # from 9 or 10 tokens
CHOICES = [Choice(True, Cut(50, 110)), Choice(False, Cut(60, 60)), Choice(True)]


def experts(format):
    """The text keeps to the two experts that are stored last, which calibration thought cold."""
    weights = expert_model(Random(format), mixture(40, 20, count=8, layers=2))
    for layer in weights.decoder:
        router = layer[1].router
        bias = np.isin(np.arange(8), router.expert_of[[-1, -21]]) * np.float32(3)
        gate = replace(layer[1].gate, bias=Random(format).floats(160))
        layer[1] = replace(layer[1], gate=gate, router=replace(router, bias=bias))
    return weights


def neurons(format):
    """Likewise with the last 30 neurons of plain FFNs."""
    weights = expert_model(Random(format), mixture(40, 20, count=8, layers=2))
    random, spec = Random(format), model_spec(40, 160, layers=2)
    layers = [[layer[0], random.ffn(spec, range(130, 160))] for layer in weights.decoder]
    return replace(weights, spec=spec, decoder=layers)


def placed(weights, adapt):
    cpu, shares = CpuBackend(weights.spec, CONTEXT, 1), np.linspace(0.5, 0.3, 160, dtype=np.float32)
    backend = HybridBackend(
        cpu, CHOICES, {0: 2**23}, STREAMING, IN_FLOAT, [shares] * 2 + [None], adapt
    )
    return Model(weights, backend)


def converse(model, steps):
    """Prompts come in the middle of swaps too, both streamed and on the CPU."""
    cache, logits = model.new_cache(), []
    for turn, length in enumerate((60, 3, 40)):
        logits.append(model.prefill(cache, range(turn, turn + length)))
        logits += [model.decode(cache, token, dense=token == 5) for token in range(steps + turn)]
    return np.array(logits)


@pytest.mark.parametrize(
    ("make", "format", "steps"), [(experts, "f16", 9), (experts, "q4_0", 9), (neurons, "f16", 49)]
)
def test_swaps_keep_the_results_and_save_bytes(gpus, make, format, steps):
    machine, weights = gpus(), make(format)
    stored = [ffn.gate.matrix.data.copy() for ffn in weights.ffns]
    fixed, adapting = placed(weights, False), placed(weights, True)
    allocations = machine and machine.counts["allocations"]
    wanted = converse(Model(weights, ReferenceBackend(weights.spec, CONTEXT)), steps)
    converse(fixed, steps)
    got = converse(adapting, steps)
    errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    # An input to quantised weights can round the other way.
    assert np.median(errors) < 1e-3 and errors.max() < (2e-3 if format == "f16" else 0.03)
    before, after = (model.backend.traffic["ram"] for model in (fixed, adapting))
    assert after.needed_bytes == before.needed_bytes and before.slow_bytes == before.missed_bytes
    assert after.missed_bytes < after.slow_bytes < 0.8 * before.slow_bytes
    assert allocations == (machine and machine.counts["allocations"])
    assert all(
        np.array_equal(ffn.gate.matrix.data, old)
        for ffn, old in zip(weights.ffns, stored, strict=True)
    )

    adapting.backend.start_afresh()
    assert np.array_equal(converse(adapting, steps), got)


def test_a_streamed_prompt_alone_moves_its_experts(gpus):
    gpus()
    model = placed(experts("f16"), True)
    model.prefill(cache := model.new_cache(), range(100))
    for token in range(4):
        model.decode(cache, token)
    first = model.backend.swappers[0].followers[0]  # so small a ring has room for one swap a round
    assert (first.movable.place_of[-40:] < 50).sum() == 20


def test_the_misses_are_the_rows_that_the_cpu_was_given(gpus):
    gpus()
    weights, counted = neurons("f16"), []
    model = placed(weights, False)

    def note(cache, index, activity):
        cut, selected = CHOICES[index].cut, activity.selected
        others = selected[cut.neurons :].sum()
        counted.append(
            weights.ffns[index].bytes_read(selected[cut.gate_rows :].sum(), others, others)
        )

    model.decode(model.new_cache(), 1, intercept=watching(note))
    assert model.backend.traffic["ram"].missed_bytes == sum(counted) > 0


def test_an_interrupted_swap_is_completed_before_the_next_token(gpus, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(Swapper, "_put", put)
        raise KeyboardInterrupt

    gpus()
    weights, put = experts("f16"), Swapper._put
    monkeypatch.setattr(Swapper, "_put", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converse(model := placed(weights, True), 9)
    twin = Model(weights, ReferenceBackend(weights.spec, CONTEXT))
    np.testing.assert_allclose(converse(model, 1), converse(twin, 1), atol=0.01)
