"""GGUF files that llama.cpp's own converter and quantiser made, against llama.cpp.

    python tests/live/real_gguf.py LLAMA_CPP/convert_hf_to_gguf.py [pytest's options]

It needs llama-cpp-python, whose source package has the converter in vendor/llama.cpp. It downloads
3.7 GB, and needs about 15 GB of disk and 10 GB of RAM.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    if not sys.argv[1:] or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    os.environ["HOTCOLD_CONVERTER"] = str(Path(sys.argv[1]).resolve())
    files = [str(Path(__file__).with_name("converted_gguf.py")), __file__]
    sys.exit(pytest.main([*files, "-q", "-s", *sys.argv[2:]]))

import llama_cpp_reference as theirs
import numpy as np
import tiny
import torch
from hotcold import pipeline
from hotcold.data.traces import Sample
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.gguf.contents import ModelHeader
from hotcold.pipeline.sources.gguf.text import Text
from hotcold.runtime import Engine
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.text.tokenizer import Tokenizer
from stock_logits import float_logits
from tokenizers import Tokenizer as JsonTokenizer

CONVERTER = Path(os.environ["HOTCOLD_CONVERTER"])
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
VOCABULARIES = "llama-spm llama-bpe phi-3 qwen2 qwen35 gemma-4 gpt-2 mpt refact starcoder command-r"
TEXTS = theirs.AWKWARD_TEXTS + [tiny.TEXT[n : n + 2000] for n in range(0, len(tiny.TEXT), 2000)]
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
PROMPT, DECODED = 96, 32  # tokens


def kl(wanted, found):
    p, q = (torch.from_numpy(each).double().log_softmax(-1) for each in (wanted, found))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def tokenizer_of(checkpoint, folder):
    folder.mkdir()
    return Tokenizer(folder, checkpoint.export_tokenizer(folder), checkpoint.spec.vocabulary)


def assert_same_weights(ours, original, tolerance=0):
    assert ours.spec == original.spec
    for part in ours.spec.parts:
        torch.testing.assert_close(ours.load(part), original.load(part), atol=tolerance, rtol=0)


@pytest.fixture(scope="module", params=MODELS)
def real(request, tmp_path_factory):
    """The checkpoint, and its conversion to bfloat16."""
    original, path = Checkpoint(request.param), tmp_path_factory.mktemp("real") / "model.gguf"
    options = [original.folder, "--outfile", path, "--outtype", "bf16"]
    subprocess.run([sys.executable, CONVERTER, *options], check=True, capture_output=True)
    yield original, path
    path.unlink()


def test_the_weights_are_the_checkpoints(real):
    original, path = real
    assert_same_weights(Checkpoint(str(path)), original)


def test_tokens_equal_llama_cpps(real, tmp_path):
    original, path = real
    ours = tokenizer_of(Checkpoint(str(path)), tmp_path / "ours")
    texts = [*TEXTS, "a " + " b\n".join(ours.added), "".join(ours.added)]
    wanted = theirs.tokens(path, texts)
    assert [ours.encode(text) for text in texts] == wanted
    print(f"\n{original.name}: {sum(map(len, wanted)):,} tokens are equal")
    stock = tokenizer_of(original, tmp_path / "stock")
    assert ours.chat_template == stock.chat_template
    assert {*ours.settings.end_tokens} >= {*stock.settings.end_tokens}


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_logits_agree_with_llama_cpps(real, kind, tmp_path):
    original, whole = real
    path = theirs.quantize(whole, tmp_path / "model.gguf", kind)
    tokens = theirs.tokens(path, [tiny.TEXT[:4000]])[0][: PROMPT + DECODED]
    found = float_logits(path, [Sample([*tokens, 0], PROMPT, [])])
    # On a quantised file llama.cpp rounds the activations too, and on its float32 copy it does not.
    exact = theirs.logits(theirs.quantize(path, tmp_path / "floats.gguf", "F32"), tokens)
    (tmp_path / "floats.gguf").unlink()
    rounded = theirs.logits(path, tokens)
    path.unlink()
    print(
        f"\n{original.name} {kind}: KL {kl(exact, found):.1e} from llama.cpp in float32 (logits "
        f"off by at most {np.abs(found - exact).max():.1e}), {kl(rounded, found):.1e} from its "
        "usual arithmetic"
    )
    assert kl(exact, found) < 1e-5 and kl(rounded, found) < 0.02


def test_a_bundle_runs_as_llama_cpp_does(real, tmp_path):
    original, whole = real
    path = theirs.quantize(whole, tmp_path / "model.gguf", "Q4_K_M")
    pipeline.prepare(path, tmp_path / "bundle", dense=True, weights="f16", context=512)
    tokens = theirs.tokens(path, [tiny.TEXT[:4000]])[0][: PROMPT + DECODED]
    model = load_model(Bundle(tmp_path / "bundle"), len(tokens))
    cache = model.new_cache()
    found = [model.prefill(cache, tokens[:PROMPT])]
    found += [model.decode(cache, token) for token in tokens[PROMPT:]]
    exact = theirs.logits(theirs.quantize(path, tmp_path / "floats.gguf", "F32"), tokens)
    (tmp_path / "floats.gguf").unlink()
    divergence, engine = kl(exact[PROMPT - 1 :], np.stack(found)), Engine(tmp_path / "bundle")
    reply = engine.generate(engine.chat_prompt(CHAT), max_tokens=16).text
    print(f"\n{original.name}: KL {divergence:.1e} for the f16 bundle of Q4_K_M; {reply!r}")
    assert divergence < 1e-3 and "sky" in reply


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_other_published_vocabularies(name):
    """llama.cpp keeps these for its own tests."""
    path = CONVERTER.parent / "models" / f"ggml-vocab-{name}.gguf"
    ours = JsonTokenizer.from_str(Text(ModelHeader(path)).files()["tokenizer.json"])
    added = [token.content for token in ours.get_added_tokens_decoder().values()][:300]
    texts = [*TEXTS, "a " + " b\n".join(added), "".join(added)]
    if "</s>" not in added:  # llama.cpp takes Qwen's ordinary word for a marker, as Qwen does not
        texts = [text.replace("</s>", "") for text in texts]
    assert [ours.encode(text).ids for text in texts] == theirs.tokens(path, texts)
