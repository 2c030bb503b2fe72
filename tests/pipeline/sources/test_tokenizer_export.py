"""Tokenizers as checkpoints really ship them."""

import json
import shutil

import pytest
import sentencepiece
import tiny
import tokenizers
import variants
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime.text.tokenizer import Tokenizer
from tiny import SENTENCE
from variants import edit_config


def runtime_tokenizer(folder):
    target = folder / "exported"
    target.mkdir()
    return Tokenizer(target, Checkpoint(str(folder)).export_tokenizer(target), tiny.VOCABULARY)


@pytest.mark.parametrize(
    ("name", "settings", "bos"),
    [
        ("linear", None, True),
        ("linear", {"tokenizer_class": "LlamaTokenizer"}, True),
        (
            "linear",
            {
                "tokenizer_class": "LLaMATokenizer",
                "bos_token": "",
                "eos_token": "",
                "unk_token": "",
            },
            True,
        ),
        ("linear", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, False),
        ("prosparse", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, True),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, True),
        ("bamboo", None, True),
    ],
)
def test_sentencepiece_alone(pieces, tmp_path, name, settings, bos):
    variants.save_checkpoint(name, tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, bos_token_id=1, eos_token_id=2)
    shutil.copy(pieces, tmp_path)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, theirs = (
        runtime_tokenizer(tmp_path),
        sentencepiece.SentencePieceProcessor(str(pieces)),
    )
    assert tokenizer.encode(SENTENCE) == theirs.encode(SENTENCE, add_bos=bos)
    assert tokenizer.decode(tokenizer.encode(SENTENCE)) == SENTENCE
    assert tokenizer.settings.end_tokens == (2,)


@pytest.mark.parametrize(
    ("name", "asked", "opening"),
    [("prosparse", False, [2]), ("linear", True, [2]), ("linear", False, [])],
)
def test_a_bos_that_tokenizer_json_leaves_out(tmp_path, name, asked, opening):
    variants.save_checkpoint(name, tmp_path)
    plain = tiny.make_tokenizer(name)
    plain.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel()
    plain.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_bos_token": asked}))
    assert runtime_tokenizer(tmp_path).encode(SENTENCE) == opening + plain.encode(SENTENCE)


@pytest.mark.parametrize(
    ("config", "generation", "closing", "ends"),
    [
        (2, None, "</s>", (1, 2)),
        (1, [0, 77], "</s>", (0, 1, 77)),
        (1, 1, "<pad>", (0, 1)),
        (1, 1, "\n", (1,)),
        (77, None, "</s>", (1,)),
        (-1, 99_999, "</s>", (1,)),
    ],
    ids=["config", "generation", "template", "plain template", "a word", "outside"],
)
def test_end_tokens_that_disagree(tmp_path, config, generation, closing, ends):
    variants.save_checkpoint("bamboo", tmp_path)
    tokenizer = tiny.make_tokenizer("llama")  # its own is 1
    tokenizer.chat_template = tiny.TEMPLATE.replace("</s>\n", closing)
    tokenizer.chat_template = tokenizer.chat_template.replace("<s>", "")
    tokenizer.save_pretrained(tmp_path)
    edit_config(tmp_path, eos_token_id=config)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert runtime_tokenizer(tmp_path).settings.end_tokens == ends
