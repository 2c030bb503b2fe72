"""run, calibrate, list and rm, and stored names in the other commands."""

import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf_files
import numpy as np
import pytest
import transformers
import typer
from clients import serve_models
from folders import edit_json
from hotcold.cli.main import app
from hotcold.pipeline.quantizing.nearest import encode_nearest
from hotcold.pipeline.sources.families import describe
from hotcold.pipeline.storing import making, outlook
from hotcold.runtime import Devices, Engine
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.formats import encode
from hotcold.runtime.server.loader import Loader
from hotcold.runtime.server.stored_models import StoredModels
from hotcold.solver.hardware import GIB, PROFILES

pytestmark = pytest.mark.usefixtures("empty_store")
ASK = ("Hi", "-n", 4, "--temp", 0, "-t", 1)


@pytest.fixture
def model(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(checkpoint("llama-silu"), tmp_path / "My Model")


def answer_of(folder):
    engine = Engine(folder, threads=1)
    prompt = engine.chat_prompt([{"role": "user", "content": "Hi"}])
    return engine.generate(prompt, max_tokens=4).text


def listed(hotcold):
    return {model.pop("name"): model for model in hotcold("list", "--json").json["models"]}


def test_a_folder_is_stored_once_and_then_known_by_its_name(hotcold, model):
    assert listed(hotcold) == {} and "hotcold run MODEL" in hotcold("list").err
    first = hotcold("run", model.name, *ASK)
    assert "dense, q8_0" in first.err and "hotcold calibrate my-model" in first.err
    entry = store.get("my-model")
    Bundle(entry.folder).verify()
    assert first.out == answer_of(entry.folder) + "\n"
    facts = listed(hotcold)["my-model"]
    assert (facts["source"], facts["calibrated"], facts["bytes"]) == (
        str(model),
        False,
        entry.bytes,
    )
    assert "my-model" in hotcold("list").out

    shutil.rmtree(model)
    for spelling in (model.name, model, "My-Model"):
        again = hotcold("run", spelling, *ASK)
        assert again.out == first.out and "Estimated" not in again.err
    assert store.entries() == [entry]

    hotcold("rm", "my-model", "other").assert_refused("No stored model is named other")
    assert hotcold("rm", "my-model").out == "Removed my-model.\n"
    assert not any(store.root().iterdir())


def test_a_changed_checkpoint_is_stored_again_and_a_touched_one_is_not(hotcold, model):
    hotcold("run", model, *ASK)
    first = store.get("my-model")
    (model / "README.md").write_text("Notes")
    assert hotcold("run", model, *ASK).status == 0 and store.get("my-model").folder == first.folder
    edit_json("config.json", lambda config: config.update(rms_norm_eps=0.01))(model)
    assert "another version" in hotcold("run", model, *ASK).err
    assert store.get("my-model").manifest().source_config["rms_norm_eps"] == 0.01


def test_models_of_one_name_do_not_replace_each_other(hotcold, model):
    twin = shutil.copytree(model, Path("newer") / model.name).absolute()
    hotcold("run", model, *ASK)
    hotcold("run", twin, *ASK, "--name", "my-model").assert_refused("another model named my-model")
    hotcold("run", twin, *ASK)
    hotcold("run", "my-model", *ASK, "--weights", "f16", "--name", "wide")
    assert {name: (m["source"], m["weights"]) for name, m in listed(hotcold).items()} == {
        "my-model": (str(model), "q8_0"),
        "newer-my-model": (str(twin), "q8_0"),
        "wide": (str(model), "f16"),
    }
    assert "Estimated" not in hotcold("run", model, *ASK, "--weights", "f16").err
    hotcold("rm", model).assert_refused("my-model, wide")


def test_a_quantised_gguf_keeps_its_format(hotcold, model):
    whole_blocks = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.from_pretrained(model, **whole_blocks, **heads)
    contents = gguf_files.from_llama(transformers.LlamaForCausalLM(config).requires_grad_(False))
    file = gguf_files.write(Path("Tiny-Q4_0.gguf"), *contents, gguf_files.Kind.Q4_0)
    assert "dense, q4_0" in hotcold("run", file, *ASK).err
    assert listed(hotcold)["tiny-q4_0"]["weights"] == "q4_0"


def test_a_bundle_runs_where_it_is_unless_it_is_given_a_name(hotcold, bundle, monkeypatch):
    expected = answer_of(bundle) + "\n"
    assert hotcold("run", bundle, *ASK).out == expected and not store.root().exists()
    assert hotcold("run", bundle, *ASK, "--name", "kept").out == expected
    assert listed(hotcold)["kept"]["calibrated"]
    hotcold("run", bundle, "--weights", "q4_0").assert_refused("is a bundle already")
    hotcold("run", "kept", "--weights", "q4_0").assert_refused("is calibrated", "hotcold rm kept")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert hotcold("run", "kept", *ASK[1:]).out == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--name", "../up"), "cannot name a model"),
        (("--weights", "mixed"), "need calibration"),
        (("--weights", "q5"), "q5"),
        (("-c", 10**7), "outside this model's range"),
        (("--device", "tpu"), "not a device"),
        (("--device", "cuda"), "GPU"),
        (("--ram-budget", "1KiB"), "does not fit"),
        (("--top-p", 7), "top"),
        (("--revision", "v1"), "no revisions"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(hotcold, model, arguments, cause):
    hotcold("run", model, "Hi", *arguments).assert_refused(cause)
    assert store.names() == []


def test_odd_names_are_refused_and_remove_nothing(hotcold, bundle, monkeypatch):
    store.add("kept", bundle)
    monkeypatch.chdir(bundle)
    hotcold("rm", "").assert_refused("empty")
    for command in ("rm", "run", "inspect"):
        hotcold(command, "~no-such-user/model").assert_refused("home folder")
    assert store.names() == ["kept"]


def test_a_prompt_that_spells_a_command_is_answered(hotcold, bundle):
    assert "tokens/s" in hotcold("run", bundle, "/exit", *ASK[1:]).err


def test_an_interrupted_first_run_is_shown_and_resumed(hotcold, model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("hotcold.pipeline.stages.bundling.list_files", interrupt)
        assert hotcold("run", model, *ASK).status == 130
    assert "my-model is unfinished" in hotcold("list").err and listed(hotcold) == {}
    monkeypatch.setattr("hotcold.pipeline.stages.bundling.write_tensors", interrupt)
    assert hotcold("run", model, *ASK).status == 0
    Bundle(store.get("my-model").folder).verify()


def test_the_calibrated_bundle_takes_the_place_of_one_being_served(hotcold, model, monkeypatch):
    dense = hotcold("run", model, *ASK).out
    hotcold("solve", "my-model", "-c", 100)
    old, prepare = store.get("my-model"), making.prepare
    body = {"model": "my-model", "messages": [{"role": "user", "content": "Hi"}]}

    def served():
        reply = client("/v1/chat/completions", body | {"max_tokens": 4, "temperature": 0})
        return reply.json["choices"][0]["message"]["content"]

    def prepare_while_serving(*arguments, **options):
        result = prepare(*arguments, **options)
        assert served() + "\n" == dense and store.entries() == [old]
        return result

    monkeypatch.setattr(making, "prepare", prepare_while_serving)
    with serve_models(StoredModels(Loader(threads=1))) as client:
        result = hotcold("calibrate", "my-model", "--tokens", 200, "--weights", "f16")
        assert "Total KL from the float model" in result.out, result.err
        new = store.get("my-model")
        assert served() == answer_of(new.folder)
        assert new.folder in client.models.residents
    assert new.manifest().is_calibrated and Bundle(new.folder).placement.context == 100
    assert [path for path in new.folder.parent.iterdir() if path.is_dir()] == [new.folder]
    assert "is calibrated" in hotcold("calibrate", model).out
    assert hotcold("run", model, *ASK).status == 0 and store.entries() == [new]


def test_every_command_that_takes_a_bundle_takes_a_stored_name(hotcold, model, bundle):
    hotcold("run", model, *ASK, "--name", "mine")
    Path("mine").mkdir()  # which is no bundle, and so hides nothing
    taking = {
        name: argument
        for name, command in typer.main.get_command(app).commands.items()
        for argument in command.params
        if "BUNDLE" in (argument.metavar or "").upper() or argument.name == "bundle"
    }
    assert {"generate", "chat", "serve", "eval", "solve", "export", "bench"} <= taking.keys()
    (store.root() / "broken").mkdir()
    (store.root() / "broken" / store.ENTRY).write_text("{")
    for name in taking:
        hotcold(name, "broken", *["-o", "x"] * (name == "export")).assert_refused("rm broken")

    assert hotcold("inspect", "mine", "--json").json["weights"] == "q8_0"
    assert hotcold("refresh", "mine", "--json").json["changed"] == []
    shutil.copytree(bundle, "mine", dirs_exist_ok=True)
    assert hotcold("inspect", "mine", "--json").json["weights"] == "f16"


def test_the_forecast_sees_an_emulated_gpu(emulate):
    emulate(8 * GIB)
    assert 7 * GIB < sum(outlook.this_machine(Devices(), None, 1).vram) <= 8 * GIB


def llama(layers):
    """Of 67M parameters a layer."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    return describe(config.to_dict(), None).spec


@pytest.mark.parametrize(
    ("layers", "vram", "devices", "weights"),
    [
        (12, 0, {}, "q8_0"),  # under 1B
        (12, 0, {"ram_budget": "900MiB"}, "q4_0"),
        (24, 0, {}, "q4_0"),
        (24, 8 * GIB, {}, "q8_0"),
        (24, 8 * GIB, {"device": "cpu"}, "q4_0"),
        (24, 8 * GIB, {"vram_budget": "0"}, "q4_0"),
    ],
)
def test_weights_are_chosen_for_the_machine(monkeypatch, layers, vram, devices, weights):
    if vram:
        gpus = SimpleNamespace(budgets=(vram,), hardware=PROFILES["rtx3060"])
        monkeypatch.setattr(outlook, "gpus_at_hand", lambda *_: gpus)
    monkeypatch.setattr(outlook, "ram_at_hand", lambda: 16 * GIB)
    chosen = outlook.choose(llama(layers), None, outlook.this_machine(Devices(**devices), 64, 1))
    assert chosen.weights == weights and not chosen.cost.disk_bytes
    assert bool(chosen.cost.vram_bytes) == (bool(vram) and not devices)


@pytest.mark.parametrize("format", ["q4_0", "nl4", "f16"])
def test_threads_and_transposing_change_no_byte(format):
    matrix = np.random.default_rng(0).standard_normal((1100, 700), np.float32)
    for view in (matrix, matrix.T, matrix[:1003, 5:].T, matrix[::2].T):
        assert np.array_equal(encode_nearest(view, format), encode(view, format))
