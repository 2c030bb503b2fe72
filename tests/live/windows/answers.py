"""What a bundle computes. Linux writes it down, and Windows must then compute the same."""

import numpy as np
from hotcold.runtime import Devices, Engine, Sampling
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model

PROMPT = "The naïve cat sat in Łódź, and"
_STORED = ("released/bundles/experts", "shortcuts/bundle")


def compared(home):
    stored = [home / "checkout/tests/fixtures" / name for name in _STORED]
    return [*sorted(home.glob("bundles/*")), *stored, *sorted(home.glob("given/*"))]


def compute(folder):
    bundle = Bundle(folder)
    model = load_model(bundle, context := min(128, bundle.spec.max_context), threads=2)
    tokens = np.random.default_rng(0).integers(3, bundle.spec.vocabulary, 40).tolist()
    model.start(cache := model.new_cache(), tokens[::-1])
    logits = [model.prefill(cache, tokens[:-4]).copy()]
    logits += [model.decode(cache, token).copy() for token in tokens[-4:]]
    engine = Engine(folder, threads=2, context=context, devices=Devices(device="cpu"))
    greedy, sampled = (
        engine.generate(PROMPT, max_tokens=16, sampling=sampling).token_ids
        for sampling in (Sampling(temperature=0), Sampling(temperature=1, seed=1))
    )
    prompt = bundle.tokenizer.encode(PROMPT)
    return {"logits": np.array(logits), "prompt": prompt, "greedy": greedy, "sampled": sampled}


def record(home, folder):
    np.savez(_file(home, folder), **compute(folder))


def recorded(home, folder):
    with np.load(_file(home, folder)) as arrays:
        return dict(arrays)


def _file(home, folder):
    return home / "checkout" / f"{folder.parent.name}-{folder.name}.npz"
