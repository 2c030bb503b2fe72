"""A bundle's files, and the disk tier's copies, changed under a running program."""

import io
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
from hotcold.cli import commands
from hotcold.runtime import Engine
from hotcold.runtime.backends.cpu.backend import CpuFeedForward
from hotcold.runtime.bundle import watching
from hotcold.runtime.system.disk_folder import disk_folder
from hotcold.runtime.system.errors import BundleChanged
from hotcold.runtime.system.files import write_bytes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids most of this")

PROMPT, LAYER = "Once upon a time", "decoder.1.safetensors"


def flip_a_bit(path):
    """As `dd conv=notrunc` does."""
    with path.open("rb+") as file:
        file.seek(-path.stat().st_size // 4, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def keeping_the_time(path):
    """As `rsync --inplace --times` does."""
    before = path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def through_an_old_name(path):
    os.link(path, other := path.with_name("other"))
    path.unlink()
    flip_a_bit(other)


def after_deleting(path):
    with path.open("rb+") as file:
        path.unlink()
        file.write(b"\1" * 9999)


HARMFUL = {
    "one bit": flip_a_bit,
    "keeping the time": keeping_the_time,
    "through a link": through_an_old_name,
    "after deleting": after_deleting,
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
}
HARMLESS = {
    "touch": lambda path: os.utime(path, (5, 5)),
    "chmod": lambda path: path.chmod(0o400),
    "backup": lambda path: shutil.copy(path, path.with_name("backup")),
    "link": lambda path: os.link(path, path.with_name("link")),
    "delete": lambda path: path.unlink(),
    "rename over": lambda path: write_bytes(path, b"something else"),
    "the same bytes": lambda path: path.write_bytes(path.read_bytes()),
}


@pytest.fixture(params=["bundle", "disk tier"])
def running(request, bundle, tmp_path, monkeypatch):
    """A way to load an engine, one that has been loaded, and a file that it reads."""
    if request.param == "bundle":
        return (load := lambda: Engine(bundle, threads=2)), load(), bundle / LAYER
    shutil.copy(disk_folder() / "hotcold-speed.json", tmp_path)
    monkeypatch.setenv("HOTCOLD_DISK", str(tmp_path))
    devices = request.getfixturevalue("tight")
    return (load := lambda: Engine(bundle, devices=devices)), load(), min(tmp_path.glob("*.v2"))


def pieces_until_refused(engine, on_third):
    pieces = []

    def on_text(piece):
        pieces.append(piece)
        if len(pieces) == 3:
            on_third()

    with pytest.raises(BundleChanged) as refusal:
        engine.generate(PROMPT, grammar='root ::= "x"{40}', on_text=on_text)
    return len(pieces), str(refusal.value)


@pytest.mark.parametrize("change", HARMFUL)
def test_no_token_follows_a_change(running, change):
    _, engine, path = running
    count, message = pieces_until_refused(engine, lambda: HARMFUL[change](path))
    assert count == 3
    assert str(path) in message and "again" in message
    with pytest.raises(BundleChanged):
        engine.generate(PROMPT)


@pytest.mark.parametrize("change", HARMLESS)
def test_what_leaves_the_weights_alone_is_harmless(running, change):
    _, engine, path = running
    wanted = engine.generate(PROMPT, max_tokens=6).token_ids
    HARMLESS[change](path)
    assert engine.generate(PROMPT, max_tokens=6).token_ids == wanted


@pytest.mark.parametrize("running", ["disk tier"], indirect=True)
def test_a_copy_that_was_written_over_is_made_again_and_a_touched_one_is_not(running):
    load, _, path = running
    whole, inode = path.read_bytes(), path.stat().st_ino
    os.utime(path)
    load()
    assert path.stat().st_ino == inode
    flip_a_bit(path)
    load()
    assert path.read_bytes() == whole


def test_a_file_that_is_cut_and_restored_within_a_token(bundle, monkeypatch):
    engine, whole = Engine(bundle, threads=2), (bundle / LAYER).read_bytes()
    run = CpuFeedForward.run

    def while_it_is_empty(*arguments):
        os.truncate(bundle / LAYER, 0)
        run(*arguments)
        (bundle / LAYER).write_bytes(whole)

    with monkeypatch.context() as patch, pytest.raises(BundleChanged, match="cut short"):
        patch.setattr(CpuFeedForward, "run", while_it_is_empty)
        engine.generate(PROMPT, max_tokens=1)
    assert len(Engine(bundle).generate(PROMPT, max_tokens=2).token_ids) == 2


def test_a_touched_file_is_read_until_a_write_would_have_landed(bundle, monkeypatch):
    engine, reads = Engine(bundle), []
    opened = engine._runner.bundle
    for each in opened.watches[0]._watched:
        each.is_intact = lambda: not reads.append(1)
    os.utime(bundle / LAYER, (5, 5))
    for seconds, total in ((1e9, 1), (1e9, 2), (-1, 3), (-1, 3)):
        monkeypatch.setattr(watching, "_SETTLE_SECONDS", seconds)
        opened.check_unchanged()
        assert len(reads) == total


def test_without_the_c_librarys_fstat(bundle, monkeypatch):
    monkeypatch.setattr(watching, "_FSTAT", None)
    assert pieces_until_refused(Engine(bundle), lambda: flip_a_bit(bundle / LAYER))[0] == 3


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_command_ends_with_the_message(hotcold, bundle, monkeypatch, command):
    terminal = io.StringIO("one\ntwo\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    monkeypatch.setattr(getattr(commands, command), "write_now", lambda _: os.truncate(path, 0))
    path, prompt = bundle / "shared.safetensors", ("-p", "a") * (command == "generate")
    result = hotcold(command, bundle, *prompt, "--grammar", 'root ::= "x"{40}')
    result.assert_refused(str(path), "cut short", "rename")


OTHER_FILE = """
import mmap, os, resource, sys
from hotcold.runtime.bundle.reader import Bundle
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
bundle = Bundle(sys.argv[1])
bundle.check_unchanged()
with open(sys.argv[1] + "/manifest.json", "rb+") as file:
    memory = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    memory[0]
"""


def test_another_bus_error_reaches_the_handler_that_the_program_had(bundle):
    command = [sys.executable, "-X", "faulthandler", "-c", OTHER_FILE, bundle]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == -signal.SIGBUS
    assert "Fatal Python error: Bus error" in result.stderr
