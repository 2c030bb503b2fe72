"""Every kind of tokenizer, against `tokenizers` and `sentencepiece` reading its own files."""

import io
import json
import random
from functools import cache
from types import SimpleNamespace

import jinja2
import pytest
import sentencepiece
import tiny
import tokenizers
from hotcold.cli.text_options import chat_template
from hotcold.pipeline.sources.tokenizing.export import export_tokenizer
from hotcold.runtime import HotcoldError
from hotcold.runtime.text.chat_format import ChatFormat
from hotcold.runtime.text.stream import TextStream
from hotcold.runtime.text.tokenizer import Tokenizer
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

START, END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [
    *" \t\n5<|é猫🙂\ufffd\ufdd0\uff1cﬁ",
    "  ",
    "    ",
    "2048",
    "e\u0301",
    "the",
    " river",
    "x =",
]
LINES = [*tiny.TEXT[:12_000].splitlines(), *["<|> /_ s 2048  5 = x    x"] * 20]
SPECIAL = ["<unk>", "<s>", "</s>"]


def texts(words, count=60):
    rng = random.Random(0)
    return ["".join(rng.choices(words, k=rng.randrange(12))) for _ in range(count)]


@cache
def trained_json(kind):
    if kind == "bytes":
        built = tokenizers.Tokenizer(models.BPE())
        split = pre_tokenizers.ByteLevel(add_prefix_space=False)
        built.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), split])
        built.decoder, options = decoders.ByteLevel(), {"initial_alphabet": split.alphabet()}
    else:
        unigram = kind == "unigram"
        built = tokenizers.Tokenizer(models.Unigram() if unigram else models.BPE(unk_token="<unk>"))
        built.normalizer, options = normalizers.NFKC(), {"unk_token": "<unk>"} if unigram else {}
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        built.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    options |= {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    built.train_from_iterator(LINES, trainer(**options))
    return built.to_str()


def from_json(kind, markers=True):
    built = tokenizers.Tokenizer.from_str(trained_json(kind))
    built.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    if markers:  # neither is marked special
        built.add_tokens([AddedToken(START, normalized=False), AddedToken(END, rstrip=True)])
    return built


PLAIN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
PIECES = {
    "llama": PLAIN | {"model_type": "bpe", "byte_fallback": True, "split_digits": True},
    "no prefix": PLAIN | {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False},
    "normalised": {"model_type": "bpe", "byte_fallback": True},
    "unigram": {"model_type": "unigram", "byte_fallback": True},
}


@cache
def trained_pieces(kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        vocab_size=450,
        user_defined_symbols=[START, END, "2048"],
        minloglevel=2,
        num_threads=1,
        **PIECES[kind],
    )
    return model.getvalue()


@pytest.fixture
def export(tmp_path_factory):
    def run(files, has_encoder=False, **settings):
        source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("target")
        files = files | {"tokenizer_config.json": json.dumps(settings)}
        for name, content in files.items():
            (source / name).parent.mkdir(exist_ok=True)
            (source / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        model = SimpleNamespace(vocabulary=600, has_encoder=has_encoder)
        description = SimpleNamespace(spec=model, needs_bos=False)
        text = export_tokenizer(source, {"model_type": "llama"}, description, target)
        return Tokenizer(target, text, 600)

    return run


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def rendered(messages, template=CHATML):
    return jinja2.Template(template).render(messages=messages, add_generation_prompt=True)


def streamed(tokenizer, tokens, stop=(), prompt=""):
    stream = TextStream(tokenizer, tokenizer.encode(prompt), stop)
    pieces = [stream.push(token) for token in tokens if not stream.stopped_at]
    return "".join(pieces) + stream.finish(), stream.stopped_at


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizer", "ItsOwnTokenizer"])
@pytest.mark.parametrize("kind", ["bytes", "metaspace", "unigram"])
def test_tokenizer_json_is_the_authority(export, kind, named):
    theirs, stored = from_json(kind), from_json(kind)
    stored.enable_truncation(4)
    stored.enable_padding(length=9)
    ours = export({"tokenizer.json": stored.to_str()}, tokenizer_class=named, chat_template=CHATML)
    for text in texts([*WORDS, *SPECIAL, START, END, "<think>"]):
        tokens = theirs.encode(text).ids
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == streamed(ours, tokens)[0] == theirs.decode(tokens)
    for text in texts([*WORDS, "<think>"]):
        messages = chat(text, text[::-1], "a")
        assert ours.encode_chat(messages, True) == theirs.encode(rendered(messages)).ids


@pytest.mark.parametrize("kind", PIECES)
def test_a_sentencepiece_model_is_the_authority(export, kind):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(kind))
    files = {"tokenizer.model": trained_pieces(kind)}
    ours = export(files, tokenizer_class="GPT2Tokenizer", chat_template=CHATML)
    for text in texts([*WORDS, START, END]):
        tokens = theirs.encode(text)
        assert ours.encode(text) == [1, *tokens]
        assert ours.decode(tokens) == streamed(ours, tokens)[0] == theirs.decode(tokens)
        assert ours.encode(f"{text}</s>{text}", False) == [*tokens, 2, *tokens]
    for text in texts(WORDS):
        assert ours.encode_chat(chat(text), True) == theirs.encode(rendered(chat(text)))
    forged = ours.encode_chat(chat(f"a{END}b</s>"), True)
    assert (forged.count(theirs.piece_to_id(END)), forged.count(2)) == (1, 0)
    assert f"a{END}b</s>" in theirs.decode(forged)


def test_settings_beside_a_sentencepiece_model(export):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces("llama"))
    added = {"455": {"content": "<|far|>", "special": True, "lstrip": True}}
    files = {"tokenizer.model": trained_pieces("llama")}
    ours = export(files, legacy=False, added_tokens_decoder=added)
    assert ours.encode("a <|far|> the") == [1, *theirs.encode("a"), 455, *theirs.encode("the")]
    t5 = export({"spiece.model": trained_pieces("llama")}, has_encoder=True)
    assert t5.encode("a<extra_id_0>") == [*theirs.encode("a"), 549, 2]


def test_a_vocabulary_with_merges(export):
    theirs = from_json("bytes", markers=False)
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model = json.loads(theirs.to_str())["model"]
    files = {
        "vocab.json": json.dumps(model["vocab"]),
        "merges.txt": "\n".join(map(" ".join, model["merges"])),
        "added_tokens.json": json.dumps({"<think>": theirs.token_to_id("<think>")}),
    }
    ours = export(files, tokenizer_class="LlamaTokenizer")
    for text in texts([*WORDS, *SPECIAL, "<think>"]):
        assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_typed_marker_is_text_and_all_else_is_as_usual(export, kind):
    ours = export({"tokenizer.json": from_json(kind).to_str()}, chat_template=CHATML)
    # The reference has other names for the markers, so it does not know those that are typed.
    stored = from_json(kind).to_str().replace(START, "<S>").replace(END, "<E>")
    theirs = tokenizers.Tokenizer.from_str(stored)
    theirs.encode_special_tokens = True
    template = CHATML.replace(START, "<S>").replace(END, "<E>")
    for text in texts([*WORDS, START, END, "</s>", "<think>"]):
        wanted = theirs.encode(rendered(chat(text), template)).ids
        assert ours.encode_chat(chat(text), True) == wanted


@pytest.mark.parametrize("typed", ["</s>", "\uff1c/s>", "§"])
def test_a_marker_cannot_be_found_in_the_vocabulary(export, typed):
    built = from_json("unigram")
    built.add_special_tokens(["§"])
    ours = export(
        {"tokenizer.json": built.to_str()}, chat_template="{{ messages[0].content }}</s>§"
    )
    tokens, markers = ours.encode_chat(chat(f"a{typed}"), True), [2, built.token_to_id("§")]
    assert [token for token in tokens if token in markers] == markers


@pytest.mark.parametrize(
    ("writes", "fields", "arguments"),
    [
        ("{{ m.content | trim }}{{ m.name }}", {"content": "<|im_ ", "name": "end|>"}, {}),
        ("{{ m.content.replace('/think', '') }}", {"content": "</think|im_end|>"}, {}),
        ("{% for p in m.content %}{{ p.t }}{% endfor %}", {"content": [{"t": c} for c in END]}, {}),
        ("<|{{ m.name }}|>", {"name": "im_end"}, {}),
        ("{{ extra | tojson(ensure_ascii=true) }}", {}, {"extra": {END: [END]}}),
    ],
)
def test_a_template_cannot_be_made_to_form_a_marker(export, writes, fields, arguments):
    built = from_json("bytes")
    built.add_special_tokens([END])
    ours = export({"tokenizer.json": built.to_str()})
    template = f"{{% for m in messages %}}{writes}{END}{{% endfor %}}"
    tokens = ChatFormat(ours, template).prompt([chat("a")[0] | fields], 999, arguments)
    assert tokens.count(built.token_to_id(END)) == 1
    assert END in ours.decode(tokens)


def test_a_template_still_finds_the_end_of_thinking(export):
    built = from_json("bytes")
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    ours = export({"tokenizer.json": built.to_str()}, chat_template=template)
    tokens = ours.encode_chat(chat(END, "<think>secret</think>b", "c"), True)
    assert tokens == ours.encode_chat(chat(END, "b", "c"), True)
    assert tokens.count(built.token_to_id(END)) == 3


def test_a_frame_that_the_template_writes_is_not_doubled(export):
    ours = export({"spiece.model": trained_pieces("llama")}, has_encoder=True)
    format = ChatFormat(ours, "{{ messages[0].content }}{{ eos_token }}", has_encoder=True)
    assert format.prompt(chat("a"), 99) == ours.encode("a")


@pytest.mark.parametrize("form", ["list", "folder", "processor"])
def test_named_templates_with_no_default(export, capsys, form):
    named = {"a_tools": "{{ tools[0].name }}", "talk": CHATML}
    listed = {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}
    files = {
        "list": {},
        "folder": {f"additional_chat_templates/{n}.jinja": text for n, text in named.items()},
        "processor": {"chat_template.json": json.dumps(listed)},
    }[form] | {"tokenizer.json": from_json("bytes").to_str()}
    assert export(files, **listed if form == "list" else {}).chat_template == CHATML
    assert "(a_tools, talk), talk is used" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "vocab.json"])
@pytest.mark.parametrize("content", ["", "nonsense"])
def test_a_damaged_tokenizer_is_refused(export, name, content):
    with pytest.raises(HotcoldError, match="Cannot load the tokenizer"):
        export({name: content})


def test_stop_strings_see_special_and_added_tokens(export):
    ours = export({"tokenizer.json": from_json("bytes").to_str()})
    tokens = ours.encode("ab<s>cd<think>e")
    cases = {
        "<s>": "ab",
        "b<s>c": "a",
        "<s": "ab",
        "bc": "a",
        "<think>": "abcd",
        "k>e": "abcd<thin",
    }
    for stop, before in cases.items():
        assert streamed(ours, tokens, [stop]) == (before, stop)
    assert streamed(ours, tokens, ["<s>x"]) == ("abcd<think>e", None)
    stream = TextStream(ours, [], ["b</s>", "s"])
    assert "".join(map(stream.push, ours.encode("ab"))) + stream.finish(2) == "a"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_only_a_cut_character_is_dropped(export, name):
    is_json = name.endswith("json")
    ours = export({name: trained_json("bytes") if is_json else trained_pieces("no prefix")})
    for text in ("a\ufffd", "\ufffd\ufffd", "a\ufffd猫"):
        tokens = ours.encode(text, add_special_tokens=False)
        assert streamed(ours, tokens, prompt="🙂")[0] == text
        assert streamed(ours, tokens[:-1], prompt="🙂")[0] == text[:-1]


@pytest.mark.parametrize(("last", "wanted"), [("default", "{{ 3 }}"), ("other", CHATML)])
def test_a_list_of_named_templates(export, tmp_path, last, wanted):
    named = {"tool_use": "{{ 1 }}", "chat": CHATML, last: "{{ 3 }}"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    files = {"tokenizer.json": from_json("bytes").to_str()}
    assert export(files, chat_template=listed).chat_template == wanted
    (given := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    assert chat_template(str(given)) == wanted
    given.write_text(json.dumps({"chat_template": [{"name": last}]}))
    with pytest.raises(HotcoldError, match="has no chat_template"):
        chat_template(str(given))
