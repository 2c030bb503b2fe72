"""The extension for text-generation-webui, with a stand-in for the web UI's shared state."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from clients import held_back, serve, wait_until
from hotcold.runtime import Engine
from hotcold.runtime.server import exchange

SCRIPT = Path(__file__).parents[3] / "integrations/text-generation-webui/script.py"
STATE = {
    **dict.fromkeys(("do_sample", "auto_max_new_tokens", "dynamic_temperature"), False),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "ban_eos_token"), True),
    **dict.fromkeys(("temperature", "repetition_penalty", "dynatemp_low", "dynatemp_high"), 1),
    **dict.fromkeys(("custom_token_bans", "grammar_string"), ""),
    "repetition_penalty_range": 1024,
    "truncation_length": 8192,
    "max_new_tokens": 8,
    "seed": -1,
}


@pytest.fixture(scope="module")
def client(prepared):
    with serve(prepared("llama-relu").bundle, api_key="secret", context=64) as client:
        yield client


@pytest.fixture
def webui(client, monkeypatch):
    shared = SimpleNamespace(settings={}, args=SimpleNamespace(), stop_everything=False)
    monkeypatch.setitem(sys.modules, "modules", SimpleNamespace(shared=shared))
    monkeypatch.setenv("HOTCOLD_API_KEY", "secret")
    shared.extension = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    shared.extension.params["url"] = client.url + "/"
    shared.extension.setup()
    return shared


def test_it_becomes_the_model(webui, client):
    assert (type(webui.model).__name__, webui.args.loader) == ("LlamaServer", "llama.cpp")
    assert (webui.model_name, webui.settings["truncation_length"]) == ("tiny", 64)
    assert webui.settings["instruction_template_str"] == client.service.chat_format.template
    assert webui.extension.state_modifier(STATE)["truncation_length"] == 64
    assert webui.tokenizer.decode(webui.tokenizer.encode("A café")) == "A café"


def test_it_generates_what_the_engine_does(webui, client):
    engine, letters = Engine(client.service.runner.bundle.folder), "root ::= [a-z]{99}"
    wanted = engine.generate("The", max_tokens=8, grammar=letters)
    state = STATE | {"grammar_string": letters}
    texts = list(webui.model.generate_with_streaming("The", state))
    assert (texts[-1], len(set(texts))) == (wanted.text, 8)
    banned = state | {"custom_token_bans": f"{wanted.token_ids[0]}, "}
    assert webui.model.generate("The", banned) not in ("", wanted.text)
    likeliest = webui.model.get_logits("The", STATE, n_probs=25, use_samplers=False)[0]
    assert [likeliest["id"]] == engine.generate("The", max_tokens=1).token_ids
    held = {"grammar_string": 'root ::= "yes"', "ban_eos_token": False}
    for skip in (True, False):
        assert webui.model.generate("The", STATE | held | {"skip_special_tokens": skip}) == "yes"


def test_a_long_prompt_loses_its_beginning(webui):
    assert webui.model.generate("word " * 100, STATE)
    assert webui.model.last_prompt_token_count == 64 - 8


def test_stop_is_heard_before_the_first_token(webui, client, monkeypatch):
    monkeypatch.setattr(exchange, "SILENT_SECONDS", 0.005)
    webui.stop_everything = True
    with held_back(client):
        assert webui.model.generate("The", STATE) == ""
        wait_until(lambda: not client.service.exchanges)


def test_the_servers_refusals_are_passed_on(webui, monkeypatch):
    with pytest.raises(RuntimeError, match="xtc_probability is not supported"):
        webui.model.generate("The", STATE | {"xtc_probability": 0.5})
    monkeypatch.delenv("HOTCOLD_API_KEY")
    with pytest.raises(RuntimeError, match="API key"):
        webui.extension.setup()
