"""Published models against transformers: `make test-granite` and `make test-smollm3`.

The first downloads 3.4 GB and needs about 10 GB of RAM, and the second 6.2 GB and 20 GB.
"""

import numpy as np
import pytest
import tiny
import torch
import transformers
from hotcold import pipeline
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import Engine
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model

MODELS = ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"]
MODELS += ["HuggingFaceTB/SmolLM3-3B"]
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
PROMPT, DECODED, REPLY = 224, 64, 24  # tokens; the prompt is longer than one chunk


@pytest.fixture(scope="module", params=MODELS)
def published(request, tmp_path_factory):
    """Its dense f16 bundle, and transformers' float32 model and tokenizer."""
    output = tmp_path_factory.mktemp("published") / "bundle"
    pipeline.prepare(request.param, output, dense=True, weights="f16", context=512)
    folder = Checkpoint(request.param).folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return output, model, transformers.AutoTokenizer.from_pretrained(folder)


def test_logits_match_transformers(published):
    bundle, theirs, tokenizer = published
    tokens = tokenizer.encode(tiny.TEXT[:4000])[: PROMPT + DECODED]
    model = load_model(Bundle(bundle), len(tokens))
    cache = model.new_cache()
    logits = [model.prefill(cache, tokens[:PROMPT])]
    logits += [model.decode(cache, token) for token in tokens[PROMPT:]]
    found, wanted = np.stack(logits), tiny.reference_logits(theirs, tokens)[PROMPT - 1 :]
    p, q = (torch.from_numpy(each).double().log_softmax(-1) for each in (wanted, found))
    kl, agreement = (p.exp() * (p - q)).sum(-1), (found.argmax(1) == wanted.argmax(1)).mean()
    print(
        f"\nKL {kl.mean():.1e} (at most {kl.max():.1e}), top-1 agreement {agreement:.1%}, logits "
        f"off by at most {np.abs(found - wanted).max():.3f} with a spread of {wanted.std():.1f}"
    )
    assert kl.mean() < 1e-4 and agreement == 1


def test_a_greedy_reply_matches_transformers(published):
    bundle, theirs, tokenizer = published
    engine = Engine(bundle)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert engine.chat_prompt(CHAT) == prompt
    wanted = theirs.generate(torch.tensor([prompt]), max_new_tokens=REPLY, do_sample=False)
    assert engine.generate(prompt, max_tokens=REPLY).token_ids == wanted[0, len(prompt) :].tolist()
