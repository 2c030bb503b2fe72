"""What transformers' FFNs compute on a trace's samples."""

from contextlib import ExitStack

import numpy as np
import tiny
import torch
from hotcold.data.traces import read_samples


def given_to(modules, model, trace_folder):
    """For each module, its arguments as [tokens, values]; then each token's sample and position."""
    calls, samples = [[] for _ in modules], read_samples(trace_folder, "fit")
    with ExitStack() as hooks:
        for module, own in zip(modules, calls, strict=True):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x, o=own: o.append(x)))
        for sample in samples:
            tiny.reference_logits(model, sample.inputs, sample.source)
    joined = [
        [torch.cat([x.flatten(0, -2) for x in each]) for each in zip(*own, strict=True)]
        for own in calls
    ]
    places = [(n, p) for n, sample in enumerate(samples) for p in range(len(sample.inputs))]
    return joined, np.array(places)


def of_experts(experts, activate, x, chosen, weights):
    """[tokens, expert, row]"""
    gates, ups = torch.einsum("th,enh->ten", x, experts.gate_up_proj).chunk(2, -1)
    shares = x.new_zeros(len(x), len(experts.gate_up_proj)).scatter(1, chosen, weights)
    return (activate(gates) * ups * shares[..., None]).numpy()


def fewest_for(share, heat):
    """Counted one by one."""
    ordered = sorted(map(float, heat), reverse=True)
    return next(n for n in range(len(heat) + 1) if sum(ordered[:n]) >= share * sum(ordered))
