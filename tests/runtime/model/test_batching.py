"""A sequence's logits depend neither on the batch nor on how its prompt was cut up."""

import numpy as np
import pytest
import tiny
import variants
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.batch import BATCH, Batch
from hotcold.runtime.model.forward import Model, watching
from mixed import SPEC, mixed_model

CONTEXT = 128
NAMES = ["llama-relu", "llama-silu", "t5", "falcon-40b", "opt-350m", "mistral", "mixed"]


@pytest.fixture(scope="module", params=NAMES)
def model(request, prepared, tmp_path_factory):
    if request.param == "mixed":
        weights = mixed_model()
        return Model(weights, CpuBackend(weights.spec, CONTEXT, 2))
    if request.param in tiny.CONFIGS:
        return load_model(Bundle(prepared(request.param).bundle), CONTEXT)
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = Checkpoint(str(variants.save_checkpoint(request.param, folder / "model")))
    return dense_model(checkpoint, "q4_0", folder, CONTEXT)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, SPEC.vocabulary, count).tolist()


def started(model, count):
    caches = [model.new_cache() for _ in range(count)]
    for seed, cache in enumerate(caches):
        model.start(cache, tokens(seed + 50, 30 - seed))
        model.prefill(cache, tokens(seed, 1 + 5 * seed))
    return caches


def noting(seen, caches):
    def note(cache, index, activity):
        seen[caches.index(cache), index] = activity.selected.tolist(), activity.activations.tolist()

    return watching(note)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("count", [2, 5, BATCH + 1])
def test_a_batch_gives_each_sequence_what_it_gets_alone(model, count, dense):
    together, alone = started(model, count), started(model, count)
    for step in range(3):
        inputs, watched, wanted = tokens(step, count), {}, {}
        batch = Batch.decode({c: [token] for c, token in zip(together, inputs, strict=True)}, dense)
        found = model.forward(batch, noting(watched, together))
        for logits, cache, token in zip(found, alone, inputs, strict=True):
            assert np.array_equal(logits, model.decode(cache, token, dense, noting(wanted, alone)))
        assert watched == wanted and len(wanted) == count * len(model.spec.ffns)


@pytest.mark.parametrize("dense", [False, True])
def test_drafts_are_checked_in_one_batch_and_their_ends_dropped(model, dense):
    together, alone = started(model, 2), started(model, 2)
    drafts, lengths = [tokens(0, 5), tokens(1, BATCH)], [cache.length for cache in alone]
    found = model.forward(Batch.decode(dict(zip(together, drafts, strict=True)), dense))
    wanted = [model.decode(c, t, dense) for c, own in zip(alone, drafts, strict=True) for t in own]
    assert np.array_equal(found, wanted)
    together[0].truncate(lengths[0] + 2)
    assert np.array_equal(model.decode(together[0], drafts[0][2], dense), wanted[2])


@pytest.mark.parametrize("cuts", [[1], [99], [48, 49, 50], [7, 56, 57]])
def test_a_prompt_can_be_cut_anywhere_and_its_start_copied(model, cuts):
    prompt, whole, pieces = tokens(0, 100), model.new_cache(), model.new_cache()
    model.start(whole, tokens(1, 20))
    wanted = model.prefill(whole, prompt)
    pieces.restore(whole.snapshot(), cuts[0])
    for start, stop in zip(cuts, [*cuts[1:], None], strict=True):
        found = model.prefill(pieces, prompt[start:stop])
    assert np.array_equal(found, wanted)
    assert np.array_equal(model.decode(pieces, 5), model.decode(whole, 5))
