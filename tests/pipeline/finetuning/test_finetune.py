"""`hotcold finetune` from end to end, on tiny random models."""

import json
import shutil
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from conftest import ON_REAL_GPU
from hotcold import pipeline
from hotcold.data.traces import Sample
from hotcold.pipeline.evaluation.scoring import text_fingerprint
from hotcold.pipeline.finetuning import budget, end_to_end, layerwise, phases, text
from hotcold.pipeline.storage.checksums import checksum_file
from hotcold.runtime import HotcoldError
from hotcold.runtime.system.files import sha256
from safetensors.torch import load_file, save_file
from stock_logits import float_logits
from stock_scores import assert_reports, held_out_windows, stock_scores

QUICK = {"tokens": 6000, "end_to_end": 0.3, "device": "cpu"}


def flags(options):
    return [
        str(x) for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)
    ]


def hashes(folder):
    return {path.name: sha256(path) for path in folder.iterdir() if path.is_file()}


def weights_hash(folder):
    return sha256(folder / "model.safetensors")


def tokens_of(prose):
    return torch.tensor(
        [tiny.make_tokenizer("llama").encode(prose.read_text("utf-8")[:3000])[:256]]
    )


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("llama-silu")


@pytest.fixture(scope="module")
def converted(source, texts, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("converted") / "relu", hashes(source)
    record = pipeline.finetune(source, folder, data=texts[0], **QUICK)
    assert hashes(source) == before
    return folder, record


@pytest.fixture(scope="module")
def by_layers(source, texts, tmp_path_factory):
    """In float32 on any CPU, so that its scores can be checked closely."""
    folder = tmp_path_factory.mktemp("by_layers")
    with held_out_windows() as windows, pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "choose_dtype", lambda _: torch.float32)
        record = pipeline.finetune(source, folder, data=texts[0], tokens=30_000, end_to_end=0)
    return folder, record, windows["calibration.txt"]


def test_stock_transformers_finds_it_sparse_and_better_than_a_threshold(by_layers, source, texts):
    folder, record, windows = by_layers
    assert "the model's own text" in record.text_tokens
    assert record.held_out[0].sparsity == pytest.approx(0.8, abs=0.03)
    assert_reports(record, stock_scores(folder, source, windows))
    other_text = stock_scores(folder, source, tokens_of(texts[1]))
    assert other_text["sparsity"] == pytest.approx(0.8, abs=0.06)

    def threshold(model):
        def largest(gates):
            return torch.nn.functional.silu(gates) * (
                gates > gates.quantile(other_text["sparsity"])
            )

        for layer in model.model.layers:
            layer.mlp.act_fn.forward = largest

    assert other_text["kl"] < stock_scores(source, source, tokens_of(texts[1]), threshold)["kl"]


def test_its_scores_name_their_text(by_layers):
    _, record, windows = by_layers
    samples = [Sample(tokens, 0) for tokens in windows.tolist()]
    for (score,) in record.after_layers, record.held_out:
        assert score.tokens == sum(sample.scored for sample in samples)
        assert score.text_fingerprint == text_fingerprint(samples)


def test_a_saved_model_that_is_not_the_one_scored_is_caught(by_layers, source):
    def weaken(model):
        model.model.layers[0].mlp.down_proj.weight *= 0.99

    folder, record, windows = by_layers
    with pytest.raises(AssertionError, match=r"^kl"):
        assert_reports(record, stock_scores(folder, source, windows, weaken))


def test_it_is_an_ordinary_checkpoint_with_a_record(converted, source):
    folder, _ = converted
    assert {p.name for p in folder.glob("[!.]*")} == {*hashes(source), "finetune.json"}
    assert not list(folder.glob(".partial*"))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
    stored = json.loads((folder / "finetune.json").read_text())
    assert (stored["version"], stored["model"]) == (1, source.name)
    assert stored["recipe"]["activation"]["name"] == "relu"
    assert stored["end_to_end_tokens"] >= 1800

    sample, model = Sample(list(range(5, 90)), 1), transformers.AutoModelForCausalLM
    wanted = tiny.reference_logits(model.from_pretrained(folder), sample.inputs)
    np.testing.assert_allclose(float_logits(folder, [sample]), wanted, atol=2e-4)


def test_the_saved_model_scores_as_the_trained_one_did(source, texts, tmp_path, monkeypatch):
    """In float32, which is also what a CPU without bfloat16 runs."""
    monkeypatch.setattr(budget, "choose_dtype", lambda _: torch.float32)
    options = QUICK | {"batch": 2, "accumulate": 2, "gradient_checkpointing": True}
    with held_out_windows() as windows:
        record = pipeline.finetune(source, tmp_path, data=texts[0], **options)
    assert_reports(record, stock_scores(tmp_path, source, windows["calibration.txt"]))
    assert record.precision == "float32"
    assert record.held_out[0].perplexity < record.after_layers[0].perplexity


@pytest.mark.parametrize("activation", ["fatrelu:0.05", "drelu"])
def test_other_rectifiers_fail_in_transformers_and_run_in_hotcold(
    hotcold, source, texts, tmp_path, activation
):
    out, options = tmp_path / "out", flags(QUICK | {"activation": activation, "data": texts[0]})
    record = hotcold("finetune", source, "-o", out, "--json", *options).json
    assert record["held_out"][0]["sparsity"] == pytest.approx(0.8, abs=0.04)
    name = activation.partition(":")[0]
    config = json.loads((out / "config.json").read_text())
    assert config["hidden_act"] == name
    assert config.get("hidden_act_param") == (0.05 if name == "fatrelu" else None)
    with pytest.raises(KeyError, match=name):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    traced = pipeline.trace(out, tmp_path / "work", data=texts[0], tokens=1000)
    assert 1 - np.mean(traced.firing) == pytest.approx(0.8, abs=0.04)


def test_a_relu_model_gets_sparser_within_a_budget_of_minutes(hotcold, converted, texts, tmp_path):
    command = ("finetune", converted[0], "--data", texts[0], "--device", "cpu", "-o")
    result = hotcold(*command, tmp_path / "out", "--minutes", 0.05)
    assert "Held-out text" in result.out and "Layer 1 of 2, on calibration.txt" in result.err
    record = json.loads((tmp_path / "out" / "finetune.json").read_text())
    assert record["held_out"][0]["sparsity"] > 0.84  # from 0.8, however few steps there were
    assert record["seconds"] >= 3
    refused = hotcold(*command, tmp_path / "denser", "--sparsity", 0.5, "--tokens", 2048)
    refused.assert_refused("zero already", "--sparsity")


def test_an_interrupted_first_phase_resumes_to_the_same_weights(
    converted, source, texts, tmp_path, monkeypatch
):
    fit, fitted = layerwise.fit, []

    def interrupted(*arguments):
        fitted.append(arguments)
        if len(fitted) == 2:
            raise KeyboardInterrupt
        fit(*arguments)

    monkeypatch.setattr(layerwise, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pipeline.finetune(source, tmp_path, data=texts[0], **QUICK)
    assert not list(tmp_path.glob("[!.]*"))
    pipeline.finetune(source, tmp_path, data=texts[0], **QUICK)
    assert len(fitted) == 3
    assert weights_hash(tmp_path) == weights_hash(converted[0])


def write_zeros(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
    path.write_bytes(content)


@pytest.fixture(scope="module")
def all_but_exported(source, texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unexported")
    with mock.patch.object(phases, "export", side_effect=OSError), pytest.raises(OSError):
        pipeline.finetune(source, folder, data=texts[0], **QUICK)
    return folder


@pytest.mark.parametrize(
    ("names", "refitted"), [(["text", "shares"], 0), (["layer-0", "metric-0", "training"], 1)]
)
def test_only_what_is_damaged_is_redone(
    all_but_exported, converted, source, texts, tmp_path, capsys, names, refitted
):
    folder = shutil.copytree(all_but_exported, tmp_path / "out")
    for name in names:
        write_zeros(*folder.glob(f"*/.{name}.pt"))
    with mock.patch.object(layerwise, "fit", wraps=layerwise.fit) as fit:
        pipeline.finetune(source, folder, data=texts[0], **QUICK)
    assert capsys.readouterr().err.count("is damaged") == len(names)
    assert fit.call_count == refitted
    assert weights_hash(folder) == weights_hash(converted[0])

    write_zeros(folder / "model.safetensors")
    with pytest.raises(HotcoldError, match=r"model\.safetensors is damaged"):
        pipeline.finetune(source, folder, data=texts[0], **QUICK)


KILLED_AFTER_THREE_STEPS = """
import psutil
from hotcold.cli.main import main
from hotcold.pipeline.finetuning.end_to_end import EndToEnd
step = EndToEnd._step
EndToEnd._step = lambda s, b: step(s, b) if s.position.steps < 3 else psutil.Process().kill()
main()
"""


def test_a_killed_run_resumes_to_the_same_weights(hotcold, converted, source, texts, tmp_path):
    command = ["finetune", source, "-o", tmp_path, "--data", texts[0], *flags(QUICK)]
    script = [sys.executable, "-c", KILLED_AFTER_THREE_STEPS]
    killed = subprocess.run([*script, *command, "--save-minutes", "0"], capture_output=True)
    assert killed.returncode != 0 and b"Step 3, on calibration.txt" in killed.stderr
    assert not list(tmp_path.glob("[!.]*"))
    resumed = hotcold(*command, "--save-minutes", 0)
    assert resumed.status == 0 and "Resuming" in resumed.err and "Step 4" in resumed.err
    assert "Layer 1" not in resumed.err and "Step 3" not in resumed.err
    assert weights_hash(tmp_path) == weights_hash(converted[0])


def test_nan_stops_training_and_keeps_the_last_good_checkpoint(
    hotcold, converted, source, texts, tmp_path, monkeypatch
):
    loss = end_to_end.EndToEnd._loss
    command = ("finetune", source, "-o", tmp_path, "--data", texts[0], *flags(QUICK))
    with monkeypatch.context() as patch:
        patch.setattr(
            end_to_end.EndToEnd,
            "_loss",
            lambda self, tokens: loss(self, tokens) * (np.nan if self.position.steps == 2 else 1),
        )
        hotcold(*command, "--save-minutes", 0).assert_refused("NaN at step 3", "--learning-rate")
    (path,) = tmp_path.glob(f"*/{end_to_end.STATE}")
    state = torch.load(path, weights_only=True)
    assert state["position"]["steps"] == 2 and not (tmp_path / "config.json").exists()
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())

    good = path.read_bytes()
    path.write_bytes(good[:1000])
    for checksum in tmp_path.glob("*/.*.sha256"):  # as a folder from before there were any
        checksum.unlink()
    hotcold(*command).assert_refused("damaged", "Delete it")
    path.write_bytes(good)
    checksum_file(path).unlink()
    resumed = hotcold(*command)
    assert resumed.status == 0 and "Layer 1" not in resumed.err and "damaged" not in resumed.err
    assert weights_hash(tmp_path) == weights_hash(converted[0])


def test_a_wild_learning_rate_leaves_no_spoilt_checkpoint(hotcold, source, tmp_path):
    command = ("finetune", source, "-o", tmp_path, "--save-minutes", 0, *flags(QUICK))
    hotcold(*command, "--learning-rate", 1e30).assert_refused("NaN")
    assert hotcold(*command, "--json").json["held_out"][0]["kl"] < 0.2


def test_a_source_with_nan_is_refused(hotcold, source, tmp_path):
    damaged = shutil.copytree(source, tmp_path / "damaged")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, damaged / "model.safetensors")
    result = hotcold("finetune", damaged, "-o", tmp_path / "out", *flags(QUICK))
    result.assert_refused("not finite", "damaged")


def test_nan_in_a_layer_keeps_the_layers_before_it(source, tmp_path, monkeypatch):
    fit = layerwise.fit

    def diverging(ffn, *arguments):
        fit(ffn, *arguments)
        ffn.down.weight.mul_(np.nan if list(tmp_path.glob("*/.layer-*")) else 1)

    monkeypatch.setattr(layerwise, "fit", diverging)
    with pytest.raises(HotcoldError, match="NaN in layer 2"):
        pipeline.finetune(source, tmp_path, **QUICK)
    assert [path.name for path in tmp_path.glob("*/.layer-*")] == [".layer-0.pt"]


def test_nothing_is_written_over(hotcold, converted, source, texts, tmp_path):
    (link := tmp_path / "link").symlink_to(source)
    before = hashes(source)
    for output in (source, source / "inside", source.parent, link):
        hotcold("finetune", source, "-o", output).assert_refused("overlap the source")
    hotcold("finetune", converted[0], "-o", converted[0]).assert_refused("overlap the source")
    other = shutil.copytree(source, tmp_path / "other")
    hotcold("finetune", source, "-o", other).assert_refused("not empty")
    assert hashes(source) == hashes(other) == before and not (source / "inside").exists()

    before = hashes(converted[0])
    command = ("finetune", source, "-o", converted[0], "--data", texts[0], *flags(QUICK))
    assert "up to date" in hotcold(*command).err
    for change in (("--sparsity", 0.7), ("--l1", 1), ("--data", texts[1])):
        hotcold(*command, *change).assert_refused("made in another way")
    assert hashes(converted[0]) == before


@pytest.mark.parametrize(
    ("model", "options", "phrase"),
    [
        ("t5", {}, "decoder-only"),
        ("opt", {"activation": "drelu"}, "up matrix"),
        ("opt", {"activation": "silu"}, "Choose relu"),
        ("opt", {"activation": "fatrelu:x"}, "fatrelu:0.01"),
        ("opt", {"sparsity": 85}, "0.99"),
        ("opt", {"tokens": 5000, "minutes": 1}, "not both"),
        ("opt", {"tokens": 10}, "too few"),
        ("opt", {"minutes": "nan"}, "positive"),
        ("opt", {"end_to_end": 1}, "share"),
        ("opt", {"learning_rate": 0}, "above 0"),
        ("opt", {"accumulate": 0}, "1 or more"),
        ("opt", {"revision": "v2"}, "has no revisions"),
        ("opt", {"data": "absent.txt"}, "no such file"),
    ],
)
def test_bad_requests_are_refused_before_any_work(
    hotcold, checkpoint, tmp_path, model, options, phrase
):
    result = hotcold("finetune", checkpoint(model), "-o", tmp_path / "out", *flags(options))
    result.assert_refused(phrase)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("chats", [True, False])
def test_the_model_writes_some_of_its_text(source, tmp_path, monkeypatch, chats):
    source = shutil.copytree(source, tmp_path / "source")
    if not chats:
        (source / "chat_template.jinja").unlink()
    monkeypatch.setattr(phases, "_FEWEST_OWN", 0)
    monkeypatch.setattr(text, "_OWN_LENGTH", 24)
    write, written = phases.write_own_text, []
    monkeypatch.setattr(
        phases, "write_own_text", lambda *a: written.append(write(*a)) or written[0]
    )
    record = pipeline.finetune(source, tmp_path / "out", tokens=4000, end_to_end=0)
    assert record.text_tokens["the model's own text"] == written[0].numel() > 700
    words = tiny.make_tokenizer("llama").decode(written[0].flatten())
    assert (words.count("<s>user\n") > 20) == chats and len(written[0].unique()) > 100


def test_a_model_too_large_to_train_whole_is_converted_by_layers(
    hotcold, source, tmp_path, monkeypatch
):
    monkeypatch.setattr(budget, "training_bytes", lambda _: 2**50)
    command = ("finetune", source, "-o", tmp_path, "--tokens", 6000, "--json")
    hotcold(*command, "--end-to-end", 0.5).assert_refused("--end-to-end 0")
    result = hotcold(*command)
    assert "left out" in result.err and result.json["end_to_end_tokens"] == 0
    assert list(result.json["text_tokens"]) == ["built-in text"]
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".mlp." in name}


def test_two_processes_train_as_one_that_accumulates(source, texts, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without --multi_gpu it starts only one process. They use the CPU all the same.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += flags({"num-processes": 2, "main-process-ip": "127.0.0.1", "main-process-port": port})
    command = ["-m", "hotcold.cli", "finetune", source, "-o", tmp_path / "two", "--json"]
    command += flags(QUICK | {"data": texts[0]})
    result = subprocess.run([*launch, *command], stdout=subprocess.PIPE, timeout=300, check=True)
    record = json.loads(result.stdout)
    assert record["processes"] == 2

    one = pipeline.finetune(source, tmp_path / "one", data=texts[0], accumulate=2, **QUICK)
    assert record["end_to_end_tokens"] == one.end_to_end_tokens
    name = "model.layers.0.self_attn.o_proj.weight"  # which only the second phase moves
    start, together, alone = (
        load_file(folder / "model.safetensors")[name]
        for folder in (source, tmp_path / "two", tmp_path / "one")
    )
    share = 0.04 if one.precision == "float32" else 0.2
    assert (together - alone).norm() < share * (alone - start).norm()


@pytest.mark.skipif(not ON_REAL_GPU, reason="needs a GPU: make test-gpu")
def test_bfloat16_on_a_gpu(source, texts, tmp_path):
    options = QUICK | {"device": "cuda", "batch": 2, "gradient_checkpointing": True}
    with held_out_windows() as windows:
        record = pipeline.finetune(source, tmp_path, data=texts[0], **options)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert (record.device, record.precision) == ("cuda", "bfloat16" if native else "float32")
    assert_reports(record, stock_scores(tmp_path, source, windows["calibration.txt"]))
    other_text = stock_scores(tmp_path, source, tokens_of(texts[1]))
    assert other_text["sparsity"] == pytest.approx(0.8, abs=0.04) and other_text["kl"] < 0.15
