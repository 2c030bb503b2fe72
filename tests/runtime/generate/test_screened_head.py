"""Whatever changes the choice of a token, a screened head gives what the whole one would."""

from dataclasses import replace

import numpy as np
import pytest
from hotcold.runtime import Sampling
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.generate.generation import Completion, Generation, Job, Token
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import BANNED
from hotcold.runtime.model.head import shortlist

PROMPTS = [[2, 40 + first, 90, 70 - first] for first in range(6)]
CASES = {
    "greedy": {},
    "grammar": {"grammar": "root ::= ([0-9] [A-F] [~^] [x-z]){4}"},
    "bans": {
        "sampling": Sampling(
            logit_bias=dict.fromkeys(range(300), BANNED), temperature=1, top_k=20, seed=2
        )
    },
    "favours": {"sampling": Sampling(logit_bias=dict.fromkeys(range(100, 120), 50))},
    "penalties": {
        "sampling": Sampling(repeat_penalty=5, presence_penalty=2, frequency_penalty=2),
    },
    "top-k": {"sampling": Sampling(temperature=1.5, top_k=3, seed=1)},
    "hot": {"sampling": Sampling(temperature=3, seed=1)},
    "logprobs": {"logprobs": 100, "score_prompt": True},
}


@pytest.fixture(scope="module")
def runners(skipping):
    """With the screen, and with the same bundle's whole head."""
    folder = skipping("llama-silu").bundle
    with pytest.MonkeyPatch.context() as patch:
        weights = Bundle.weights_for
        patch.setattr(Bundle, "weights_for", lambda b, kv: replace(weights(b, kv), screen=None))
        whole = Runner(folder, 1, 64, None, 4)
    return Runner(folder, 1, 64, None, 4), whole


def jobs_for(runner, grammar=None, **options):
    constraint = runner.constraint(grammar, None)
    return [Job(prompt=p, max_tokens=16, constraint=constraint, **options) for p in PROMPTS]


def tokens(runner, jobs):
    found = [[] for _ in jobs]
    for index, event in runner.run(jobs):
        if isinstance(event, Token):
            found[index].append((event.id, event.logprob, event.likeliest))
    return found


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_log_probabilities_are_the_whole_heads(runners, case):
    screened, whole = (tokens(each, jobs_for(each, **CASES[case])) for each in runners)
    assert screened == whole and sum(map(len, whole)) > 50


@pytest.mark.parametrize("case", ["grammar", "bans", "favours", "hot", "logprobs"])
def test_a_shortlist_that_ignored_the_request_would_show(runners, monkeypatch, case):
    monkeypatch.setattr(Generation, "ranking", lambda _: np.asarray)
    screened, whole = (tokens(each, jobs_for(each, **CASES[case])) for each in runners)
    assert screened != whole


def test_unlike_requests_in_one_batch_get_what_they_get_alone(runners):
    runner = runners[0]
    jobs = [jobs_for(runner, **options)[0] for options in CASES.values()]
    jobs.append(replace(jobs[0], sampling=Sampling(temperature=1, seed=3)))
    assert tokens(runner, jobs) == [tokens(runner, [job])[0] for job in jobs]


def test_a_grammar_that_fails_ends_only_its_own_text(runners):
    class Failing:
        steps = 0

        def copy(self):
            return self

        def advance(self, token):
            self.steps += 1

        def forced(self):
            return []

        def allowed(self):
            if self.steps == 2:
                raise RuntimeError("too complex")
            return np.arange(400) > 2

    scheduler, events = runners[0].scheduler, ([], [])
    job = Job(prompt=PROMPTS[0], max_tokens=8, sampling=Sampling(logit_bias={1: BANNED}))
    runners[0].submit(replace(job, constraint=Failing()), events[0].append)
    runners[0].submit(job, events[1].append)
    while scheduler.load:
        scheduler.step()
    assert [type(event) for event in events[0]] == [Token, Token, RuntimeError]
    assert isinstance(events[1][-1], Completion) and len(events[1][-1].token_ids) == 8


@pytest.mark.parametrize(("size", "count"), [(49_155, 256), (333, 40), (41, 40), (1000, 1)])
@pytest.mark.parametrize("allowed", [1, 0.01])
def test_a_shortlist_is_the_highest_values_that_are_allowed(size, count, allowed):
    rng = np.random.default_rng(size)
    values = np.where(rng.random(size) < allowed, rng.permutation(size), -np.inf).astype("f")
    best = [token for token in np.argsort(-values)[:count] if values[token] > -np.inf]
    assert shortlist(values, count).tolist() == sorted(best)
