"""Prefixes outlive their slots and their process, and change no bit of an answer."""

from functools import cache

import current
import numpy as np
import pytest
from hotcold import pipeline
from hotcold.runtime import Devices
from hotcold.runtime.generate import scheduler
from hotcold.runtime.generate.prefill import TAIL
from hotcold.runtime.generate.prompt_cache import PAGE
from hotcold.runtime.model.batch import PIECE
from hotcold.runtime.placement.budget import parse_size
from prompt_caches import CONTEXT, KINDS, afresh, entries, job, run, start, tokens
from random_blocks import THOROUGH

TEXT, OTHER = tokens(0, 900), tokens(1, 900)
FORGETFUL = ["window", "recurrent"]
EVERY = sorted(current.CONFIGS.keys() - {"phi-3"}) if THOROUGH else KINDS  # its context is short


@pytest.fixture(scope="module")
def bundles(long_bundles):
    return long_bundles


@pytest.fixture(scope="module")
def fresh(bundles):
    return cache(lambda name: afresh(bundles(name)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_outlives_its_slot(bundles, fresh, kind):
    prompts = [TEXT[:500], OTHER[:300], TEXT[:500], OTHER[:420], TEXT[:700]]
    cached = [0, 0, 500 - TAIL, 300 - TAIL, 500 - TAIL]
    assert run(start(bundles(kind)), *prompts) == (fresh(kind)(*prompts), cached)


@pytest.mark.parametrize("kind", EVERY)
def test_and_a_restart_with_other_slots_and_another_context(bundles, fresh, kind, tmp_path):
    run(start(bundles(kind), tmp_path), TEXT[:450])
    for context, prompt in (460, TEXT[:450]), (CONTEXT, TEXT[:445] + OTHER[:300]):
        runner = start(bundles(kind), tmp_path, context=context, slots=2)
        assert run(runner, prompt) == (fresh(kind)(prompt), [450 - TAIL])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ram", [0, 150_000, None] if THOROUGH else [150_000, None])
def test_nothing_that_came_before_changes_an_answer(bundles, fresh, kind, ram, tmp_path):
    """Prompts branch off one another, share three slots, and crowd each other out of the tiers."""
    rng, prompts = np.random.default_rng(ram or 0), [TEXT[:450]]
    for seed in range(40 if THOROUGH else 9):
        stem = prompts[rng.integers(len(prompts))]
        kept = len(stem) - rng.choice([0, 5, 20, 150, len(stem) // 2])
        prompts.append(stem[: np.clip(kept, 3, 600)] + tokens(seed, rng.choice([0, 3, 40, 130])))
    runner = start(bundles(kind), None if ram is None else tmp_path, 1_000_000, ram, slots=3)
    found, cached = run(runner, *prompts, *prompts[::-1])
    wanted = fresh(kind)(*prompts)
    assert found == wanted + wanted[::-1]
    assert sum(cached) > sum(map(len, prompts))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([420], [420, 390]),  # a ring would reach back to 390, had all of it been loaded
        ([500, 320], [320, 290]),  # one has written over the start of the page that 320 is in
    ],
)
def test_a_window_is_not_taken_for_more_than_it_holds(bundles, fresh, tmp_path, before, after):
    run(start(bundles("window"), tmp_path), *(TEXT[:length] for length in before))
    prompts = [TEXT[:length] for length in after]
    assert run(start(bundles("window"), tmp_path), *prompts)[0] == fresh("window")(*prompts)


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        (TEXT[:100], 100 - TAIL),  # asked again
        (TEXT[:230], 100 - TAIL),  # the chat goes on
        (TEXT[:96] + TEXT[:20], 100 - TAIL),  # and its history drops how the reply was opened
        (TEXT[:50] + TEXT[:20], 0),
        (TEXT[:3], 0),
    ],
)
def test_a_slot_alone_keeps_one_recurrent_state(bundles, fresh, second, cached):
    first, runner = TEXT[:100], start(bundles("recurrent"), ram=0)
    assert run(runner, first, second) == (fresh("recurrent")(first, second), [0, cached])


@pytest.mark.parametrize("kind", FORGETFUL)
def test_a_model_that_forgets_reuses_a_system_prompt(bundles, fresh, kind, tmp_path):
    system = [2, *TEXT[:150], 1]  # between special tokens
    prompts = [system + tokens(seed, 250) for seed in range(1, 4)]
    assert run(start(bundles(kind), tmp_path), *prompts[:2])[1] == [0, len(system)]
    after_restart = run(start(bundles(kind), tmp_path), prompts[2])
    assert after_restart == (fresh(kind)(prompts[2]), [len(system)])


@pytest.mark.parametrize("kind", FORGETFUL)
def test_and_learns_where_unmarked_prompts_part(bundles, fresh, kind):
    prompts = [TEXT[:330] + tokens(seed, 230) for seed in range(1, 4)]
    assert run(start(bundles(kind)), *prompts) == (fresh(kind)(*prompts), [0, 2 * PAGE, 330])
    together = run(start(bundles(kind), slots=3), *prompts)[1]
    assert min(together[1:]) >= 330 - PIECE


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_writes_only_what_is_new(bundles, kind, tmp_path):
    runner = start(bundles(kind), tmp_path)
    run(runner, TEXT[:800])
    before = {path: path.stat().st_ino for path in entries(tmp_path)}
    run(runner, TEXT[:850])
    added = set(entries(tmp_path)) - before.keys()
    assert {path: path.stat().st_ino for path in before} == before
    assert [path.name[:4] for path in added] == ["842-"] * (1 if kind == "attention" else 2)


def test_loading_stalls_no_stream_and_can_be_cancelled(bundles, fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOVED_AT_ONCE", 1)
    run(start(bundles("window"), tmp_path), TEXT)
    runner, streamed, loaded = start(bundles("window"), tmp_path, slots=2, speculate="off"), [], []
    runner.submit(job(OTHER[:5], 50), streamed.append)
    runner.scheduler.step()
    loading, before = runner.submit(job(TEXT), loaded.append), len(streamed)
    for _ in range(4):
        runner.scheduler.step()
    assert (len(streamed) - before, loaded) == (4, [])
    loading.cancel()
    assert run(runner, TEXT) == (fresh("window")(TEXT), [len(TEXT) - TAIL])


def test_ram_is_bounded_and_the_ends_of_old_prompts_go_first(bundles):
    page = start(bundles("attention")).kv_bytes * PAGE // CONTEXT
    runner = start(bundles("attention"), ram=5 * page)
    three = 3 * PAGE + TAIL
    assert run(runner, TEXT[:three], OTHER[:three], TEXT[:three])[1] == [0, 0, 2 * PAGE]
    assert run(runner, TEXT, [0], TEXT)[1][-1] >= 4 * PAGE  # of one that is too long, the start
    assert runner.idle_prompts.bytes <= 5 * page
    runner.idle_prompts.resize(2 * page)
    assert run(runner, [0], TEXT)[1][-1] == 2 * PAGE


def test_idle_prompts_get_only_what_the_ram_budget_leaves(bundle):
    needed = pipeline.solve(bundle)["ram_bytes"]
    devices = Devices(ram_budget=f"{needed + 1000}B")
    assert start(bundle, devices=devices).prompt_cache_bytes == 500
    greedy = start(bundle, devices=devices, ram=parse_size("1GiB", "size"))
    assert greedy.prompt_cache_bytes == 1000 and "only 1000 B for idle" in greedy.notice
    assert "disk" not in greedy.notice


def test_a_smaller_ram_budget_computes_and_reuses_the_same(bundle, tight, tmp_path):
    wanted, _ = run(start(bundle, tmp_path), TEXT[:200])
    on_disk = start(bundle, tmp_path, devices=tight)
    assert "read from the disk" in on_disk.notice
    assert run(on_disk, TEXT[:200]) == (wanted, [200 - TAIL])
    assert afresh(bundle, devices=tight)(TEXT[:200]) == wanted


def test_layers_read_in_turns_keep_their_own_prefixes(bundle, tight, tmp_path, monkeypatch):
    run(start(bundle, tmp_path), TEXT[:200])
    monkeypatch.setattr("hotcold.solver.spill._LARGEST_BUFFER", 4096)
    wanted = afresh(bundle, devices=tight)(TEXT[:200])
    for cached in 0, 200 - TAIL:
        assert run(start(bundle, tmp_path, devices=tight), TEXT[:200]) == (wanted, [cached])


def test_an_encoder_has_no_prefixes(prepared, tmp_path):
    runner = start(prepared("t5").bundle, tmp_path)
    assert run(runner, TEXT[:99], OTHER[:99], TEXT[:99])[1] == [0, 0, 0]
    assert "not cached" in runner.notice and not entries(tmp_path)


@pytest.mark.parametrize("kind", FORGETFUL if THOROUGH else ["recurrent"])
def test_on_a_gpu(bundles, gpus, hardware, kind, tmp_path):
    gpus()
    prompt = TEXT[: 230 if THOROUGH else 41]
    run(start(bundles(kind), tmp_path), prompt)
    options = {"devices": Devices(device="cuda", vram_budget=4, hardware=hardware), "context": 256}
    runner = start(bundles(kind), tmp_path, **options)
    states = runner.scheduler._slots[0].cache.states.values()
    assert all(type(state).__name__.startswith("Gpu") for state in states)
    wanted, cached = run(runner, prompt)
    assert cached == [0]  # a GPU's values are not the CPU's
    (found,), cached = run(start(bundles(kind), tmp_path, **options), prompt)
    assert cached == [len(prompt) - TAIL]
    np.testing.assert_allclose(found, wanted[0], atol=1e-5)
