"""Lists of prompts, the model's sampling settings, and long texts."""

import json
import random
import shutil
from functools import partial

import pytest
import tokenizers
from clients import serve
from hotcold.runtime import Engine, HotcoldError, Sampling
from hotcold.runtime.server import long_text
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"n_predict": 8, "temperature": 0}


@pytest.fixture(scope="module")
def folder(prepared):
    return prepared("llama-relu").bundle


@pytest.fixture(scope="module")
def client(folder):
    with serve(folder) as client:
        yield client


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder)


def test_each_prompt_of_a_list_is_answered(client, engine):
    texts = ["one", "two", "The river"]
    wanted = [engine.generate(text, max_tokens=8).text for text in texts]
    assert len(set(wanted)) == 3
    two = client("/tokenize", {"prompt": "two"}).json["tokens"]
    river = client("/tokenize", {"content": " river"}).json["tokens"]
    for prompt in (texts, ["one", two, ["The", *river]]):
        whole = client("/completion", GREEDY | {"prompt": prompt}).json
        assert [(one["index"], one["content"]) for one in whole] == list(enumerate(wanted))
        events = client("/completion", GREEDY | {"prompt": prompt, "stream": True}).events
        for index, text in enumerate(wanted):
            own = [event for event in events if event["index"] == index]
            assert "".join(event["content"] for event in own) == text
            assert [event for event in own if event["stop"]] == own[-1:]
    for prompt in (["two"], [two], two):
        assert client("/completion", GREEDY | {"prompt": prompt}).json["content"] == wanted[1]


@pytest.mark.parametrize(
    ("path", "fields", "phrase"),
    [
        ("/completion", {"prompt": []}, "prompt"),
        ("/completion", {"prompt": [5, [5]]}, "bare token"),
        ("/completion", {"prompt": ["a", []]}, "empty"),
        ("/completion", {"prompt": ["a"] * 20}, "Send fewer"),
        (COMPLETIONS, {"n_cmpl": 2}, "not supported"),
        (COMPLETIONS, {"top_logprobs": 2}, "not supported"),
        (CHAT, {"messages": [{"role": "assistant", "prefix": True}, *HELLO]}, "prefix"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"type": "x"}}}, "one"),
    ],
)
def test_what_would_be_misread_is_refused(client, path, fields, phrase):
    assert phrase in client(path, {"prompt": "a", "messages": HELLO} | fields).error()["message"]


def test_a_request_comes_before_the_models_settings_and_those_before_the_routes(
    folder, engine, tmp_path
):
    folder = shutil.copytree(folder, tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
    own = {"top_k": 1, "temperature": 1.5}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"sampling": own}), "utf-8")

    def wanted(prompt="A", **settings):
        return engine.generate(prompt, max_tokens=16, sampling=Sampling(seed=3, **settings)).text

    with serve(folder) as client:
        body = {"prompt": "A", "messages": HELLO, "max_tokens": 16, "seed": 3, "top_k": None}
        assert client("/completion", body).json["content"] == wanted()
        assert client(COMPLETIONS, body).json["choices"][0]["text"] == wanted()
        assert (
            client(CHAT, body).json["choices"][0]["message"]
            == (client(CHAT, body | {"temperature": 0}).json["choices"][0]["message"])
        )
        body["top_k"] = 0
        text = client(COMPLETIONS, body).json["choices"][0]["text"]
        assert text == wanted(temperature=1.5) != wanted()
        text = client("/completion", body).json["content"]
        assert text == wanted(temperature=1.5, top_p=0.95, min_p=0.05)
        props = client("/props").json
        assert props["model_sampling"] == own
        assert props["default_generation_settings"]["params"].items() >= own.items()


def rough_text(seed, count):
    words = "the river été 日本 🙂 12345 </s> it's . e\u0301"
    kinds = [*words.split(), "\n", "\t", *[" "] * 6, " " * 9]
    return "".join(random.Random(seed).choices(kinds, k=count))


@pytest.mark.parametrize("kind", ["byte-level", "llama", "unigram"])
def test_a_text_in_parts_has_the_tokens_of_the_whole(monkeypatch, kind):
    tokenizer = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "llama":  # its tokens may span words
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    elif kind == "unigram":
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    options = {"vocab_size": 90, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    unigram = partial(trainers.UnigramTrainer, unk_token="<unk>")
    trainer = unigram if kind == "unigram" else trainers.BpeTrainer
    tokenizer.train_from_iterator([rough_text(i, 50) for i in range(40)], trainer(**options))
    specials = [("<s>", 0), ("</s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, specials)

    def encode(text, framed):
        return tokenizer.encode(text, add_special_tokens=framed).ids

    monkeypatch.setattr(long_text, "PART", 300)
    for framed in (False, True):
        text = rough_text(framed, 8000)
        parts = list(long_text.encode_in_parts(encode, text, framed))
        assert len(parts) > 50
        assert [token for part in parts for token in part] == encode(text, framed)
    with pytest.raises(HotcoldError, match="no break"):
        list(long_text.encode_in_parts(encode, "e" * 300_000, False))


def test_a_long_text_through_the_route(client, folder):
    text = rough_text(0, 30_000)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for fields, framed in (({}, False), ({"add_special_tokens": True}, True)):
        wanted = reference.encode(text, add_special_tokens=framed).ids
        reply = client("/tokenize", {"content": text} | fields).json
        assert reply == {"tokens": wanted, "count": len(wanted)}
    described = client("/tokenize", {"prompt": text, "with_pieces": True}).json["tokens"]
    assert [token["id"] for token in described] == wanted
    assert client("/tokenize", {"content": ""}).json == {"tokens": [], "count": 0}
