"""Whose sampling settings `chat` and `generate` use."""

import io
import sys

import pytest
from folders import edit_json
from hotcold.runtime.generate.runner import Runner

STATED = {"temperature": 0.25, "top_k": 1, "repeat_penalty": 1.5}


@pytest.mark.parametrize(
    ("stated", "options", "wanted"),
    [
        ({}, (), (0.7, 40, 0.95, 1)),
        (STATED, (), (0.25, 1, 0.95, 1.5)),
        (STATED, ("--temp", 0.7, "--top-k", 0, "--top-p", 0.5), (0.7, 0, 0.5, 1.5)),
    ],
)
def test_an_option_wins_then_the_model_then_the_default(
    hotcold, bundle, monkeypatch, stated, options, wanted
):
    edit_json("manifest.json", lambda manifest: manifest.update(sampling=stated))(bundle)
    submit, jobs = Runner.submit, []
    monkeypatch.setattr(Runner, "submit", lambda *given: jobs.append(given[1]) or submit(*given))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    assert hotcold("chat", bundle, "-n", 2, *options).status == 0
    (used,) = [job.sampling for job in jobs]
    assert (used.temperature, used.top_k, used.top_p, used.repeat_penalty) == wanted


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ((), (0, 0, 1)),
        (("--temp", 0), (0, 0, 1)),
        (("--temp", 0.9), (0.9, 1, 1.5)),
        (("--temp", 0.9, "--top-k", 0), (0.9, 0, 1.5)),
    ],
)
def test_generate_is_greedy_unless_given_a_temperature(
    hotcold, bundle, monkeypatch, options, wanted
):
    edit_json("manifest.json", lambda manifest: manifest.update(sampling=STATED))(bundle)
    run, jobs = Runner.run, []
    monkeypatch.setattr(Runner, "run", lambda *given: jobs.extend(given[1]) or run(*given))
    assert hotcold("generate", bundle, "-p", "Hello", "-n", 2, *options).status == 0
    (used,) = [job.sampling for job in jobs]
    assert (used.temperature, used.top_k, used.repeat_penalty) == wanted


def test_inspect_gives_the_commit_and_the_settings(hotcold, bundle):
    stated = {"commit": "a" * 40, "sampling": STATED}
    edit_json("manifest.json", lambda manifest: manifest.update(stated))(bundle)
    assert hotcold("inspect", bundle, "--json").json.items() >= stated.items()
