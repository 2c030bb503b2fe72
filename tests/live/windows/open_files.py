"""Files that are open, and reads past the cache. What Wine lets pass and Windows would not is
checked here instead."""

import ctypes
import gc
import msvcrt
import os
import shutil
import threading

import numpy as np
import pytest
from clients import serve_store, wait_until
from folders import contents
from hotcold.pipeline.storage.staging import staged
from hotcold.runtime import Engine, HotcoldError
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.server.loader import Loader
from hotcold.runtime.system import windows
from hotcold.runtime.system.direct_files import PAGE, DirectFile, Reader, page_aligned
from hotcold.runtime.system.disk_folder import disk_folder
from hotcold.runtime.system.files import write_bytes
from hotcold.solver.spill import Spill
from on_disk import spilled
from placed import assert_same_logits

_INVALID_PARAMETER = 87
_FILE_MODE, _UNBUFFERED, _SYNCHRONOUS = 16, 0x08, 0x30  # a class of information, and its flags
CHANGES = {
    "writing": lambda path: path.open("rb+"),
    "copying over": lambda path: shutil.copy(__file__, path),
    "cutting": lambda path: os.truncate(path, 0),
    "deleting": lambda path: path.unlink(),
    "renaming over": lambda path: write_bytes(path, b"new"),
}


def mode_of(handle):
    status, mode = ctypes.create_string_buffer(16), ctypes.c_uint32()
    query = ctypes.WinDLL("ntdll").NtQueryInformationFile
    assert not query(ctypes.c_void_p(handle), status, ctypes.byref(mode), 4, _FILE_MODE)
    return mode.value


@pytest.fixture(params=[512, PAGE])
def sector(request, monkeypatch):
    """A disk that refuses an unbuffered read unless its place, length and memory are aligned."""
    read = windows._read_file

    def read_strictly(handle, address, length, count, overlapped):
        numbers = address, length, overlapped._obj.offset
        if mode_of(handle) & _UNBUFFERED and any(number % request.param for number in numbers):
            ctypes.set_last_error(_INVALID_PARAMETER)
            return False
        return read(handle, address, length, count, overlapped)

    monkeypatch.setattr(windows, "_read_file", read_strictly)
    return request.param


def test_reads_are_unbuffered_and_positioned_past_4_gib(tmp_path, sector):
    content, start = np.random.default_rng(0).integers(0, 256, 64 * PAGE, np.uint8), 2**32 + PAGE
    with (tmp_path / "sparse").open("wb") as written:
        written.seek(start)
        written.write(content.data)
    file, buffer = DirectFile(tmp_path / "sparse"), page_aligned(len(content))
    assert (file.direct, file.block) == (True, sector)
    assert (
        mode_of(msvcrt.get_osfhandle(file.descriptor)) & (_UNBUFFERED | _SYNCHRONOUS) == _UNBUFFERED
    )
    reads = np.array([(start + offset, sector) for offset in range(0, len(content), sector)])
    Reader().read(file, reads[::-1], buffer, start)
    np.testing.assert_array_equal(buffer, content)
    with pytest.raises(HotcoldError, match="cut short"):
        file.read_into(buffer, start + PAGE)
    file.close()
    file.path.unlink()


def test_the_disk_tier_keeps_to_the_sectors(prepared, sector):
    bundle = Bundle(prepared("llama-relu").bundle)
    model = spilled(bundle, (Spill(310, True, 30), Spill(330, False)))
    assert_same_logits(bundle, model)
    whole_sectors = not any(section.unit_bytes % sector for section in model.backend.slots)
    assert model.backend.is_direct == whole_sectors == (sector == 512)
    assert 0 < model.backend.tier.queue.waited_seconds < 600


def test_a_failing_disk_is_an_error_and_leaves_nothing_wrong_behind(bundle, tight, monkeypatch):
    engine, wanted = Engine(bundle, devices=tight), Engine(bundle).generate("a b", max_tokens=9)
    with monkeypatch.context() as patch, pytest.raises(HotcoldError, match="Check the disk"):
        patch.setattr(windows, "_read_file", lambda *_: ctypes.set_last_error(1117) and False)
        engine.generate("a b", max_tokens=9)
    assert engine.generate("a b", max_tokens=9).token_ids == wanted.token_ids


@pytest.mark.parametrize("tier", ["bundle", "disk"])
def test_weights_cannot_be_changed_until_the_model_is_closed(
    bundle, tight, tier, tmp_path, monkeypatch
):
    shutil.copy(disk_folder() / "hotcold-speed.json", tmp_path)
    monkeypatch.setenv("HOTCOLD_DISK", str(tmp_path))
    engine = Engine(bundle, devices=tight)
    wanted = engine.generate("a b", max_tokens=6).token_ids
    path = bundle / "decoder.1.safetensors" if tier == "bundle" else min(tmp_path.glob("*.v2"))
    for change in CHANGES.values():
        with pytest.raises(PermissionError) as refusal:
            change(path)
        assert refusal.value.filename == str(path)
    os.utime(path)
    assert engine.generate("a b", max_tokens=6).token_ids == wanted
    del engine
    write_bytes(path, b"new")
    assert path.read_bytes() == b"new"


def test_replacing_waits_for_a_reader_and_names_one_that_stays(tmp_path):
    write_bytes(path := tmp_path / "record.json", b"1")
    threading.Timer(0.1, path.open("rb").close).start()
    write_bytes(path, b"2")
    with path.open("rb"), pytest.raises(PermissionError, match="In use by another program"):
        write_bytes(path, b"3")
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"2")]


def test_a_running_bundle_is_not_half_replaced(bundle, prepared):
    def replace():
        with staged(bundle, "new", "manifest.json") as folder:
            shutil.copytree(prepared("opt").bundle, folder, dirs_exist_ok=True)

    engine, before = Engine(bundle), contents(bundle)
    with pytest.raises(HotcoldError, match="is in use"):
        replace()
    assert contents(bundle) == before
    del engine
    replace()
    assert Bundle(bundle).manifest == Bundle(prepared("opt").bundle).manifest


def test_a_running_model_can_be_replaced_but_not_removed(bundle, prepared, empty_store):
    old = store.add("tiny", bundle)
    engine = Engine(old.folder)
    with pytest.raises(HotcoldError, match="is in use"):
        store.remove("tiny")
    Bundle(store.get("tiny").folder).verify()
    new = store.add("tiny", prepared("opt").bundle)
    assert (
        engine.generate("a", max_tokens=5).text == Engine(bundle).generate("a", max_tokens=5).text
    )
    del engine
    gc.collect()
    store.tidy()
    assert list(new.folder.parent.glob("bundle-*")) == [new.folder]


def test_a_server_lets_a_replaced_model_go_and_deletes_it(bundle, prepared, empty_store):
    asked = {"model": "tiny", "prompt": "The", "max_tokens": 6, "temperature": 0}
    old = store.add("tiny", bundle)
    with serve_store(Loader(threads=1, slots=1)) as client:
        before = client("/v1/completions", asked).json["choices"][0]["text"]
        store.add("tiny", prepared("opt").bundle)
        wait_until(lambda: not old.folder.exists())
        assert client("/v1/completions", asked).json["choices"][0]["text"] != before
