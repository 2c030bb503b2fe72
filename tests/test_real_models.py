"""Small real models from the hub."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from constrained import PROSE, Writer
from hotcold import pipeline
from hotcold.pipeline.calibration.samples import Author
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import Engine
from hotcold.runtime.text.tokenizer import Tokenizer
from random_blocks import THOROUGH

T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def greedy(auto, folder, tokens, count):
    model = auto.from_pretrained(folder, dtype=torch.float32)
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0].tolist()


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("t5") / "bundle", 2000 if THOROUGH else 800
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hotcold.pipeline.estimates._TESTED_OUTPUTS", tokens // 3)
        return pipeline.prepare(T5, folder, tokens=tokens, weights="f16")


@pytest.mark.parametrize(
    "prompt",
    [
        "translate English to German: The house is wonderful, and the garden is full of roses.",
        "translate English to French: We would like two tickets for the evening train.",
    ],
)
def test_t5_greedy_text_matches_transformers(t5, prompt):
    folder = Checkpoint(T5).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = greedy(transformers.AutoModelForSeq2SeqLM, folder, tokenizer(prompt).input_ids, 40)
    completion = Engine(t5.bundle).generate(prompt, max_tokens=40, dense=True)
    assert completion.token_ids == wanted[1:]
    assert completion.text == tokenizer.decode(wanted, skip_special_tokens=True)


def test_t5_translates_from_a_fraction_of_its_ffn(t5, texts):
    completion = Engine(t5.bundle).generate("translate English to German: The house is wonderful.")
    assert completion.text == "Das Haus ist wunderbar."
    result = pipeline.evaluate(t5.bundle, texts[1], tokens=512 if THOROUGH else 128)
    assert result.kl < 0.03
    assert result.ffn_bytes_share < (0.3 if THOROUGH else 0.35)


def test_t5_keeps_the_spaces_that_a_grammar_forces(t5):
    grammar = 'root ::= "Il dit:  " ("oui" | "non") " ."'
    completion = Engine(t5.bundle).generate("translate English to French: yes", grammar=grammar)
    assert completion.text == "Il dit:  oui ."


def test_distilgpt2_logits_match_transformers(tmp_path):
    checkpoint = Checkpoint("distilbert/distilgpt2")
    settings = checkpoint.export_tokenizer(tmp_path)
    tokens = Tokenizer(tmp_path, settings, 50257).encode(tiny.TEXT[:600])
    assert tokens == transformers.AutoTokenizer.from_pretrained(checkpoint.folder).encode(
        tiny.TEXT[:600]
    )
    model = dense_model(checkpoint, "f16", tmp_path, len(tokens))
    cache = model.new_cache()
    logits = [model.prefill(cache, tokens[:-5]), *(model.decode(cache, t) for t in tokens[-5:])]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder)
    wanted = torch.from_numpy(tiny.reference_logits(theirs, tokens)[-6:]).log_softmax(-1)
    found = torch.from_numpy(np.stack(logits)).log_softmax(-1)
    assert (wanted.exp() * (wanted - found)).sum(-1).max() < 1e-4


def test_smollm2_keeps_spaces_together_before_a_digit(tmp_path):
    checkpoint = Checkpoint(SMOL)
    settings = checkpoint.export_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, settings, checkpoint.spec.vocabulary)
    assert tokenizer.encode("x =  5") == [104, 446, 256, 37]


def test_nested_free_text_goes_on_with_smollm2s_vocabulary(tmp_path):
    checkpoint = Checkpoint(SMOL)
    settings = checkpoint.export_tokenizer(tmp_path)
    writer = Writer(Tokenizer(tmp_path, settings, checkpoint.spec.vocabulary))
    constraint = writer.compile('root ::= "<p>" (text | root)* "</p>"\ntext ::= [^<]+')
    assert writer.can_write(constraint, f"<p>{PROSE * 4}<p>{PROSE * 4}</p>{PROSE}</p>")
    assert not writer.can_write(constraint, f"<p>{PROSE}<p></p>")


def test_smollm2_greedy_text_matches_transformers(tmp_path):
    checkpoint, chat = Checkpoint(SMOL), [{"role": "user", "content": "Why is the sky blue?"}]
    settings = checkpoint.export_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, settings, checkpoint.spec.vocabulary)
    prompt = tokenizer.encode_chat(chat, add_generation_prompt=True)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    assert prompt == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    context = len(prompt) + 39
    ours = Author(dense_model(checkpoint, "f16", tmp_path, context), tokenizer, context)
    wanted = greedy(transformers.AutoModelForCausalLM, checkpoint.folder, prompt, 40)
    assert ours.continue_(prompt, []) == wanted
