"""How Windows differs, played out on any system. `make test-windows` has the rest."""

import errno
import io
import os
import shutil
import struct
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.core
from clients import serve_store, wait_until
from hotcold.cli import commands
from hotcold.runtime import HotcoldError
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.server.loader import Loader
from hotcold.runtime.system import cores, files
from hotcold.runtime.text import chat_template


@pytest.fixture
def held(monkeypatch, empty_store):
    """A set of files that are open, and so cannot be renamed, replaced or deleted."""
    held, replace = set(), Path.replace

    def replace_unless_held(source, destination):
        if held & {source, destination}:
            raise PermissionError(errno.EACCES, "Access is denied", source)
        return replace(source, destination)

    def delete_the_rest(folder, ignore_errors=False):
        for path in set(folder.glob("*")) - held:
            path.unlink()
        if folder.exists() and not any(folder.iterdir()):
            folder.rmdir()

    monkeypatch.setattr(Path, "replace", replace_unless_held)
    monkeypatch.setattr(shutil, "rmtree", delete_the_rest)
    monkeypatch.setattr(files, "_PAUSES", (0,))
    return held


def test_replacing_waits_for_a_reader_and_names_one_that_stays(held, tmp_path, monkeypatch):
    files.write_bytes(path := tmp_path / "record", b"old")
    held.add(path)
    with pytest.raises(PermissionError, match="In use by another program") as refusal:
        files.write_bytes(path, b"new")
    assert refusal.value.filename == str(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda _: held.clear()))
    files.write_bytes(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_model_in_use_is_not_half_removed(held, bundle):
    held.add(store.add("tiny", bundle).folder / "shared.safetensors")
    with pytest.raises(HotcoldError, match="is in use"):
        store.remove("tiny")
    Bundle(store.get("tiny").folder).verify()


def test_a_server_lets_a_replaced_model_go_and_deletes_what_was_kept(held, bundle):
    old = store.add("tiny", bundle).folder
    with serve_store(Loader(threads=1, slots=1)) as client:
        assert client("/completion", {"prompt": "a", "n_predict": 1}).status == 200
        held.add(old / "shared.safetensors")
        tend, client.models.tend = client.models.tend, lambda check_files: None
        new = store.add("tiny", bundle).folder
        assert set(old.iterdir()) == held
        held.clear()
        client.models.tend = lambda check_files: tend(True)
        wait_until(lambda: not old.exists())
        assert not client.models.loaded
    Bundle(new).verify()


def test_a_device_cannot_name_a_model(monkeypatch):
    monkeypatch.setattr(store, "sys", SimpleNamespace(platform="win32"))
    for name in ("NUL", "aux.v2", "com1"):
        with pytest.raises(HotcoldError, match="for a device"):
            store.check_name(name)
    assert store.check_name("Console") == "console"


@pytest.mark.parametrize(("processors", "threads"), [(range(20), 6), (range(10, 20), 9)])
def test_efficiency_cores(processors, threads):
    """A desktop Core i5: six cores of two processors each, and eight slower ones."""
    layout = [(1, 3 << 2 * core) for core in range(6)] + [(0, 1 << cpu) for cpu in range(12, 20)]
    records = b"".join(
        struct.pack("<IIBB20xHQH6x", 0, 48, 0, kind, 1, mask, 0) for kind, mask in layout
    )
    assert cores.worthwhile_cores(cores.windows_speeds(records, list(processors))) == threads


def test_arguments_are_not_expanded(hotcold, monkeypatch):
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setenv("PRICE", "five")
    hotcold("inspect", "$PRICE").assert_refused("no bundle at $PRICE")


def test_redirected_line_ends_are_left_alone(hotcold, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), newline="\r\n"))
        hotcold("--help")
        assert b"\n" in written.getvalue() and b"\r" not in written.getvalue()


def test_an_invalid_argument_is_a_reader_that_has_left(monkeypatch):
    def flush():
        raise OSError(errno.EINVAL, "Invalid argument")

    pipe = SimpleNamespace(flush=flush, fileno=lambda: 1)
    monkeypatch.setattr(commands, "sys", SimpleNamespace(platform="win32", stdout=pipe))
    monkeypatch.setattr(commands.stopping, "discard", lambda _: None)
    with pytest.raises(BrokenPipeError):
        commands._flush_results()


def test_a_template_may_ask_for_a_day_without_its_zero(monkeypatch):
    class Strict(datetime):
        def strftime(self, pattern):
            assert "%-" not in pattern.replace("%%", "")
            return super().strftime(pattern)

    monkeypatch.setattr(chat_template, "datetime", SimpleNamespace(now=lambda: Strict(2026, 3, 4)))
    assert chat_template._strftime_now("%-d/%-m %d %-H %%-d") == "4/3 04 0 %-d"
