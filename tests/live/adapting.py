"""Bytes from the slow tier, fixed and adaptive: `make bench-adapt BUNDLE=...`, for a mixture.

RAM holds a quarter of each layer's experts. The model answers each question from a fresh start, and
the disk tier decodes that answer with and without adapting. Two more figures come from replaying
the same routings: the policy paying for each copy, as VRAM does, and the best possible policy.
"""

import sys

import numpy as np
from hotcold.runtime.backends.disk.backend import DiskBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.generate.sampling import Sampler, Sampling
from hotcold.runtime.jit.target import choose_threads
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.model.forward import Model
from hotcold.runtime.placement.hot_set import HotSet
from hotcold.runtime.system.disk_speed import disk_speed
from hotcold.runtime.text.chat_format import ChatFormat
from hotcold.solver.cost import Choice, Cut
from hotcold.solver.spill import Spill
from msgspec.structs import replace

TOKENS, CONTEXT, ROOM = 400, 512, 0.25
QUESTIONS = {
    "English chat": "I am moving to a new city for work. Advise me at length on settling in.",
    "English prose": "Write a long encyclopedia article on the history of lighthouses.",
    "Python": "Write a Python module with an LRU cache class, a trie and a heap. Only code.",
    "C": "Write a hash table in C with insert, find, delete and resize. Only code.",
    "German": "Erzähle mir auf Deutsch ausführlich, wie die Eisenbahn nach Deutschland kam.",
    "Chinese": "请写一篇长文介绍中国茶文化的历史。",
}


def answer(bundle, placement, prompt, adapt):
    """Its tokens, the traffic, and each layer's routed experts for the prompt and the answer."""
    backend = DiskBackend(bundle, placement, choose_threads(None), adapt)
    model, routed = Model(bundle.weights, backend), [[] for _ in bundle.spec.ffns]

    def note(operation, batch):
        operation.run(batch)
        if operation.kind == "router":
            routed[operation.index].append(operation.ffn.routing(batch) > 0)

    cache, sampler, tokens = model.new_cache(), Sampler(Sampling(temperature=0.7, seed=0)), []
    logits = model.forward(Batch.prefill(cache, prompt), note)[0]
    while len(tokens) < TOKENS:
        tokens.append(sampler.choose(logits, tokens))
        if tokens[-1] in bundle.tokenizer.settings.end_tokens:
            break
        logits = model.decode(cache, tokens[-1], intercept=note)
    return tokens, backend.tier.traffic, [np.concatenate(rows) for rows in routed]


def paying_for_copies(frequencies, held, expert_of, prompt, routed):
    policy, cost = HotSet(frequencies, held, 1, expert_of), 0
    policy.observe(prompt)
    for row in routed:
        entering, leaving = policy.proposals()
        policy.swap(entering, leaving)
        cost += len(entering) + np.count_nonzero(row[expert_of] & ~policy.held)
        policy.observe(row[None])
    return cost


def clairvoyant(room, needed):
    """Belady's rule: keep what is needed soonest. It may start with any units, and swaps freely."""
    next_use = np.full((len(needed) + 1, needed.shape[1]), len(needed))
    for token in reversed(range(len(needed))):
        next_use[token] = np.where(needed[token], token, next_use[token + 1])
    at_hand, misses = np.ones(needed.shape[1], bool), 0
    for row, soonest in zip(needed, next_use, strict=False):
        held = np.argsort(np.argsort(np.where(at_hand, soonest, len(needed) + 1))) < room
        misses, at_hand = misses + np.count_nonzero(row & ~held), held | row
    return misses


def replayed(bundle, routings, prompt_tokens):
    """How many times fewer bytes than the fixed placement, with paid copies and at best."""
    totals = np.zeros(3)
    for ffn, shares, routed in zip(
        bundle.weights.ffns, bundle.layout.selected, routings, strict=True
    ):
        run = ffn.spec.expert_run
        expert_of, (prompt, routed) = ffn.router.expert_of[::run], np.split(routed, [prompt_tokens])
        held, needed = np.arange(len(expert_of)) < ROOM * len(expert_of), routed[:, expert_of]
        paid = paying_for_copies(shares[::run], held, expert_of, prompt, routed)
        units = np.count_nonzero(needed & ~held), paid, clairvoyant(held.sum(), needed)
        totals += np.array(units) * ffn.bytes_read(run, run, run)
    return totals[0] / totals[1:]


def main(folder):
    bundle = Bundle(folder)
    if not bundle.spec.ffns or not all(ffn.experts for ffn in bundle.spec.ffns):
        sys.exit("This needs a model with experts in every FFN.")
    choices = [
        Choice(
            False, Cut(0, 0), spill=Spill(int((1 - ROOM) * ffn.neurons), True, run=ffn.expert_run)
        )
        if (ffn := layer.ffn)
        else Choice(False)
        for layer in bundle.spec.decoder
    ]
    hardware = replace(bundle.placement.hardware, disk=disk_speed())
    choices.append(Choice(False))
    placement = replace(bundle.placement, context=CONTEXT, choices=choices, hardware=hardware)
    chat, rows = ChatFormat(bundle.tokenizer, None, {}, False), []
    for kind, question in QUESTIONS.items():
        prompt = chat.prompt([{"role": "user", "content": question}], CONTEXT)
        tokens, fixed, routings = answer(bundle, placement, prompt, adapt=False)
        same_tokens, adaptive, _ = answer(bundle, placement, prompt, adapt=True)
        if tokens != same_tokens:
            sys.exit(f"Adapting changed the tokens of the answer in {kind}.")
        gains = fixed.slow_bytes / adaptive.slow_bytes, fixed.missed_bytes / adaptive.missed_bytes
        paid, best = replayed(bundle, routings, len(prompt))
        sizes = (f"{each.slow_bytes / len(tokens) / 1e6:.1f}" for each in (fixed, adaptive))
        hits = f"{fixed.hit_rate:.0%} to {adaptive.hit_rate:.0%}"
        rows.append(
            [kind, str(len(tokens)), *sizes, hits, *map("{:.2f}x".format, (*gains, best, paid))]
        )
    headings = ["Text", "Tokens", "Fixed, MB", "Adaptive, MB", "Hit rate", "Fewer bytes"]
    headings += ["Fewer misses", "Best possible", "With paid copies"]
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
