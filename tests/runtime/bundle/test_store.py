"""The store of named bundles."""

import json
import shutil
import sys

import pytest
from folders import FIXTURES
from hotcold.runtime import Engine, HotcoldError
from hotcold.runtime.bundle import store
from hotcold.runtime.bundle.reader import Bundle

pytestmark = pytest.mark.usefixtures("empty_store")


def test_a_bundle_is_found_by_its_name_in_any_case(bundle):
    assert store.entries() == [] and not store.root().exists()
    store.add("Tiny-1.5", bundle)
    (entry,) = store.entries()
    assert entry == store.find("TINY-1.5") and entry.name == "tiny-1.5"
    assert entry.bytes == sum(path.stat().st_size for path in bundle.glob("[!.]*"))
    assert entry.manifest().weights == "f16"


def test_a_store_of_the_first_version_opens():
    home = shutil.copytree(FIXTURES / "store/v1", store.root() / "tiny")
    shutil.copytree(FIXTURES / "v2/bundle", home / "bundle-0123abcd")
    (entry,) = store.made_from("Some/Model")
    assert entry.name == "tiny" and Bundle(entry.folder).manifest == entry.manifest()


def test_no_name_reaches_outside(bundle):
    store.add("tiny", bundle)
    outside = shutil.copytree(store.root() / "tiny", store.root().parent / "outside")
    for name in ("../outside", str(outside), "tiny/../tiny", "..", "", "tiny\n", "a\0", "a" * 999):
        assert store.find(name) is None
        for change in (store.remove, lambda name: store.add(name, bundle)):
            with pytest.raises(HotcoldError):
                change(name)
    assert (outside / store.ENTRY).is_file() and store.names() == ["tiny"]

    record = store.root() / "tiny" / store.ENTRY
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"bundle": str(bundle)}))
    with pytest.raises(HotcoldError, match=r"damaged.*hotcold rm tiny"):
        store.find("tiny")
    assert store.entries() == []
    store.remove("tiny")
    assert bundle.is_dir() and not any(store.root().iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps what is in use")
def test_a_running_model_outlives_its_replacement_and_removal(bundle):
    store.add("tiny", bundle)
    old = store.find("tiny")
    engine = Engine(old.folder)
    store.add("tiny", bundle)
    assert store.find("tiny").folder != old.folder and not old.folder.exists()
    store.remove("tiny")
    for options in ({}, {"grammar": 'root ::= [a-z]+ "."'}):
        texts = (e.generate("The", max_tokens=5, **options).text for e in (engine, Engine(bundle)))
        assert len(set(texts)) == 1


def test_the_old_bundle_stays_until_the_new_one_is_whole(bundle):
    store.add("tiny", bundle)
    old = store.find("tiny")
    with pytest.raises(KeyboardInterrupt), store.replacing("tiny", "other") as folder:
        shutil.copytree(bundle, folder)
        with pytest.raises(HotcoldError, match="Another hotcold is making tiny"):
            store.remove("tiny")
        raise KeyboardInterrupt
    assert store.entries() == [old]


def test_what_is_not_ours_is_left_alone(bundle):
    (theirs := store.root() / "notes/next").mkdir(parents=True)
    for change in (store.remove, lambda name: store.add(name, bundle)):
        with pytest.raises(HotcoldError):
            change("notes")
    assert theirs.is_dir() and store.names() == []
