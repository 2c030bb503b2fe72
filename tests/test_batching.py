"""A sequence's logits depend neither on the batch nor on how its prompt was cut up."""

import numpy as np
import pytest
import tiny
import variants
from hotcold.pipeline.checkpoint import Checkpoint
from hotcold.pipeline.encoding import dense_model
from hotcold.runtime.bundle import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.backend import BATCH
from hotcold.runtime.model.forward import run_dense, run_sparse

CONTEXT = 128
NAMES = ["llama-relu", "llama-silu", "t5", "falcon-40b", "opt-350m", "mistral"]


@pytest.fixture(scope="module", params=NAMES)
def model(request, prepared, tmp_path_factory):
    if request.param in tiny.CONFIGS:
        return load_model(Bundle(prepared(request.param).bundle), CONTEXT)
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = Checkpoint(str(variants.save_checkpoint(request.param, folder / "model")))
    return dense_model(checkpoint, "q4_0", folder, CONTEXT)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, tiny.VOCABULARY, count).tolist()


def started(model, count):
    states = [model.new_state() for _ in range(count)]
    for seed, state in enumerate(states):
        model.begin(state, tokens(seed, 1 + 5 * seed), tokens(seed + 50, 30 - seed))
    return states


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("count", [2, 5, BATCH + 1])
def test_a_batch_gives_each_sequence_what_it_gets_alone(model, count, dense):
    together, alone = started(model, count), started(model, count)
    for step in range(3):
        inputs, watched, wanted = tokens(step, count), {}, {}

        def watch(sequence, layer, activity, seen=watched):
            seen[sequence, layer] = activity.selected.tolist(), activity.activations.tolist()

        found = model.step_batch(together, inputs, dense, watch)
        for sequence, state in enumerate(alone):

            def run(layer, ffn, sequence=sequence, seen=wanted):
                (run_dense if dense else run_sparse)(layer, ffn)
                watch(sequence, layer, ffn.activity(), seen)

            assert np.array_equal(found[sequence], model.step(state, inputs[sequence], run))
        assert watched == wanted and len(wanted) == count * len(model.decoder)


@pytest.mark.parametrize("cuts", [[1], [99], [48, 49, 50], [7, 56, 57]])
def test_a_prompt_can_be_cut_anywhere_and_its_start_copied(model, cuts):
    prompt, source = tokens(0, 100), tokens(1, 20)
    whole, pieces = model.new_state(), model.new_state()
    wanted = model.begin(whole, prompt, source)
    model.copy_prefix(whole, pieces, cuts[0])
    for start, stop in zip(cuts, [*cuts[1:], None], strict=True):
        found = model.extend(pieces, prompt[start:stop])
    assert np.array_equal(found, wanted)
    assert np.array_equal(model.step(pieces, 5), model.step(whole, 5))
