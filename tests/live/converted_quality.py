"""What `finetune` lost, for docs/finetuning.md. Only stock transformers runs the two models.

Usage: python tests/live/converted_quality.py ORIGINAL CONVERTED TEXT...

A TEXT is plain, or JSON Lines of chats with `messages`. CONVERTED is a plain ReLU model with
Llama's layout and no experts. Every position is scored, in windows that are spread over the text.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import fmean

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def windows_of(path, tokenizer, most):
    text = path.read_text("utf-8")
    if path.suffix == ".jsonl":
        chats = [json.loads(line)["messages"] for line in text.split("\n") if line]
        text = "".join(tokenizer.apply_chat_template(chats, tokenize=False))
    windows = torch.tensor(tokenizer(text).input_ids).unfold(0, WINDOW, WINDOW)
    return windows[:: math.ceil(len(windows) / most)]


@torch.no_grad()
def score(original, converted, window):
    zeros = []

    def count_zeros(_, inputs):
        zeros.append((inputs[0] == 0).float().mean().item())

    downs = (layer.mlp.down_proj for layer in converted.model.layers)
    hooks = [down.register_forward_pre_hook(count_zeros) for down in downs]
    old, new = (m(window[None]).logits[0, :-1].log_softmax(-1) for m in (original, converted))
    for hook in hooks:
        hook.remove()
    return (
        fmean(zeros),
        functional.nll_loss(new, window[1:]).item(),
        functional.nll_loss(old, window[1:]).item(),
        functional.kl_div(new, old, reduction="batchmean", log_target=True).item(),
        (new.argmax(1) == old.argmax(1)).float().mean().item(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("converted")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--windows", type=int, default=100, help="the most from each text")
    given = parser.parse_args()
    names = given.original, given.converted
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
    tokenizer = AutoTokenizer.from_pretrained(given.converted)
    for path in given.texts:
        scores = [score(*models, window) for window in windows_of(path, tokenizer, given.windows)]
        zeros, loss, original_loss, kl, same = map(fmean, zip(*scores, strict=True))
        print(
            f"{path.name}, {len(scores)} windows: {zeros:.1%} zeros, "
            f"perplexity {math.exp(loss):.2f} against {math.exp(original_loss):.2f}, "
            f"KL {kl:.2f}, {same:.0%} the same top token",
            flush=True,
        )


if __name__ == "__main__":
    main()
