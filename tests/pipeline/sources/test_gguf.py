"""GGUF files as a source. tests/live/real_gguf.py has those that llama.cpp's own tools make."""

import struct
from itertools import pairwise

import gguf
import gguf_files
import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf_files import Kind, filled, from_llama, outlines, write
from hotcold import pipeline
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.download import read_config
from hotcold.pipeline.sources.gguf.packed import Packed
from hotcold.pipeline.sources.gguf.word_rules import WORD_RULES
from hotcold.pipeline.stages.refreshing import refresh
from hotcold.predictors.streamed import Streamed
from hotcold.runtime import Engine, HotcoldError
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.text.tokenizer import Tokenizer
from sentencepiece import SentencePieceProcessor
from stock_logits import assert_float_logits_match, assert_logits_match, float_logits, random_sample

OUTLINES = outlines()


@pytest.fixture(scope="module")
def model():
    sizes = tiny.LLAMA | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    return tiny.random_model(transformers.LlamaConfig(**sizes, attention_bias=True))


@pytest.fixture
def saved(model, tmp_path):
    """Writes the model with other settings and tensors. None leaves one out."""

    def save(settings=(), tensors=(), name="model.gguf", **options):
        own_settings, own = from_llama(model)
        own = {key: each for key, each in (own | dict(tensors)).items() if each is not None}
        return write(tmp_path / name, own_settings | dict(settings), own, **options)

    return save


@pytest.fixture
def theirs():
    pytest.importorskip("llama_cpp")
    import llama_cpp_reference

    return llama_cpp_reference


def tokenizer_of(path):
    checkpoint = Checkpoint(str(path))
    settings = checkpoint.export_tokenizer(path.parent)
    return Tokenizer(path.parent, settings, checkpoint.spec.vocabulary)


@pytest.mark.parametrize("split", [0, 4])
def test_logits_match_transformers(model, saved, split):
    assert_float_logits_match(saved(split=split), model)


@pytest.mark.parametrize("name", OUTLINES)
def test_each_architecture_computes_what_llama_cpp_does(name, tmp_path):
    path, wanted = write(tmp_path / "a.gguf", *filled(OUTLINES[name])), OUTLINES[name]["logits"]
    found = float_logits(path, [random_sample("", 40)])[-1, : len(wanted)]
    tolerance = 0.02 if name.startswith("gemma") else 2e-4  # its GELU is a table of halves
    np.testing.assert_allclose(found, wanted, atol=tolerance)


@pytest.mark.parametrize("kind", [Kind.BF16, Kind.Q8_0, Kind.Q4_0, Kind.Q5_1, Kind.MXFP4])
def test_quantised_values_are_read_exactly(model, saved, kind, monkeypatch):
    monkeypatch.setattr("hotcold.pipeline.sources.gguf.packed._VALUES_AT_ONCE", 1000)
    found = Checkpoint(str(saved(kind=kind))).load("decoder.1")["ffn.0.up.weight"]
    original = model.model.layers[1].mlp.up_proj.weight.numpy()
    np.testing.assert_array_equal(found, gguf.dequantize(gguf.quantize(original, kind), kind))


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "gpt-oss"])
def test_one_expert_is_read_without_the_rest(name, tmp_path, monkeypatch):
    checkpoint = Checkpoint(str(write(tmp_path / "a.gguf", *filled(OUTLINES[name]))))
    stored = checkpoint.stored[checkpoint.spelling.sources("decoder.1", "ffn.0.gate.weight")[-1]]
    rows = slice(2, 3) if len(stored.shape) == 3 else slice(None)
    wanted, sizes, read = stored.read()[rows], [], Packed.__call__
    monkeypatch.setattr(Packed, "__call__", lambda own: sizes.append(own.size) or read(own))
    assert torch.equal(stored.read(rows), wanted) and sum(sizes) == wanted.nbytes


@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-3-nano", "granite-4-h-moe", "gemma-4-e2b"])
def test_large_experts_and_tables_can_be_streamed(name, tmp_path, monkeypatch):
    path, samples = write(tmp_path / "a.gguf", *filled(OUTLINES[name])), [random_sample("", 40)]
    held = float_logits(path, samples)
    monkeypatch.setattr("hotcold.pipeline.estimates.LARGEST_HELD", 0)
    assert any(isinstance(t, Streamed) for t in Checkpoint(str(path)).load("decoder.1").values())
    np.testing.assert_allclose(float_logits(path, samples), held, atol=1e-4)


def test_the_first_mixtral_files_have_each_expert_apart(tmp_path):
    settings, stacked = filled(OUTLINES["mixtral"])
    apart = {name: values for name, values in stacked.items() if "_exps" not in name}
    for name in stacked.keys() - apart.keys():
        apart |= {name.replace("_exps", f".{n}"): each for n, each in enumerate(stacked[name])}
    paths = (
        write(tmp_path / "a.gguf", settings, stacked),
        write(tmp_path / "b.gguf", settings, apart),
    )
    torch.testing.assert_close(*(Checkpoint(str(path)).load("decoder.0") for path in paths))


def test_layers_that_draft_further_tokens_are_left_out(model, saved):
    more = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    path = saved(more, {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)})
    assert_float_logits_match(path, model)


def test_the_commands_take_a_file(hotcold, model, saved, texts, tmp_path):
    first, bundle = saved({"general.sampling.temp": 0.7}, split=9), tmp_path / "bundle"
    last = max(tmp_path.glob("*.gguf"))
    plan = hotcold("plan", last, "--json").json
    assert plan["parameters"] == pytest.approx(model.num_parameters(), rel=0.01)
    size = sum(path.stat().st_size for path in tmp_path.glob("*.gguf"))
    assert read_config(str(last))["_stored_bytes"] == size
    options = "--data", texts[0], "--tokens", 1000, "--weights", "f16"
    assert hotcold("prepare", last, "-o", bundle, *options).status == 0
    manifest = Bundle(bundle).manifest
    assert (manifest.model, manifest.sampling) == (first.name, {"temperature": 0.7})
    assert_logits_match(load_model(Bundle(bundle), 100), model, 60)
    chat, stock = [{"role": "user", "content": tiny.SENTENCE}], tiny.make_tokenizer("llama")
    wanted = stock.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert Engine(bundle).chat_prompt(chat) == wanted
    assert refresh(bundle) == []
    options = "--data", texts[1], "--tokens", 300, "--reference", first
    assert hotcold("eval", bundle, *options).status == 0


def test_a_file_can_be_fine_tuned_into_a_checkpoint(saved, texts, tmp_path):
    pipeline.finetune(saved(), tmp_path / "relu", data=texts[0], tokens=2048, end_to_end=0)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "relu")
    assert_float_logits_match(tmp_path / "relu", tuned)
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "relu").encode(tiny.SENTENCE)
    assert found == tiny.make_tokenizer("llama").encode(tiny.SENTENCE)


def test_identity_follows_the_contents_and_not_the_name(saved, tmp_path):
    gains = {"output_norm.weight": np.full(64, 2, np.float32)}
    changes = [{}, {"settings": {"tokenizer.chat_template": "other"}}, {"tensors": gains}]
    identities = [Checkpoint(str(saved(**change))).identity for change in changes]
    assert len({*identities}) == 3
    assert Checkpoint(str(saved(name="sha256-0123"))).identity == identities[0]


def test_tokens_are_cut_into_words_as_llama_cpp_does(saved, theirs):
    """Any two bytes merge, so a word's end shows unless it follows an even number of them."""
    own = gguf_files.vocabulary()["tokenizer.ggml.tokens"][:259]
    texts = [*theirs.AWKWARD_TEXTS, *(f"x{text}" for text in theirs.AWKWARD_TEXTS), "a<s> b</s>c"]
    as_bytes = transformers.GPT2Tokenizer().backend_tokenizer.pre_tokenizer
    spelt = ["".join(word for word, _ in as_bytes.pre_tokenize_str(text)) for text in texts]
    pairs = sorted({pair for text in spelt for pair in pairwise(text)})
    tokens = [*own, *map("".join, pairs), "Ġleading"]  # which no merge leads to
    settings = {
        "tokens": tokens,
        "token_type": [3] * 3 + [1] * (len(tokens) - 3),
        "merges": [*map(" ".join, pairs)],
        "add_bos_token": None,
    }
    table = np.zeros((len(tokens), 64), np.float32)
    for name in WORD_RULES:
        stated = {f"tokenizer.ggml.{k}": value for k, value in (settings | {"pre": name}).items()}
        path = saved(stated, {"token_embd.weight": table, "output.weight": None})
        assert [*map(tokenizer_of(path).encode, texts)] == theirs.tokens(path, texts), name


def test_a_sentencepiece_vocabulary(saved, pieces):
    stock = SentencePieceProcessor(str(pieces))
    numbers, kinds = range(len(stock)), {stock.is_unknown: 2, stock.is_control: 3, stock.is_byte: 6}
    settings = {
        "model": "llama",
        "tokens": [*map(stock.id_to_piece, numbers)],
        "scores": [*map(stock.get_score, numbers)],
        "token_type": [next((k for is_it, k in kinds.items() if is_it(n)), 1) for n in numbers],
    } | dict.fromkeys(("pre", "merges", "bos_token_id", "eos_token_id", "add_bos_token"))
    ours = tokenizer_of(saved({f"tokenizer.ggml.{key}": v for key, v in settings.items()}))
    for text in tiny.SENTENCE, tiny.TEXT[:2000], "  two spaces":
        assert ours.encode(text) == stock.encode(text, add_bos=True)
    assert ours.settings.end_tokens == (stock.eos_id(),)


@pytest.mark.parametrize(
    ("names", "settings", "ends"),
    [
        (["<|im_end|>", "<|im_start|>", "<|endoftext|>"], {}, (1, 330, 332)),
        (
            ["<|end|>", "<|user|>", "<|system|>"],
            {"tokenizer.ggml.eot_token_id": 331},
            (1, 330, 331),
        ),
        (["<|end|>", "<|return|>", "<|call|>"], {}, (1, 331, 332)),
    ],
)
def test_end_tokens(saved, names, settings, ends):
    own = gguf_files.vocabulary()
    for key, last in ("tokens", names), ("token_type", [3] * 3), ("merges", []):
        own[f"tokenizer.ggml.{key}"][-3:] = last
    assert tokenizer_of(saved(own | settings)).settings.end_tokens == ends


def test_of_several_templates_the_default_is_used(saved):
    more = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    assert tokenizer_of(saved(more)).chat_template == tiny.TEMPLATE


_ONES = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'.*reads: .*llama"),
        ({"general.architecture": "clip"}, {}, "an mmproj"),
        ({"general.type": "imatrix"}, {}, "an importance matrix"),
        ({"general.type": "adapter"}, {}, "a LoRA"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, {}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer of the kind 'bert'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "sets llama.attention.clamp_kqv to 8.0"),
        ({"llama.attention.causal": False}, {}, "attention.causal to False"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"head_count_kv to \[2, 1\]"),
        ({"llama.rope.scaling.type": "novel"}, {}, "rope.scaling.type"),
        ({"prism.hadamard.version": 1}, {}, "rotated weights"),
        ({"llama.block_count": 2**31}, {}, "block_count"),
        ({"llama.block_count": "two"}, {}, "a setting is impossible"),
        ({"llama.context_length": None}, {}, "llama.context_length is missing"),
        ({"split.count": 2}, {}, "has 2 files, and its name says 1"),
        ({}, {"blk.0.ffn_up.scale": _ONES}, "holds blk.0.ffn_up.scale"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd"),
    ],
)
def test_foreign_files_are_refused_from_their_headers(saved, settings, tensors, message):
    with pytest.raises(HotcoldError, match=message):
        pipeline.plan(str(saved(settings, tensors)))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {"blk.1.ffn_norm.weight": None}, "layers.1.post_attention_layernorm.* is missing"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "merges tokens that it does not have"),
        ({}, {"blk.0.ffn_norm.weight": _ONES[:32]}, "another shape"),
        ({}, {"blk.0.attn_q.bias": _ONES[:7]}, "another shape"),
        ({}, {"blk.0.ffn_norm.weight": _ONES * np.inf}, "not finite"),
    ],
)
def test_damage_is_reported_under_the_files_name(saved, settings, tensors, message):
    with pytest.raises(HotcoldError, match=rf"model\.gguf .*{message}"):
        Checkpoint(str(saved(settings, tensors))).load("decoder.0")


def _retyped(content, number):
    place = content.index(b"output_norm.weight") + len("output_norm.weight") + 12
    return content[:place] + struct.pack("<I", number) + content[place + 4 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-100], "cut short, at"),
        (lambda content: content[:2000], "header is cut short"),
        (lambda content: b"", "not a GGUF file"),
        (lambda content: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda content: b"PWRI" + content[4:], "hotcold import"),
        (lambda content: b"GGUF\4" + content[5:], "GGUF version 4"),
        (lambda content: _retyped(content, 141), "as type 141"),
        (lambda content: _retyped(content, Kind.I32), "as type I32"),
    ],
)
def test_prepare_refuses_a_spoilt_file_and_leaves_nothing(hotcold, saved, spoil, message, tmp_path):
    path = saved()
    path.write_bytes(spoil(path.read_bytes()))
    hotcold("prepare", path, "-o", tmp_path / "bundle").assert_refused(str(path), message)
    assert [*tmp_path.iterdir()] == [path]


def test_any_garbled_byte_of_a_header_is_harmless_or_refused(saved):
    path, rng = saved(), np.random.default_rng(0)
    content, refused = path.read_bytes(), 0
    start, tokens = gguf.GGUFReader(path).data_offset, content.index(b"tokenizer.ggml.tokens")
    for place in rng.choice([*range(tokens + 50), *range(start - 2200, start)], 150):
        path.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            Checkpoint(str(path)).load("decoder.0")
        except HotcoldError:
            refused += 1
    assert refused > 75


def test_split_files_must_all_be_there_and_belong_together(saved, tmp_path):
    first = saved(split=10)
    second, third = sorted(tmp_path.glob("*.gguf"))[1:]
    third.unlink()
    with pytest.raises(HotcoldError, match=r"00003-of-00003\.gguf is missing"):
        pipeline.plan(str(first))
    third.write_bytes(second.read_bytes())
    with pytest.raises(HotcoldError, match="not file 3 of this model's 3"):
        pipeline.plan(str(first))


def test_paths_that_name_no_one_file(saved, tmp_path):
    with pytest.raises(HotcoldError, match="is not a file"):
        pipeline.plan(str(tmp_path / "absent.gguf"))
    with pytest.raises(HotcoldError, match="no revisions"):
        pipeline.plan(str(saved()), revision="main")
    with pytest.raises(HotcoldError, match=r"Name one, such as .*model\.gguf"):
        pipeline.plan(str(tmp_path))
