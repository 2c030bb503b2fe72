"""A program written for the first release keeps working: today's surface holds all of that one."""

import json
import shutil
from pathlib import Path

import pytest
import surface
from clients import serve
from folders import FIXTURES
from hotcold.pipeline.bench import machine
from hotcold.runtime import Engine
from hotcold.solver.hardware import Disk

RELEASED = json.loads((FIXTURES / "released/surface.json").read_text())


def assert_kept(released, today):
    assert released.keys() - today.keys() == set()
    broken = {name: surface.breaks(lines, today[name]) for name, lines in released.items()}
    assert {name: lines for name, lines in broken.items() if lines} == {}


def test_commands_and_flags():
    assert_kept(RELEASED["flags"], surface.flags())


def test_python_names():
    assert_kept(RELEASED["python"], surface.python_names())
    engine = Engine(FIXTURES / "v1/bundle", threads=1)
    assert engine.context == 256 and isinstance(engine.notice, str)


def test_routes_and_their_replies():
    with serve(FIXTURES / "v1/bundle") as client:
        assert_kept(RELEASED["routes"], surface.routes(client))


@pytest.mark.parametrize("name", surface.COMMAND_LINES)
def test_the_keys_of_a_commands_json(hotcold, exported, empty_cache, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    shutil.copy(FIXTURES / "released/text.txt", ".")
    Path("prompts.txt").write_text("A\nB\n")
    if name in ("export", "import"):
        shutil.copytree(exported("opt"), "exported")
    today = surface.keys(hotcold(*surface.COMMAND_LINES[name], "--json").json)
    assert surface.breaks(RELEASED["json"][name], today) == []


def test_the_keys_of_a_hardware_profile(hotcold, monkeypatch):
    monkeypatch.setattr(machine, "SHAPE", (64, 256, 2))
    monkeypatch.setattr(machine, "disk_speed", lambda afresh: Disk(1e9, 1e-6))
    today = surface.keys(hotcold("hardware", "-t", 1).json)
    assert surface.breaks(RELEASED["json"]["hardware"], today) == []


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda model, output=None, *, tokens=1, added=2: 0, []),
        (lambda model, output=None, tokens=1: 0, []),
        (lambda model, output=None: 0, ["tokens="]),
        (lambda model, output, *, tokens=1: 0, ["needs output"]),
        (lambda model, output=None, *, tokens=1, added: 0, ["needs added"]),
        (lambda model, added=2, output=None, *, tokens=1: 0, ["argument 2 is output"]),
    ],
)
def test_only_a_change_that_callers_would_feel_is_a_break(changed, broken):
    released = surface.parameters(lambda model, output=None, *, tokens=1: 0)
    assert surface.breaks(released, surface.parameters(changed)) == broken
