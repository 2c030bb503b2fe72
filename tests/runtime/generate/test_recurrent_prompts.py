"""A recurrent state cannot be rewound, so only a prompt that passes its snapshot can reuse it."""

import current
import numpy as np
import pytest
from hotcold import pipeline
from hotcold.runtime import Sampling
from hotcold.runtime.generate.generation import Completion, Job, Token
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import BANNED
from hotcold.runtime.generate.scheduler import TAIL

TEXT = np.random.default_rng(0).integers(3, 333, 240).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("recurrent")
    pipeline.prepare(current.save_checkpoint("qwen3.5", root / "model"), root / "b", dense=True)
    return root / "b"


def run(runner, *prompts):
    """For each prompt, its tokens with their scores, and how many were cached."""
    sampling, found = Sampling(logit_bias={1: BANNED}), [[] for _ in prompts]
    jobs = [Job(prompt=p, max_tokens=4, sampling=sampling, logprobs=0) for p in prompts]
    cached = {}
    for index, event in runner.run(jobs):
        found[index] += [(event.id, event.logprob)] if isinstance(event, Token) else []
        cached |= {index: event.cached_tokens} if isinstance(event, Completion) else {}
    return found, [cached[index] for index in range(len(prompts))]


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
def test_what_is_reused_changes_no_answer(folder, second, cached):
    runner = Runner(folder)
    run(runner, TEXT[:100])
    assert run(runner, second) == (run(Runner(folder), second)[0], [cached])


def test_nor_does_the_batch(folder):
    prompts = [TEXT[:length] for length in (5, 9, 60, 60, 64, 200, 9, 61)]
    alone = [run(Runner(folder), prompt)[0][0] for prompt in prompts]
    assert run(Runner(folder, slots=3), *prompts)[0] == alone
