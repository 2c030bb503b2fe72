"""An export in PowerInfer itself, beside transformers with the same predictors applied.

Usage: PYTHONPATH=tests/support python tests/live/real_powerinfer.py MODEL EXPORT PROGRAMS TEXT

MODEL is a ReLU checkpoint's folder, and EXPORT its export at f16. PROGRAMS is a folder with
PowerInfer's `main` and `perplexity`. transformers gets PowerInfer's tokens.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers
from exportable import masked_logits, read_predictors

WINDOW, WINDOWS, REPLY = 512, 8, 32
PROMPTS = "Once upon a time", "The capital of France is", "To make bread, you first"


def logged(program, export, *options):
    """The tokens and the perplexity in the log of one run."""
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "-m", next(export.glob("*.gguf")), "-t", 1, "--logdir", folder]
        command += options
        subprocess.run([*map(str, command)], cwd=folder, check=True, capture_output=True)
        log = next(Path(folder).glob("*.yml")).read_text()
    found = re.findall(r"^(\w+_tokens|ppl_value): ([\d.]+|\[.*\])$", log, re.MULTILINE)
    return {key: json.loads(value) for key, value in found}


def perplexity(logits_of, tokens):
    """Of each window's second half."""
    losses, half = [], WINDOW // 2
    for window in np.reshape(tokens[: WINDOW * WINDOWS], (WINDOWS, WINDOW)).tolist():
        logits, wanted = torch.tensor(logits_of(window)[half:-1]), torch.tensor(window[half + 1 :])
        losses.append(torch.nn.functional.cross_entropy(logits, wanted))
    return torch.stack(losses).mean().exp().item()


def main(checkpoint, export, programs, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    predictors = read_predictors(export / "predictors")

    def sparse(tokens):
        return masked_logits(model, tokens, predictors)[0]

    words = text.read_text(encoding="utf-8").encode("ascii", "ignore").decode().split()
    options = "-c", WINDOW, "--chunks", WINDOWS, "-p", " ".join(words[: WINDOW * WINDOWS])
    theirs = logged(programs / "perplexity", export, *options)
    ours = perplexity(sparse, theirs["prompt_tokens"])
    dense = perplexity(partial(tiny.reference_logits, model), theirs["prompt_tokens"])
    print(f"PowerInfer {theirs['ppl_value']:.3f}, transformers {ours:.3f}, dense {dense:.3f}")
    assert abs(theirs["ppl_value"] / ours - 1) < 1e-3

    for prompt in PROMPTS:
        options = "-p", prompt, "-n", REPLY, "--temp", 0, "--repeat-penalty", 1
        theirs = logged(programs / "main", export, *options)
        given, reply = theirs["prompt_tokens"], theirs["output_tokens"]
        greedy = sparse(given + reply).argmax(-1)[len(given) - 1 : -1].tolist()
        print(f"{prompt!r}: {len(reply)} greedy tokens, equal: {greedy == reply}")
        assert reply and greedy == reply


if __name__ == "__main__":
    main(*(Path(each).resolve() for each in sys.argv[1:]))
