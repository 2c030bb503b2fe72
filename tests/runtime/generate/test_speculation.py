"""Whatever is drafted, every token is chosen from the very logits that it would be alone."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hotcold import pipeline
from hotcold.runtime import Devices, Engine, HotcoldError, Sampling
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.generate import decoding
from hotcold.runtime.generate.draft_lengths import Costs
from hotcold.runtime.generate.drafting import DRAFTERS, Forced, Guess
from hotcold.runtime.generate.generation import Completion, Generation, Job, Token
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import BANNED
from hotcold.runtime.model.cache import Cache
from prompt_caches import tokens
from random_blocks import THOROUGH

ENDLESS = Sampling(logit_bias={1: BANNED})
SEEDED = replace(ENDLESS, temperature=0.9, top_p=0.9, seed=5)
PENALISED = replace(ENDLESS, repeat_penalty=3, presence_penalty=1, frequency_penalty=1)
GRAMMAR = 'root ::= ("the river " [0-9] [a-f] " and the sea, "){9}'


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """So that no test depends on a clock."""
    monkeypatch.setattr(Costs, "curve", lambda _, most: [1.0] * (most + 1))


class Knowing:
    """Drafts what the text is known to become, spoilt at random."""

    def __init__(self, texts, spoilt, generation):
        self.history, self.spoilt = generation.history, spoilt
        self.text = generation.history + texts[id(generation.job)]
        self.random = np.random.default_rng(len(self.text))

    def follow(self, hidden):
        pass

    def extend(self, draft, most):
        right = self.text[len(self.history) :] + [7] * most  # past its end, too
        own = right[: self.random.integers(most + 1)]
        return [Guess(token >> (self.random.random() < self.spoilt), 0.99) for token in own]


def run(runner, jobs, drafters):
    """For each job: its completion, its events, and the logits that its tokens came from."""
    seen, advance = {id(job): [] for job in jobs}, Generation.advance
    events, done = [[] for _ in jobs], {}

    def note(generation, logits):
        seen[id(generation.job)].append(logits.copy())
        advance(generation, logits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Generation, "advance", note)
        patch.setattr(runner.scheduler.decoder, "drafters", drafters)
        for index, event in runner.run(jobs):
            if isinstance(event, Completion):
                done[index] = event
            else:
                events[index].append(event)
    return [done[index] for index in range(len(jobs))], events, list(seen.values())


def assert_exact(runner, jobs, spoilt=0.25):
    wanted, wanted_events, wanted_logits = run(runner, jobs, ())
    texts = {
        id(job): [token.id for token in own[job.score_prompt :]]
        for job, own in zip(jobs, wanted_events, strict=True)
    }
    found, events, logits = run(runner, jobs, [partial(Knowing, texts, spoilt)])
    assert events == wanted_events
    assert [c.finish_reason for c in found] == [c.finish_reason for c in wanted]
    for own, alone in zip(logits, wanted_logits, strict=True):
        np.testing.assert_array_equal(own, alone)
    assert not any(c.drafted_tokens for c in wanted)
    assert 0 < sum(c.accepted_tokens for c in found) < sum(c.drafted_tokens for c in found)
    return found


def varied(runner, length=30):
    job = Job(prompt=[], max_tokens=length, sampling=ENDLESS)
    options = [
        {},
        {"sampling": SEEDED, "logprobs": 3},
        {"sampling": PENALISED},
        {"sampling": SEEDED, "constraint": runner.constraint(GRAMMAR, None)},
        {"sampling": SEEDED, "dense": True},
        {"sampling": SEEDED, "stop": ["e"]},
    ]
    return [replace(job, prompt=tokens(i, 5 + 3 * i), **own) for i, own in enumerate(options)]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("name", ["llama-relu", "t5"])
def test_drafts_change_nothing(prepared, name, slots):
    runner = Runner(prepared(name).bundle, 1, slots=slots)
    assert_exact(runner, varied(runner))


@pytest.mark.parametrize("name", ["llama-silu", "mixtral"])
def test_nor_with_a_screened_head_and_every_other_shortcut(skipping, name):
    runner = Runner(skipping(name).bundle, 2, 64, slots=3)
    assert runner.bundle.weights.screen
    assert_exact(runner, varied(runner))


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("name", ["recurrent", *["granite-4-h-moe", "lfm2"] * THOROUGH])
def test_nor_for_a_recurrent_state(long_bundles, name, slots):
    runner = Runner(long_bundles(name), 1, slots=slots)
    jobs = varied(runner)
    assert_exact(runner, jobs)
    assert_exact(runner, [replace(job, prompt=job.prompt + tokens(9, 40)) for job in jobs])


def test_a_state_that_was_not_put_back_would_show(long_bundles, monkeypatch):
    runner, restore = Runner(long_bundles("recurrent"), 1), Cache.restore

    def careless(cache, snapshot, length=None):
        restore(cache, replace(snapshot, saved={}) if length is None else snapshot, length)

    monkeypatch.setattr(Cache, "restore", careless)
    with pytest.raises(AssertionError, match=r"Token\(|not equal"):
        assert_exact(runner, varied(runner)[:2])


def test_nor_as_a_ring_goes_round(long_bundles):
    runner = Runner(long_bundles("window"), 1, slots=2)
    job = Job(prompt=tokens(0, 190), max_tokens=60, sampling=SEEDED)
    assert_exact(runner, [job, replace(job, prompt=tokens(0, 400))])


def test_nor_on_the_disk_tier(bundle, tight):
    runner = Runner(bundle, 1, devices=tight)
    assert "read from the disk" in runner.notice
    assert_exact(runner, varied(runner, 16))


@pytest.mark.parametrize("kind", ["sparse", "recurrent"])
def test_nor_on_a_gpu(prepared, long_bundles, gpus, hardware, kind):
    gpus()
    folder = prepared("llama-relu").bundle if kind == "sparse" else long_bundles(kind)
    devices = Devices(device="cuda", vram_budget=4, hardware=hardware)
    runner = Runner(folder, 1, 32, devices)
    assert "Using" in runner.notice
    assert_exact(runner, [Job(prompt=[5], max_tokens=12, sampling=SEEDED)])


def test_a_draft_stops_where_the_context_or_the_reply_must(prepared):
    runner = Runner(prepared("llama-relu").bundle, 1, 40)
    jobs = [Job(prompt=tokens(n, 9), max_tokens=n, sampling=SEEDED) for n in range(1, 45, 3)]
    assert {c.finish_reason for c in assert_exact(runner, jobs, 0.05)} == {"length", "context"}


@pytest.fixture(scope="module")
def runner(prepared):
    return Runner(prepared("llama-relu").bundle, 1)


def test_forced_text_is_drafted_and_is_always_right(runner):
    job = Job(
        prompt=[5], max_tokens=99, sampling=SEEDED, constraint=runner.constraint(GRAMMAR, None)
    )
    before = replace(runner.scheduler.totals)
    (found,), events, _ = run(runner, [job], [Forced])
    totals = runner.scheduler.totals
    assert found.accepted_tokens == found.drafted_tokens > len(found.token_ids) / 2
    assert totals.accepted_tokens - before.accepted_tokens == found.accepted_tokens
    assert totals.decoded_tokens - before.decoded_tokens == len(found.token_ids) - 1
    assert totals.batches - before.batches <= len(found.token_ids) - found.accepted_tokens
    assert events == run(runner, [job], ())[1]


def test_so_is_a_prompt_that_is_scored(runner):
    job = Job(prompt=tokens(0, 40), max_tokens=0, logprobs=2, score_prompt=True)
    (found,), events, _ = run(runner, [job], DRAFTERS)
    assert found.accepted_tokens == found.drafted_tokens > 30
    assert events == run(runner, [job], ())[1]


def test_what_the_layers_did_is_told_of_the_right_token(runner, monkeypatch):
    monkeypatch.setattr(decoding, "_WATCH_SECONDS", -1)
    job = Job(prompt=tokens(0, 30), max_tokens=0, logprobs=0, score_prompt=True, watch=True)
    (drafted,), (plain,) = (run(runner, [job], drafters)[1] for drafters in (DRAFTERS, ()))
    told = [pair for pair in zip(drafted, plain, strict=True) if pair[0].layers]
    assert 2 < len(told) < 10 and all(one == other for one, other in told)


def test_a_prediction_layer_is_given_each_tokens_hidden_state(runner):
    states, model = [], runner.scheduler._model

    class Layer(Forced):
        def follow(self, hidden):
            states.append(hidden and hidden())

    prompt = tokens(0, 20)
    job = Job(prompt=prompt, max_tokens=0, logprobs=0, score_prompt=True)
    assert run(runner, [job], [Layer])[0][0].accepted_tokens > 10
    model.prefill(cache := model.new_cache(), prompt[:1])
    for token, state in zip(prompt[1:-1], states[1:], strict=True):
        model.decode(cache, token)
        np.testing.assert_array_equal(state, model.backend.read()[0])


def test_a_drafter_that_fails_ends_only_its_own_text(prepared):
    class Failing(Forced):
        def extend(self, draft, most):
            if self._generation.job.max_tokens == 9:
                raise RuntimeError("no guess")
            return []

    runner, events = Runner(prepared("llama-relu").bundle, 1, slots=2), ([], [])
    runner.scheduler.decoder.drafters = [Failing]
    for length, own in zip((9, 10), events, strict=True):
        runner.submit(Job(prompt=[5], max_tokens=length, sampling=ENDLESS), own.append)
    while runner.scheduler.load:
        runner.scheduler.step()
    assert isinstance(events[0][-1], RuntimeError)
    assert [type(event) for event in events[1]] == [Token] * 10 + [Completion]


def test_a_recurrent_state_is_copied_only_within_the_ram_budget(long_bundles, tmp_path):
    folder = shutil.copytree(long_bundles("recurrent"), tmp_path / "bundle")
    needed, opened = pipeline.solve(folder)["ram_bytes"], Bundle(folder)
    size = opened.spec.snapshot_bytes(opened.placement.context)
    enough, short = (
        Runner(folder, 1, devices=Devices(ram_budget=f"{needed + size + more}B"))
        for more in (10, -1)
    )
    assert enough.scheduler.decoder.drafters and enough.prompt_cache_bytes == 5
    assert not short.scheduler.decoder.drafters and "Speculation is off" in short.notice


def test_the_flag_and_the_counts(hotcold, prepared):
    folder = prepared("llama-relu").bundle
    generate = ("generate", folder, "-p", "The", "-n", 40, "--grammar", GRAMMAR, "--json")
    auto, off = hotcold(*generate).json, hotcold(*generate, "--speculate", "off").json
    assert auto["token_ids"] == off["token_ids"]
    assert auto["drafted_tokens"] >= auto["accepted_tokens"] > 10
    assert off["drafted_tokens"] == off["accepted_tokens"] == 0
    hotcold(*generate, "--speculate", "on").assert_refused("auto")
    with pytest.raises(HotcoldError, match="auto or off"):
        Engine(folder, speculate=True)
