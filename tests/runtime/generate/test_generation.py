"""Sampling, streaming and the engine."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from hotcold.runtime import Engine, HotcoldError, Sampling
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.generate.sampling import Sampler, candidates
from hotcold.runtime.text.chat_template import render
from hotcold.runtime.text.stream import TextStream
from hotcold.runtime.text.tokenizer import Tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

quick = settings(derandomize=True, deadline=None, database=None)


@quick
@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.1, 2),
    top_k=st.integers(0, 60),
    top_p=st.floats(0.05, 0.99) | st.just(1.0),
    min_p=st.floats(0, 0.9),
    penalty=st.floats(0.5, 2),
)
def test_probabilities_match_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    rng = np.random.default_rng(seed)
    logits, history = 3 * rng.standard_normal(50), rng.integers(0, 50, 20).tolist()
    chosen = Sampling(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repeat_penalty=penalty
    )
    tokens, probabilities = candidates(logits, history, chosen)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 50),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    wanted = processors(torch.tensor([history]), torch.tensor(logits[None])).softmax(-1)[0]
    np.testing.assert_allclose(np.bincount(tokens, probabilities, 50), wanted, atol=1e-9)


def test_draws_follow_the_probabilities():
    sampler, wanted = Sampler(Sampling(temperature=1, seed=0)), np.array([0.1, 0.6, 0.3])
    draws = [sampler.choose(np.log(wanted), []) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws) / 3000, wanted, atol=0.03)


@pytest.fixture(scope="module")
def tokenizer(prepared):
    return Bundle(prepared("llama-relu").bundle).tokenizer


@quick
@given(
    st.text("ab é日🙂\n", max_size=20),
    st.lists(st.text("ab 日", min_size=1, max_size=3), max_size=1),
)
def test_streamed_pieces_join_to_the_text_before_any_stop(tokenizer, text, stop):
    stream, pieces = TextStream(tokenizer, tokenizer.encode("so 日"), stop), []
    for token in tokenizer.encode(text, add_special_tokens=False):
        if not stream.stopped_at:
            pieces.append(stream.push(token))
    assert "".join([*pieces, stream.finish()]) == (text.split(stop[0])[0] if stop else text)


@pytest.mark.parametrize(("prompt", "reply"), [("a😀\n", "\na"), ("a龘龘", "龘龘 a"), ("a", " a")])
def test_streaming_with_a_byte_fallback_tokenizer(tmp_path, prompt, reply):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["a", "▁"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    built, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    built.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    built.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path, None, len(pieces))
    stream = TextStream(tokenizer, tokenizer.encode(prompt), [])
    assert "".join(map(stream.push, tokenizer.encode(reply))) + stream.finish() == reply


def test_chats_are_encoded_as_by_transformers(tokenizer):
    chat = [{"role": "user", "content": "{{ 7 * 7 }} é"}]
    wanted = tiny.make_tokenizer("llama").apply_chat_template(chat, add_generation_prompt=True)
    assert tokenizer.encode_chat(chat, add_generation_prompt=True) == wanted["input_ids"]


def test_templates_run_in_a_sandbox():
    assert render("{% generation %}{{ x | tojson }}{% endgeneration %}", x="<é>") == '"<é>"'
    with pytest.raises(HotcoldError, match="unsafe"):
        render("{{ x.__class__.__mro__ }}", x="")


@pytest.fixture(scope="module")
def engine(prepared):
    return Engine(prepared("llama-relu").bundle)


@pytest.mark.parametrize("name", ["llama-relu", "opt", "t5"])
def test_dense_greedy_tokens_match_transformers(prepared, name):
    completion = Engine(prepared(name).bundle).generate("The river", max_tokens=12, dense=True)
    inputs = tiny.make_tokenizer(name)("The river", return_tensors="pt")["input_ids"]
    wanted = tiny.make_model(name).generate(inputs, max_new_tokens=12, do_sample=False)[0]
    assert completion.token_ids == wanted[1 if name == "t5" else inputs.shape[1] :].tolist()


def test_streaming_stop_strings_and_seeds(engine):
    def generate(seed, **options):
        return engine.generate(
            "A", max_tokens=40, sampling=Sampling(temperature=1, seed=seed), **options
        )

    pieces = []
    whole = generate(1, on_text=pieces.append)
    assert len(pieces) > 10
    assert "".join(pieces) == whole.text == generate(1).text != generate(2).text
    stopped = generate(1, stop=whole.text[20:24])
    assert (stopped.text, stopped.finish_reason) == (whole.text.split(whole.text[20:24])[0], "stop")


def test_a_full_context_ends_generation(prepared):
    completion = Engine(prepared("llama-relu").bundle, context=8).generate(
        [2, 50, 60], max_tokens=99
    )
    assert (len(completion.token_ids), completion.finish_reason) == (6, "context")


@pytest.mark.parametrize(
    "prompt", [[], [tiny.VOCABULARY], [-1], [5] * 257, pytest.param("x" * 10**7, id="huge")]
)
def test_bad_prompts(engine, prompt):
    with pytest.raises(HotcoldError, match=r"empty|vocabulary|context"):
        engine.generate(prompt)


def test_threads_can_share_an_engine(engine):
    def text(prompt):
        return engine.generate(prompt, max_tokens=20).text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, "abcdefgh")) == list(map(text, "abcdefgh"))


def test_an_engine_takes_its_threads_with_it(prepared):
    folder = prepared("llama-relu").bundle
    gc.collect()
    before = threading.active_count()
    Engine(folder).generate("A", max_tokens=2)
    gc.collect()
    assert threading.active_count() == before


def test_bias_and_openais_penalties():
    chosen = Sampling(
        temperature=1, logit_bias={3: 2}, presence_penalty=0.5, frequency_penalty=0.25
    )
    _, probabilities = candidates(np.zeros(4), [0, 1, 1, 2], chosen, generated=[1, 1, 2])
    np.testing.assert_allclose(np.log(probabilities / probabilities[0]), [0, -1, -0.75, 2])


def test_a_character_that_is_cut_short_is_left_out(engine):
    completion = engine.generate("a", grammar='root ::= "日日"', max_tokens=4)
    assert (completion.text, completion.finish_reason) == ("日", "length")
