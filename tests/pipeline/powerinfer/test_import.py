"""Bundles from PowerInfer's files: exported ones, and ones written as its converter does."""

import shutil

import exportable
import gguf
import numpy as np
import pytest
import sentencepiece
import tiny
import torch
from exportable import FILE, read_with_gguf
from hotcold import pipeline
from hotcold.pipeline.powerinfer.gguf_model import GgufModel
from hotcold.pipeline.powerinfer.vocabulary import Vocabulary
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.model.forward import Model, watching
from hotcold.solver.cost import Choice, Cut, Spill
from on_disk import with_choices
from placed import assert_same_logits
from safetensors.numpy import load_file
from tiny import SENTENCE

TOKENS, PROMPT = np.random.default_rng(0).integers(3, tiny.VOCABULARY, 40).tolist(), 8


def assert_follows_powerinfer(folder, family, predictors, threshold=0):
    """The runtime's own selections are applied, as a score near the threshold can go either way."""
    model, reference = load_model(Bundle(folder), 64), exportable.make_model(family)
    cache, masks = model.new_cache(), torch.ones(len(predictors), len(TOKENS), 1024, dtype=bool)
    orders = [neuron_order(folder, layer) for layer in range(len(predictors))]

    def note(cache, layer, activity):
        masks[layer, cache.length - 1, orders[layer]] = torch.tensor(activity.selected)

    model.prefill(cache, TOKENS[:PROMPT])
    found = [model.decode(cache, token, intercept=watching(note)) for token in TOKENS[PROMPT:]]
    wanted, selected, _ = exportable.masked_logits(reference, TOKENS, predictors, threshold, masks)
    np.testing.assert_allclose(found, wanted[PROMPT:], atol=0.01 * wanted.std())
    assert (selected != masks)[:, PROMPT:].sum() < 0.06 * selected[:, PROMPT:].sum()


def neuron_order(bundle, layer):
    return load_file(bundle / f"decoder.{layer}.safetensors")["ffn.0.original_index"]


@pytest.mark.parametrize("family", exportable.MODELS)
def test_a_round_trip_computes_what_powerinfer_would(hotcold, exported, tmp_path, family):
    export, bundle = exported(family) / "export", tmp_path / "b"
    assert hotcold("import", export, "-o", bundle, "--json").json["solve"]["weights"] == "f16"
    assert_follows_powerinfer(bundle, family, exportable.read_predictors(export / "predictors"))
    tokenizer = Bundle(bundle).tokenizer
    assert tokenizer.encode(SENTENCE) == tiny.make_tokenizer(family).encode(SENTENCE)
    assert tokenizer.chat_template == tiny.make_tokenizer(family).chat_template
    assert "up to date" in hotcold("import", export / FILE, "-o", bundle).err


def test_a_checkpoint_takes_each_layers_own_predictor_and_counts(hotcold, exported, tmp_path):
    """With twelve layers, the order of the files' names is not that of their numbers."""
    folder, bundle = exported("llama"), tmp_path / "b"
    predictors = shutil.copytree(folder / "export/predictors", tmp_path / "Predictor")
    (predictors / "config.json").write_text('{"sparse_threshold": 0.1}')
    command = ("import", folder / "model", "-o", bundle, "--predictors", predictors)
    assert "cannot be told from cold" in hotcold(*command).err
    counts = folder / "export/activation"
    assert hotcold(*command, "--counts", counts, "--weights", "f16").status == 0
    assert_follows_powerinfer(bundle, "llama", exportable.read_predictors(predictors), 0.1)
    for layer in range(12):
        stored = torch.load(counts / f"activation_{layer}.pt")[neuron_order(bundle, layer)]
        assert (stored.diff() <= 0).all()


def test_quantised_blocks_are_kept_exactly(exported, tmp_path):
    work = shutil.copytree(exported("bamboo") / "work", tmp_path / "work")
    pipeline.export(work, tmp_path / "e", weights="q4_0")
    assert pipeline.import_model(tmp_path / "e", tmp_path / "b").manifest.weights == "q4_0"
    _, tensors = read_with_gguf(tmp_path / "e/model.q4.powerinfer.gguf", tmp_path)
    ffn, order = Bundle(tmp_path / "b").weights.ffns[1], neuron_order(tmp_path / "b", 1)
    for name, linear in ("ffn_gate", ffn.gate), ("ffn_down_t", ffn.down):
        stored = tensors[f"blk.1.{name}.weight"]
        assert stored.tensor_type.name == "Q4_0"
        floats = gguf.dequantize(stored.data, stored.tensor_type)
        assert np.array_equal(floats[order], linear.matrix.floats())


@pytest.mark.parametrize("family", ["bamboo", "falcon"])
def test_every_backend_gives_the_predictor_the_raw_residual(
    in_float, gpus, exported, tmp_path, family
):
    gpus()
    pipeline.import_model(exported(family) / "export", tmp_path / "b", threshold=0.3)
    bundle = Bundle(tmp_path / "b")
    assert_same_logits(bundle, Model(bundle.weights, ReferenceBackend(bundle.spec, 64)))
    choices = [Choice(True, Cut(200, 200)), Choice(False, Cut(0, 0), spill=Spill(500, True))]
    assert_same_logits(bundle, with_choices(bundle, choices))


def rewritten(source, tmp_path, settings=None, change=lambda tensors: None):
    """By the gguf library, without what only our exports have."""
    reader, tensors = read_with_gguf(source, tmp_path)
    skipped = ("GGUF.", "general.architecture", "tokenizer.huggingface", "tokenizer.chat")
    values = {k: f.contents() for k, f in reader.fields.items() if not k.startswith(skipped)}
    path, family = tmp_path / "published.gguf", reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, family)
    for key, value in (values | (settings or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    change(arrays := {name: np.array(tensor.data) for name, tensor in tensors.items()})
    for name, array in arrays.items():
        kind = gguf.GGMLQuantizationType.Q8_0 if array.dtype == np.uint8 else None
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(b"PWRI" + path.read_bytes()[4:])
    return path


def test_a_byte_level_tokenizer_is_rebuilt(exported, tmp_path):
    pipeline.import_model(rewritten(exported("opt") / "export" / FILE, tmp_path), tmp_path / "b")
    tokenizer, text = Bundle(tmp_path / "b").tokenizer, f"{SENTENCE}</s>{tiny.TEXT[:2000]}"
    assert tokenizer.encode(text) == tiny.make_tokenizer("opt").encode(text)
    assert tokenizer.decode(tokenizer.encode(SENTENCE)) == SENTENCE
    assert tokenizer.settings.end_tokens == (1,)


def test_a_sentencepiece_tokenizer_is_rebuilt_and_written_back(exported, pieces, tmp_path):
    original, numbers = sentencepiece.SentencePieceProcessor(str(pieces)), range(tiny.VOCABULARY)
    settings = {
        "model": "llama",
        "tokens": [original.id_to_piece(n) for n in numbers],
        "scores": [original.get_score(n) for n in numbers],
        "token_type": [2, 3, 3] + [6 if original.is_byte(n) else 1 for n in numbers[3:]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    path = rewritten(exported("bamboo") / "export" / FILE, tmp_path, named)
    pipeline.import_model(path, tmp_path / "b")
    tokenizer, text = Bundle(tmp_path / "b").tokenizer, SENTENCE + tiny.TEXT[:2000]
    assert tokenizer.encode(text) == [1, *original.encode(text)]
    assert tokenizer.decode(tokenizer.encode(text)) == text

    Vocabulary(tokenizer).add_to(writer := gguf.GGUFWriter(None, "llama"))
    written = {key.rpartition(".")[2]: field.value for key, field in writer.kv_data[0].items()}
    assert all(written[key] == settings[key] for key in settings.keys() - {"scores"})
    merged = [n for n in numbers[259:] if len(settings["tokens"][n]) > 1]
    ours, theirs = (np.take(each["scores"], merged).argsort() for each in (written, settings))
    assert np.array_equal(ours, theirs)


def test_added_tokens_and_eight_bit_weights_are_kept(exported, tmp_path):
    source = exported("bamboo") / "export" / FILE
    fields = read_with_gguf(source, tmp_path)[0].fields
    settings = {
        k: fields[k].contents() for k in fields if k.endswith(("tokens", "_type", "merges"))
    }
    settings["tokenizer.ggml.tokens"][0], settings["tokenizer.ggml.token_type"][0] = "<|tool|>", 4

    def to_eight_bits(tensors):
        for name in (name for name in tensors if ".ffn_" in name and tensors[name].ndim == 2):
            tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType.Q8_0)

    path = rewritten(source, tmp_path, settings, to_eight_bits)
    assert pipeline.import_model(path, tmp_path / "b").manifest.weights == "q8_0"
    assert Bundle(tmp_path / "b").tokenizer.encode("<|tool|>") == [0]


def test_an_import_never_replaces_a_calibrated_bundle(hotcold, exported, tmp_path):
    folder = shutil.copytree(exported("opt"), tmp_path / "copy")
    pipeline.train(folder / "work", max_kl=0), pipeline.solve(folder / "work")
    pipeline.bundle(folder / "work", tmp_path / "b")
    given = (folder / "model", "-o", tmp_path / "b")
    predictors = folder / "export/predictors"
    hotcold("import", *given, "--predictors", predictors).assert_refused("a calibrated bundle")
    hotcold("prepare", *given, "--dense").assert_refused("a calibrated bundle")


def test_a_falcon_with_one_norm_uses_it_for_both_blocks(exported, tmp_path):
    def drop_second_norms(tensors):
        for name in [name for name in tensors if "attn_norm_2" in name]:
            del tensors[name]

    path = rewritten(exported("falcon") / "export" / FILE, tmp_path, change=drop_second_norms)
    pipeline.import_model(path, tmp_path / "b")
    pipeline.import_model(path, tmp_path / "b", activation="fatrelu:0.01")
    bundle, wanted = Bundle(tmp_path / "b"), exportable.make_model("falcon").transformer.h[1].ln_mlp
    assert bundle.spec.ffns[1].activation_threshold == 0.01
    for block in bundle.weights.decoder[1]:
        assert np.array_equal(block.norm.gain, wanted.weight)


def test_rope_scaling_leaves_the_files_context_as_it_is(exported, tmp_path):
    source = exported("bamboo") / "export" / FILE
    scaling = {"bamboo.rope.scaling.type": "linear", "bamboo.rope.scaling.factor": 4.0}
    plain = GgufModel(source, None).spec
    scaled = GgufModel(rewritten(source, tmp_path, scaling), None).spec
    assert set(scaled.attentions[0].rotary.stretch) == {4}
    assert scaled.max_context == plain.max_context


@pytest.mark.parametrize(
    ("settings", "change", "phrase"),
    [
        ({"bamboo.rope.scaling.type": "yarn"}, {}, "'yarn' RoPE scaling"),
        ({"bamboo.embedding_length": 2**20}, {}, "token_embd.weight has the shape"),
        ({"bamboo.block_count": 3}, {}, "is missing"),
        ({"bamboo.attention.head_count": 0}, {}, "impossible value"),
        ({}, {"blk.0.attn_q.bias": np.ones(64, np.float32)}, "attn_q.bias' is not part"),
        ({}, {"blk.1.fc2.weight": np.ones((1024, 32), np.float16)}, "fc2.weight has the shape"),
    ],
)
def test_files_that_would_run_wrongly(hotcold, exported, tmp_path, settings, change, phrase):
    source = exported("bamboo") / "export" / FILE
    path = rewritten(source, tmp_path, settings, lambda tensors: tensors.update(change))
    hotcold("import", path, "-o", tmp_path / "b").assert_refused(phrase)
    assert not (tmp_path / "b").exists()


def test_bad_requests(hotcold, exported, checkpoint, tmp_path):
    folder, output = shutil.copytree(exported("opt"), tmp_path / "copy"), ("-o", tmp_path / "b")
    file, predictors = folder / "export" / FILE, folder / "export/predictors"
    hotcold("import", folder / "model", *output).assert_refused("--predictors")
    hotcold("import", file, *output, "--predictors", predictors).assert_refused("its own")
    hotcold("import", file, *output, "--threshold", "nan").assert_refused("not a threshold")
    hotcold("import", file, *output, "--activation", "silu").assert_refused("are for ReLU")
    hotcold("import", "no/model", *output, "--predictors", "typo").assert_refused("typo is not")
    hotcold("prepare", file, *output).assert_refused("hotcold import")
    others = exported("llama") / "export/activation"
    hotcold("import", file, *output, "--counts", others).assert_refused("an extra activation_10.pt")
    for name, phrase in ("llama-silu", "--activation relu"), ("opt", "has a tensor of shape"):
        hotcold("import", checkpoint(name), *output, "--predictors", predictors).assert_refused(
            phrase
        )

    command = ("import", folder / "model", *output, "--predictors", predictors)
    torch.save({"fc1.weight": shutil.rmtree}, predictors / "model_1.pt")
    hotcold(*command).assert_refused("model_1.pt", "more than tensors")
    (predictors / "model_1.pt").unlink()
    hotcold(*command).assert_refused("no model_1.pt")

    content = file.read_bytes()
    for start, phrase in (b"GGUF", "llama.cpp file"), (b"PWRI\4", "version 4"), (b"vers", "not a"):
        file.write_bytes(start + content[len(start) :])
        hotcold("import", file, *output).assert_refused(phrase)
    assert not (tmp_path / "b").exists()
