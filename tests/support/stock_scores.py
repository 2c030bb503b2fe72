"""What `finetune` reports, worked out by transformers alone from the checkpoint that it saved."""

import re
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from hotcold.pipeline.finetuning import phases
from transformers import AutoModelForCausalLM

_DOWNS = ("down_proj", "fc2", "dense_4h_to_h", "mlp.c_proj", "output_linear")


@contextmanager
def held_out_windows():
    """Fills with the tokens that a conversion inside it is scored on, by source."""
    cut, windows = phases.cut_text, {}

    def cut_and_note(*arguments):
        text = cut(*arguments)
        windows.update(text.held_out)
        return text

    with patch.object(phases, "cut_text", cut_and_note):
        yield windows


def _note_routed(zeros, experts, inputs):
    x, chosen, _ = inputs
    gates, ups = (x @ experts.gate_up_proj.mT).chunk(2, -1)  # for every expert and token
    activations = (experts.act_fn(gates) * ups)[chosen, torch.arange(len(x))[:, None]]
    zeros.append(activations.flatten() == 0)


def load_stock(folder):
    """Its grouped products refuse experts as narrow as the tiny models'."""
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return model.requires_grad_(False)


def stock_scores(folder, source, windows, change=lambda model: None):
    model, original = load_stock(folder), load_stock(source)
    change(model)
    tokens, zeros = windows.long(), defaultdict(list)
    for name, module in model.named_modules():
        layer = zeros[match[0]] if (match := re.search(r"\.\d+\.", name)) else None
        if name.endswith(_DOWNS):
            module.register_forward_pre_hook(lambda _, x, at=layer: at.append(x[0].flatten() == 0))
        elif name.endswith(".experts"):
            module.register_forward_pre_hook(partial(_note_routed, layer))
    ours, theirs = (side(tokens, labels=tokens) for side in (model, original))
    q, p = (side.logits[:, :-1].log_softmax(-1) for side in (ours, theirs))
    return {
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
        "sparsity": fmean(torch.cat(layer).float().mean().item() for layer in zeros.values()),
        "perplexity": ours.loss.exp().item(),
        "original_perplexity": theirs.loss.exp().item(),
    }


def assert_reports(record, scores):
    (reported,) = record.held_out
    for name, wanted in scores.items():
        # The KL is a small difference, which bfloat16's noise moves by up to 4%.
        tolerance = 2e-4 if record.precision == "float32" else 0.1 if name == "kl" else 0.02
        assert getattr(reported, name) == pytest.approx(wanted, rel=tolerance), name
