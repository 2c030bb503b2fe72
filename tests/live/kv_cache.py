"""The 8-bit KV cache beside float16, deep in a text: `make bench-kv BUNDLE=... DATA=text.txt`.

Both run densely on the CPU, and take turns to decode the same tokens after the same prompt. It also
times a further prompt at that depth.
"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from hotcold.runtime import Devices
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.loading.building import load

DEPTH, ROUNDS, TOKENS = 4096, 16, 16
PROMPT = 512


def main(folder, text):
    bundle, length = Bundle(folder), DEPTH + PROMPT
    tokens = bundle.tokenizer.encode(Path(text).read_text("utf-8")[: 20 * length])[:length]
    runs = {}
    for kv in ("f16", "q8_0"):
        model = load(bundle, length, None, Devices(device="cpu", kv=kv)).model
        model.prefill(cache := model.new_cache(), tokens[:DEPTH])
        runs[kv] = model, cache, [], []
    for first in range(DEPTH, DEPTH + ROUNDS * TOKENS, TOKENS):
        for model, cache, logits, speeds in runs.values():
            start = time.perf_counter()
            logits += [model.decode(cache, t, dense=True) for t in tokens[first : first + TOKENS]]
            speeds.append(TOKENS / (time.perf_counter() - start))
    (*_, exact, slow), (*_, rounded, fast) = runs.values()
    p, q = (torch.from_numpy(np.array(each)).double().log_softmax(-1) for each in (exact, rounded))
    ratios = [ours / theirs for ours, theirs in zip(fast, slow, strict=True)]
    kl = (p.exp() * (p - q)).sum(1).mean()
    print(
        f"f16 {median(slow):.1f} tokens/s, q8_0 {median(fast):.1f}: {median(ratios):.2f} times "
        f"({min(ratios):.2f}-{max(ratios):.2f}). KL between them {kl:.5f}."
    )
    model, cache, *_ = runs["f16"]
    cache.truncate(DEPTH)
    start = time.perf_counter()
    model.prefill(cache, tokens[DEPTH:])
    print(f"A prompt of {PROMPT} there: {PROMPT / (time.perf_counter() - start):.1f} tokens/s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
