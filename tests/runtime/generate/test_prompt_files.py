"""The prompt cache's folder: whatever happens to it, the worst outcome is a miss."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from folders import FIXTURES
from hotcold.runtime import Devices, Engine
from hotcold.runtime.generate import prompt_caching, tiers
from hotcold.runtime.generate.prefill import TAIL
from hotcold.runtime.generate.prompt_cache import PAGE
from hotcold.runtime.generate.tiers import VERSION, DiskTier, Key, private_folder
from prompt_caches import afresh, entries, run, start, tokens

BUNDLE, PROMPT = FIXTURES / "v2/bundle", tokens(0, 170)
HIT = [len(PROMPT) - TAIL]
ARRAYS = {"block": np.arange(1000, dtype=np.float32)}


@pytest.fixture(scope="module")
def wanted():
    return afresh(BUNDLE)(PROMPT)


@pytest.fixture
def filled(tmp_path):
    run(start(BUNDLE, tmp_path / "prompts"), PROMPT)
    return tmp_path / "prompts"


def key(number):
    return Key(number, f"{number:032x}")


def flip(path, index):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a value": lambda path: flip(path, -100),
    "a shape": lambda path: flip(path, 90),
    "the version": lambda path: flip(path, 17),
    "cut short": lambda path: os.truncate(path, 5000),
    "empty": lambda path: os.truncate(path, 0),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(filled, wanted, damage):
    for index, cached in (1, PAGE), (0, 0):
        DAMAGE[damage](entries(filled)[index])
        assert run(start(BUNDLE, filled), PROMPT) == (wanted, [cached])
    assert run(start(BUNDLE, filled), PROMPT) == (wanted, HIT)


def test_so_is_a_file_under_another_name(filled, wanted):
    ours = entries(filled)[0]
    run(start(BUNDLE, filled), tokens(1, PAGE + TAIL))
    (other,) = set(entries(filled)[:2]) - {ours}
    other.replace(ours)
    assert run(start(BUNDLE, filled), PROMPT) == (wanted, [0])


def test_whatever_changes_the_values_is_a_miss(filled, tmp_path, monkeypatch):
    def cached(bundle, **options):
        return run(start(bundle, filled, **options), PROMPT)[1]

    moved = shutil.copytree(BUNDLE, tmp_path / "moved")
    assert cached(moved) == HIT
    assert cached(moved, devices=Devices(kv="q8_0")) == [0]
    assert cached(moved, devices=Devices(kv="q8_0")) == HIT
    assert cached(FIXTURES / "v1/bundle") == [0]
    flip(moved / "decoder.0.safetensors", 9000)  # which the manifest knows nothing of
    assert cached(moved) == [0]
    monkeypatch.setattr(prompt_caching, "FEATURES", {"another"})
    assert cached(BUNDLE) == [0]


def test_the_stored_format_still_loads(tmp_path, monkeypatch, wanted):
    """Another processor may have made it, so its identity is fixed and its last bits may differ."""
    monkeypatch.setattr(prompt_caching, "identity_of", lambda *_: b"fixture")
    shutil.copytree(
        FIXTURES / f"prompt-cache/v{VERSION}", private_folder(tmp_path), dirs_exist_ok=True
    )
    found, cached = run(start(BUNDLE, tmp_path), PROMPT)
    assert cached == HIT
    np.testing.assert_allclose(found, wanted, atol=0.02)


def test_it_is_bounded_and_deletes_only_its_own(tmp_path):
    tier = DiskTier(tmp_path, 13_000)  # for three
    others = [tmp_path / f"1-{'0' * 32}.v1", tier.folder / "notes.v1", tier.folder / "1-2.partial"]
    for path in others:
        path.write_bytes(bytes(20_000))
        os.utime(path, (0, 0))
    for number in range(3):
        assert tier.put(key(number), ARRAYS, ())
    tier.touch([key(0), key(2), key(1)])
    assert tier.put(key(3), ARRAYS, ())
    assert tier.contents() == {key(0), key(2), key(3)}
    assert not tier.put(key(4), ARRAYS, tier.contents())
    assert [path.read_bytes() for path in others] == [bytes(20_000)] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_it_is_private(hotcold, filled, tmp_path):
    own = private_folder(filled)
    assert [path.stat().st_mode & 0o777 for path in (own, *entries(filled))] == [
        0o700,
        0o600,
        0o600,
    ]
    own.chmod(0o755)
    assert private_folder(filled).stat().st_mode & 0o777 == 0o700
    (tmp_path / own.name).symlink_to(own)
    refused = hotcold("generate", BUNDLE, "-p", "a", "--prompt-cache", tmp_path)
    refused.assert_refused("a link, or another user's")


def test_a_full_disk_fails_no_request(tmp_path, monkeypatch, capsys, wanted):
    def fail(path, _):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", fail)
    found, cached = run(start(BUNDLE, tmp_path), PROMPT, [0], PROMPT)
    assert (found[::2], cached[2:]) == (wanted * 2, HIT)  # from RAM
    assert capsys.readouterr().err.count("No space left") == 1
    assert not list(private_folder(tmp_path).iterdir())


def test_nor_is_a_disk_filled(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(total=2**40, free=2**29)
    monkeypatch.setattr(tiers.shutil, "disk_usage", lambda _: nearly_full)
    assert not DiskTier(tmp_path, 2**30).put(key(1), ARRAYS, ())


def test_the_folder_may_be_deleted_at_any_time(filled, wanted):
    runner = start(BUNDLE, filled, ram=0)
    shutil.rmtree(filled)
    assert run(runner, PROMPT) == (wanted, [0])
    assert run(start(BUNDLE, filled), PROMPT) == (wanted, HIT)


def test_a_process_that_dies_in_mid_write_leaves_nothing_for_long(tmp_path):
    script = (
        "import os, sys, pathlib, numpy; from hotcold.runtime.generate.tiers import DiskTier, Key;"
        "pathlib.Path.replace = lambda *_: os._exit(9);"
        "DiskTier(pathlib.Path(sys.argv[1]), 999).put(Key(1, 32 * 'a'), {'a': numpy.ones(9)}, ())"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    tier = DiskTier(tmp_path, 2**20)
    (left,) = tier.folder.iterdir()
    assert not tier.contents()
    assert tier.put(key(1), ARRAYS, ()) and left.exists()  # its writer might still be at work
    os.utime(left, (0, 0))
    assert tier.put(key(2), ARRAYS, ()) and not left.exists()


def test_writers_that_share_only_the_folder_never_read_a_wrong_entry(tmp_path):
    def use(seed):
        tier, hits = DiskTier(tmp_path, 20_000), 0
        for number in np.random.default_rng(seed).integers(8, size=100).tolist():
            if found := tier.get(key(number)):
                assert (found["block"] == ARRAYS["block"] + number).all()
                hits += 1
            tier.put(key(number), {"block": ARRAYS["block"] + number}, ())
        return hits

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(use, range(3)))
    assert len(list(private_folder(tmp_path).iterdir())) <= 4 + 2


def test_the_commands_and_the_engine_share_a_folder(hotcold, tmp_path):
    text = "The river runs to the sea. " * 4
    command = ("generate", BUNDLE, "-p", text, "-n", 5, "--json", "--prompt-cache", tmp_path)
    first, second = hotcold(*command).json, hotcold(*command).json
    third = Engine(BUNDLE, prompt_cache=tmp_path).generate(text, max_tokens=5)
    assert first["token_ids"] == second["token_ids"] == third.token_ids
    assert first["cached_tokens"] == 0
    assert second["cached_tokens"] == third.cached_tokens == first["prompt_tokens"] - TAIL


def test_mistaken_options(hotcold, tmp_path):
    (file := tmp_path / "prompt.bin").write_text("mine")
    command = ("generate", BUNDLE, "-p", "a")
    hotcold(*command, "--prompt-cache", file).assert_refused("Cannot keep prompts", "a folder")
    hotcold(*command, "--prompt-cache-size", 1).assert_refused("--prompt-cache DIR")
    hotcold(*command, "--prompt-cache-ram", "lots").assert_refused("'lots' is not a size")
    hotcold("run", tmp_path / "absent", "--prompt-cache", file).assert_refused("Cannot keep")
    assert file.read_text() == "mine"


def test_run_keeps_its_prompt(hotcold, tmp_path):
    question = "Where does the river run? " * 4
    assert hotcold("run", BUNDLE, question, "-n", 2, "--prompt-cache", tmp_path).status == 0
    assert entries(tmp_path)
