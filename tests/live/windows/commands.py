"""hotcold.exe as a user runs it, in folders whose names have spaces and accents."""

import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from clients import Client, serve
from folders import contents
from hotcold.runtime import Engine
from mock_hub import Repo, writable_hub

from . import answers

EXE = Path(sys.executable).parent / "Scripts/hotcold.exe"
ODD = "modèle 猫 [v2] 100%"
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
# Ctrl-C reaches every process of a console. This one has a console to itself and its command.
AT_THE_KEYBOARD = """
import os, signal, subprocess, sys
signal.signal(signal.SIGINT, lambda *_: None)
command = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=1, stderr=2)
sys.stdin.readline()
os.kill(0, signal.CTRL_C_EVENT)
sys.exit(command.wait())
"""


def run(*arguments, typed=b"", status=0, **options):
    command = [EXE, *map(str, arguments)]
    result = subprocess.run(command, input=typed, capture_output=True, timeout=600, **options)
    assert result.returncode == status, result.stderr.decode()
    return result.stdout.decode(), result.stderr.decode()


@contextmanager
def started(*arguments):
    """A line written to it presses Ctrl-C."""
    command = [sys.executable, "-c", AT_THE_KEYBOARD, EXE, *map(str, arguments)]
    with subprocess.Popen(command, creationflags=subprocess.CREATE_NO_WINDOW, **PIPES) as process:
        yield process


@pytest.fixture
def odd(bundle):
    return bundle.rename(bundle.with_name(ODD))


@pytest.fixture
def on_linux(prepared):
    return answers.recorded(Path.home(), prepared("llama-relu").bundle)["greedy"].tolist()


def test_generating_from_a_file_that_notepad_wrote(odd, on_linux):
    (odd.parent / "invite é.txt").write_text(answers.PROMPT + "\n", "utf-8-sig")
    out, _ = run("generate", f"{ODD}\\", "-f", "invite é.txt", "-n", 16, "--json", cwd=odd.parent)
    assert json.loads(out)["token_ids"] == on_linux


def test_a_prompt_is_not_expanded(odd):
    prompt = "~ %PATH% costs $$ in 猫"
    out, _ = run("generate", odd, "-p", prompt, "-n", 8, "--json")
    assert json.loads(out)["token_ids"] == Engine(odd).generate(prompt, max_tokens=8).token_ids


def test_redirected_text_is_the_models_own_in_utf_8(odd):
    grammar = r'root ::= "é猫\r\nb\nc"'
    out, _ = run("chat", odd, "--grammar", grammar, typed="Łódź\r\nagain\r\n".encode())
    assert out == "é猫\r\nb\nc\n" * 2


def test_a_reader_that_has_left_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([EXE, "--version"], **PIPES | {"stdout": writer})
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_the_disk_tier_is_measured_and_read_directly(bundle, tight, on_linux, tmp_path):
    environment = os.environ | {"HOTCOLD_DISK": str(folder := tmp_path / ODD)}
    options = ("-p", answers.PROMPT, "-n", 16, "--ram-budget", tight.ram_budget, "--json")
    out, err = run("generate", bundle, *options, "--reset-gpu-index", env=environment)
    assert json.loads(out)["token_ids"] == on_linux
    assert "read from the disk." in err
    assert {path.suffix for path in folder.glob("[!.]*")} == {".json", ".v2"}


def test_a_prompt_cache_outlives_its_process(odd):
    options = ("-p", "word " * 50, "-n", 4, "--prompt-cache", odd.parent / "caché é", "--json")
    first, second = (json.loads(run("generate", odd, *options)[0]) for _ in range(2))
    assert first["cached_tokens"] == 0 < second["cached_tokens"]
    assert first["token_ids"] == second["token_ids"]


def test_solving_and_inspecting(odd):
    plan = json.loads(run("solve", odd, "--vram-budget", "8 GB", "--json")[0])
    assert plan["fits_entirely"]
    assert "───" in run("inspect", odd, "--verify")[0]


def test_the_doctor():
    found = json.loads(run("doctor", "--json")[0])
    assert found["system"].startswith("Windows-10") and "torch" not in found["libraries"]
    assert found["cpu"]["threads"] >= 1 and found["why_no_gpu"]


def test_preparing_names_what_is_missing(tmp_path):
    assert "This command needs" in run("prepare", tmp_path, "-o", tmp_path / "b", status=1)[1]


def test_the_store_is_served_until_ctrl_c(odd, monkeypatch):
    monkeypatch.delenv("HOTCOLD_HOME")
    shutil.rmtree(home := Path(os.environ["LOCALAPPDATA"], "hotcold/models"), ignore_errors=True)
    wanted = Engine(odd).generate(answers.PROMPT, max_tokens=8).text
    assert run("run", odd, "Hi", "--name", "Tiny", "--grammar", 'root ::= "ok"')[0] == "ok\n"
    listed = json.loads(run("list", "--json")[0])
    assert (listed["store"], listed["models"][0]["source"]) == (str(home), str(odd))
    with started("serve", "--port", 0) as server:
        client = Client(int(re.search(rb":(\d+)", server.stdout.readline())[1]))
        asked = {"model": "tiny", "prompt": answers.PROMPT, "max_tokens": 8, "temperature": 0}
        assert client("/v1/completions", asked).json["choices"][0]["text"] == wanted
        assert "is in use" in run("rm", "tiny", status=1)[1]
        assert "Cannot listen" in run("serve", "--port", client.port, status=1)[1]
        _, err = server.communicate(b"\n", timeout=60)
    assert (server.returncode, err.splitlines()[-1]) == (0, b"Stopped.")
    assert run("rm", "tiny")[0] == "Removed tiny.\n"
    assert not any(home.iterdir())


def test_more_connections_than_select_takes_and_some_that_are_reset(bundle):
    with serve(bundle) as client, ExitStack() as idle:
        assert client("/health").status == 200
        for number in range(700):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", client.port)))
            if number % 10 == 0:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
                connection.close()
        assert client("/completion", {"prompt": "a", "n_predict": 2}).status == 200


def test_running_a_bundle_from_the_hub(hotcold, odd, empty_store, monkeypatch):
    asking = ("Hi", "-n", 4, "--temp", 0)
    with writable_hub(monkeypatch, odd.parent / "hub") as hub:
        hub.repos["me/tiny"] = Repo().commit(contents(odd))
        result = hotcold("run", "me/tiny", *asking)
    assert result.out == hotcold("run", odd, *asking).out != "", result.err


def test_ctrl_c_ends_a_command_quietly(odd):
    (prompts := odd.parent / "prompts.txt").write_text("Hello\n" * 9999, "utf-8")
    with started("generate", odd, "--prompts", prompts) as command:
        assert command.stdout.readline() == b"> Hello\n"
        _, err = command.communicate(b"\n", timeout=60)
    assert command.returncode == 128 + signal.SIGINT and b"Traceback" not in err
