"""Continuous batching and the reuse of prompts."""

from dataclasses import replace

import numpy as np
import pytest
from hotcold import pipeline
from hotcold.runtime import Devices, Engine, HotcoldError, Sampling
from hotcold.runtime.backends.cpu.backend import CpuFeedForward
from hotcold.runtime.generate.generation import Completion, Job, Token
from hotcold.runtime.generate.prompt_caching import PromptCaching
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import BANNED
from hotcold.runtime.model.batch import PIECE

ENDLESS = Sampling(logit_bias={1: BANNED})


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, 333, count).tolist()


def job(prompt, max_tokens=6, **options):
    return Job(prompt=prompt, max_tokens=max_tokens, sampling=ENDLESS, **options)


def run(runner, *jobs):
    done = {index: event for index, event in runner.run(jobs) if isinstance(event, Completion)}
    return [done[index] for index in range(len(jobs))]


def submit(runner, job):
    events = []
    return runner.submit(job, events.append), events


def drain(runner):
    while runner.scheduler.load:
        runner.scheduler.step()


@pytest.fixture
def runner(prepared):
    """A step gives each stream one token."""
    return Runner(prepared("llama-relu").bundle, slots=3, speculate="off")


@pytest.mark.parametrize("name", ["llama-relu", "opt", "t5"])
def test_an_answer_depends_neither_on_the_batch_nor_on_the_cache(prepared, name):
    folder, rng = prepared(name).bundle, np.random.default_rng(0)
    stems = [tokens(0, 90), tokens(1, 90)]
    prompts = [stems[i % 2][: rng.integers(1, 90)] + tokens(i, i % 3 * 9) for i in range(12)]
    jobs = [job(p, int(rng.integers(1, 9)), dense=len(p) % 3 == 0, logprobs=0) for p in prompts]
    jobs += jobs[::-1]

    def scores(runner, jobs):
        found = [[] for _ in jobs]
        for index, event in runner.run(jobs):
            found[index] += [(event.id, event.logprob)] if isinstance(event, Token) else []
        return found

    alone, together = Runner(folder, prompt_cache=PromptCaching(ram=0)), Runner(folder, slots=4)
    for one, batched in zip(jobs, scores(together, jobs), strict=True):
        run(alone, job([0], 1))  # empties its cache
        assert batched == scores(alone, [one])[0]
    totals = together.scheduler.totals
    assert totals.cached_tokens > 0
    assert totals.decoded_tokens > totals.batches


def test_only_a_prompt_is_reused_and_never_what_was_generated(runner):
    (first,) = run(runner, job(tokens(0, 40)))
    (second,) = run(runner, job(tokens(0, 40) + first.token_ids + tokens(1, 5)))
    assert (first.cached_tokens, second.cached_tokens) == (0, 40)
    run(runner, job(tokens(2, 40), logprobs=0, score_prompt=True))
    assert run(runner, job(tokens(2, 40)))[0].cached_tokens == 1


def test_conversations_keep_their_own_slots(runner):
    chats = [[2, 7, *tokens(seed, 20)] for seed in range(3)]
    for turn in range(3):
        for chat in chats:
            assert run(runner, job(chat))[0].cached_tokens == (len(chat) - 9) or turn == 0
            chat += tokens(turn, 9)


def test_choices_of_one_prompt_compute_it_once(runner):
    done = run(runner, *[job(tokens(0, 150))] * 3)
    assert [completion.cached_tokens for completion in done] == [0, 149, 149]


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt(runner):
    _, streamed = submit(runner, job(tokens(0, 5), 100))
    runner.scheduler.step()
    _, long = submit(runner, job(tokens(1, 7 * PIECE)))
    _, short = submit(runner, job(tokens(2, 5)))
    before = len(streamed)
    for _ in range(4):
        runner.scheduler.step()
    assert len(streamed) == before + 4
    assert short
    assert not long


def test_cancelling_frees_a_slot_or_a_place_in_the_queue(runner):
    submitted = [submit(runner, job(tokens(seed, 5), 50)) for seed in range(5)]
    runner.scheduler.step()
    for index in (0, 4):
        submitted[index][0].cancel()
    runner.scheduler.step()
    assert (len(runner.scheduler.running), len(runner.scheduler.waiting)) == (3, 0)
    drain(runner)
    reasons = [events[-1].finish_reason for _, events in submitted]
    assert reasons == ["cancelled", "length", "length", "length", "cancelled"]


def test_one_failure_leaves_the_others_alone(runner):
    good = job(tokens(0, 5))
    (wanted,) = run(runner, good)
    _, failed = submit(runner, replace(good, sampling=Sampling(logit_bias={999: 1})))
    _, events = submit(runner, good)
    drain(runner)
    assert isinstance(failed[-1], IndexError)
    assert events[-1].token_ids == wanted.token_ids


def test_an_engine_survives_ctrl_c_in_the_middle_of_a_token(prepared, monkeypatch):
    engine = Engine(prepared("llama-relu").bundle)
    wanted = engine.generate(tokens(0, 30), max_tokens=5).token_ids

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuFeedForward, "run", interrupt)
        engine.generate(tokens(0, 10) + tokens(1, 20))
    assert engine.generate(tokens(0, 30), max_tokens=5).token_ids == wanted


def test_a_prompt_is_scored_on_the_sparse_path(runner):
    prompt, model = tokens(0, 12), runner.scheduler._model
    cache = model.new_cache()
    logits = np.array(
        [model.prefill(cache, prompt[:1]), *(model.decode(cache, t) for t in prompt[1:])]
    )
    wanted = logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def scores(dense):
        scored = job(prompt, 0, logprobs=0, score_prompt=True, dense=dense)
        return [event.logprob for _, event in runner.run([scored]) if isinstance(event, Token)]

    assert scores(False)[0] is None
    np.testing.assert_allclose(scores(False)[1:], wanted[np.arange(11), prompt[1:]], atol=1e-5)
    assert scores(True)[1:] != pytest.approx(scores(False)[1:], abs=1e-5)


def test_slots_on_a_gpu_are_planned_shared_and_watched(prepared, gpus):
    gpus()
    folder, prompt = prepared("llama-relu").bundle, tokens(0, 20)
    runner = Runner(folder, context=32, devices=Devices(device="cuda", vram_budget=4), slots=2)
    events = [event for _, event in runner.run([job(prompt, 3, watch=True)] * 2)]
    first, second = (event for event in events if isinstance(event, Completion))
    assert (first.token_ids, second.cached_tokens) == (second.token_ids, 19)
    layers = next(event.layers for event in events if isinstance(event, Token) and event.layers)
    assert [0 == layer.cpu < layer.gpu <= layer.selected < 1 for layer in layers] == [True] * 2


def test_slots_that_cannot_fit_are_refused(prepared, monkeypatch):
    folder = prepared("llama-relu").bundle
    with pytest.raises(HotcoldError, match="0 slots"):
        Engine(folder, slots=0)
    monkeypatch.setattr("hotcold.runtime.model.spec.LayerSpec.state_bytes", lambda *_: 2**36)
    with pytest.raises(HotcoldError, match="fewer --slots"):
        Engine(folder, slots=2)


FILES = {
    "prompts.txt": "The rivér\r\n\r\nA\r\nThe rivér runs\r\n".encode("utf-16"),
    "prompts.jsonl": '"The rivér"\n{"prompt": "A"}\n\n{"text": "The rivér runs"}'.encode(
        "utf-8-sig"
    ),
    "prompts.json": '["The rivér", "A", "The rivér runs"]'.encode("cp1252"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_prompts_gives_what_each_gives_alone(hotcold, prepared, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    generate = ("generate", prepared("llama-relu").bundle, "-n", 8, "--temp", 1, "--seed", 3)
    batch = hotcold(*generate, "--prompts", tmp_path / name, "--slots", 2, "--json").json
    alone = [hotcold(*generate, "-p", p, "--json") for p in ("The rivér", "A", "The rivér runs")]
    assert [c["token_ids"] for c in batch["completions"]] == [a.json["token_ids"] for a in alone]


def test_prompt_files_and_their_mistakes(hotcold, prepared, tmp_path):
    generate, path = ("generate", prepared("llama-relu").bundle, "-n", 3), tmp_path / "p.jsonl"
    path.write_bytes(b"one\r\ntwo\r\n")
    assert hotcold(*generate, "-f", path).out == hotcold(*generate, "-p", "one\ntwo").out
    hotcold(*generate).assert_refused("exactly one")
    for content, phrase in {
        "one": "line 1",
        "\n": "no prompts",
        '"a"\n{"question": "b"}': "Record 2",
        f'"a"\n"{"word " * 300}"': "Prompt 2",
    }.items():
        path.write_text(content)
        hotcold(*generate, "--prompts", path).assert_refused(phrase)


def test_slots_count_against_the_ram_budget_that_was_solved_for(bundle):
    needed = pipeline.solve(bundle, slots=3)["ram_bytes"]
    pipeline.solve(bundle, ram_budget=f"{needed}B")
    assert "disk" not in Runner(bundle, slots=3).notice
    assert "disk" in Runner(bundle, slots=4).notice
    with pytest.raises(HotcoldError, match="fewer --slots"):
        Runner(bundle, slots=40)
