"""The text behind a bundle's own figure, and the model's own outputs."""

import shutil

import pytest
import tiny
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.calibration import splits
from hotcold.pipeline.calibration.samples import Author
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.workdir import Work
from hotcold.runtime.model.batch import BATCH
from safetensors.torch import load_file, save_file


def held_out(model, work, **options):
    pipeline.trace(model, work, **options)
    return {split: read_samples(work / "trace", split) for split in ("test", "tune", "fit")}


@pytest.mark.parametrize(
    ("name", "characters"), [("opt", 60_000), ("opt", 3000), ("opt", None), ("t5", 9000)]
)
def test_it_is_the_same_for_any_tokens(checkpoint, tmp_path, monkeypatch, name, characters):
    monkeypatch.setattr(splits, "_POOL", 30_000)  # so that more tokens read more of the text
    (tmp_path / "text.txt").write_text(tiny.TEXT[-(characters or 1) :], "utf-8")
    data = [tmp_path / "text.txt"] if characters else []
    few, many = (
        held_out(checkpoint(name), tmp_path / str(tokens), data=data, tokens=tokens)
        for tokens in (100, 900)
    )
    assert few["test"] == many["test"] and len(few["test"]) >= 4
    assert len(few["fit"]) < len(many["fit"]) or few["fit"][0].tokens != many["fit"][0].tokens


def test_no_word_of_it_is_fitted_or_tuned_on(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(10_000, 11_500))))
    found = held_out(checkpoint("opt"), tmp_path / "w", data=tmp_path / "text.txt", tokens=50_000)
    decode = Work(tmp_path / "w").tokenizer.decode
    words = {
        split: {word for each in own for word in decode(each.tokens).split() if len(word) == 5}
        for split, own in found.items()
    }
    assert len(words["test"]) > 100 and not words["test"] & (words["tune"] | words["fit"])
    assert len(set.union(*words.values())) > 1200


def test_a_short_source_is_still_fitted_on(checkpoint, texts, tmp_path):
    (tmp_path / "short.txt").write_text("~" * 1500)
    found = held_out(
        checkpoint("opt"), tmp_path / "w", data=[texts[0], tmp_path / "short.txt"], tokens=4000
    )
    decode = Work(tmp_path / "w").tokenizer.decode
    counts = {
        split: sum(decode(each.tokens).count("~") for each in own) for split, own in found.items()
    }
    assert 0 < counts["test"] < 350 and counts["fit"] > 750


def test_another_models_results_are_not_reused(prepared, checkpoint, texts, tmp_path):
    tuned = shutil.copytree(checkpoint("opt"), tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    changed = {name: own * (1.5 if "fc1" in name else 1) for name, own in tensors.items()}
    save_file(changed, tuned / "model.safetensors", {"format": "pt"})
    shutil.copytree(
        prepared("opt").work, tmp_path / "b.work", ignore=shutil.ignore_patterns("trace")
    )
    made = pipeline.prepare(
        tuned, tmp_path / "b", data=texts[0], tokens=300, max_kl=0, weights="f16"
    )
    assert made.manifest.against_float.kl < 1e-4


def test_answers_written_together_are_those_written_alone(prepared, tmp_path):
    work = Work(prepared("t5").work)
    author = Author(dense_model(work.checkpoint, "q8_0", tmp_path, 32), work.tokenizer, 32)
    sources = [[5 + i, 9 + 2 * i, 1] for i in range(2 * BATCH + 3)]
    openings = [([0, *source[:1] * (i % 20)], source) for i, source in enumerate(sources)]
    alone = [author.continue_(*opening) for opening in openings]
    assert len({len(tokens) - len(own[0]) for tokens, own in zip(alone, openings, strict=True)}) > 9
    assert [sample.tokens for sample in author.continuations(openings)] == alone
