"""Running prompts with a prompt cache, and without any to compare."""

import numpy as np
from hotcold.runtime import Sampling
from hotcold.runtime.generate.generation import Completion, Job, Token
from hotcold.runtime.generate.prompt_caching import PromptCaching
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.generate.sampling import BANNED

CONTEXT = 1024
# The windows are 21 long, so their rings go round every 212 tokens.
KINDS = {"attention": "olmo-2", "window": "gemma-4-e2b", "recurrent": "qwen3.5"}


def tokens(seed, count):
    """None of them special."""
    return [3 + int(n) for n in np.random.RandomState(seed).randint(0, 250, count)]


def start(bundle, folder=None, disk=2**30, ram=None, **options):
    return Runner(bundle, threads=1, prompt_cache=PromptCaching(folder, disk, ram), **options)


def job(prompt, max_tokens=4):
    sampling = Sampling(logit_bias={1: BANNED})
    return Job(prompt=prompt, max_tokens=max_tokens, sampling=sampling, logprobs=0)


def run(runner, *prompts):
    """For each prompt, its tokens with their scores; and for each, how many were cached."""
    found, cached = [[] for _ in prompts], {}
    for index, event in runner.run(map(job, prompts)):
        found[index] += [(event.id, event.logprob)] if isinstance(event, Token) else []
        cached |= {index: event.cached_tokens} if isinstance(event, Completion) else {}
    return found, [cached[index] for index in range(len(prompts))]


def afresh(bundle, **options):
    """Gives a function from prompts to what they get when nothing is reused."""
    runner = start(bundle, ram=0, **options)

    def answer(*prompts):
        found, cached = run(runner, *(one for prompt in prompts for one in ([0], prompt)))
        assert not any(cached)
        return found[1::2]

    return answer


def entries(folder):
    """The shortest prefix's first."""
    return sorted(folder.glob("*/*-*.v1"), key=lambda path: int(path.name.partition("-")[0]))
