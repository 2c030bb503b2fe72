"""Seeded damage to stored files. Each either still runs or is refused, in little memory."""

import json
import os
import random
import shutil
import tracemalloc

import pytest
from exportable import FILE
from hotcold import pipeline
from hotcold.pipeline.powerinfer.gguf_reading import GgufFile
from random_blocks import THOROUGH

TRIALS = int(os.environ.get("HOTCOLD_TEST_TRIALS", 60 if THOROUGH else 32))
NASTY = [0, -1, 1, 3, 2**16, 2**24, 2**31, 2**63 - 1, 10**30, 1e300, 1e-300, 0.5, True, None]
NASTY += [
    "",
    "../../outside",
    "/etc/passwd",
    "q3",
    "residual",
    "gate-first",
    [],
    {},
    [[0]],
    [0] * 9,
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        if key != "source_config":  # which nothing reads
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])


def damaged_json(content, chance):
    root = json.loads(content)
    parent, key = chance.choice(list(places(root)))
    if (kind := chance.random()) < 0.1:
        del parent[key]
    elif kind < 0.2 and isinstance(parent, dict):
        parent[chance.choice(["../outside", "/etc/passwd", "other"])] = parent.pop(key)
    elif kind < 0.4 and type(parent[key]) is int:
        parent[key] += chance.choice([-1, 1, parent[key]])
    else:
        parent[key] = chance.choice(NASTY)
    return json.dumps(root).encode()


def damaged_bytes(content, chance, region):
    if chance.random() < 0.1:
        return content[: chance.randrange(len(content))]
    start = chance.randrange(*region)
    patch = chance.choice([b"\xff", b"\0", b"\x7f", chance.randbytes(1)]) * chance.choice([1, 4, 8])
    return (content[:start] + patch + content[start + len(patch) :])[: len(content)]


def damaged_tensors(content, chance):
    end = 8 + int.from_bytes(content[:8], "little")
    if chance.random() < 0.5:
        return damaged_bytes(content, chance, chance.choice([(0, end), (end, len(content))]))
    header = json.dumps(json.loads(damaged_json(content[8:end], chance)), separators=",:").encode()
    return content[:8] + header.ljust(end - 8) + content[end:]


def runs_or_is_refused(hotcold, *command):
    """A traceback fails the test, and a crash in a kernel ends it."""
    tracemalloc.start()
    try:
        result = hotcold(*command)
        assert tracemalloc.get_traced_memory()[1] < 100e6, result.err
    finally:
        tracemalloc.stop()
    if result.status:
        assert result.err.splitlines()[-1].startswith("hotcold: ")
        assert not any(sign in result.err for sign in ("Out of memory", "Permission denied"))
    return result.status == 0


@pytest.mark.parametrize("name", ["manifest.json", "placement.json", "decoder.1.safetensors"])
def test_a_damaged_bundle(hotcold, bundle, name):
    pipeline.solve(bundle, vram_budget="8GiB")
    generate = ("generate", bundle, "-p", "Hello there", "-n", 3, "--device", "cpu")
    assert hotcold(*generate).status == 0
    whole, refused = (bundle / name).read_bytes(), 0
    for seed in range(TRIALS):
        damage = damaged_json if name.endswith(".json") else damaged_tensors
        content = damage(whole, random.Random(seed))
        (bundle / name).unlink()  # the old one may still be mapped
        (bundle / name).write_bytes(content)
        refused += not runs_or_is_refused(hotcold, *generate)
        verified = runs_or_is_refused(hotcold, "inspect", bundle, "--verify")
        assert name.endswith(".json") or verified == (content == whole)
    assert refused > TRIALS / 3


def test_a_damaged_gguf_file(hotcold, exported, tmp_path):
    source, path, bundle = exported("bamboo") / "export" / FILE, tmp_path / FILE, tmp_path / "b"
    whole, refused = source.read_bytes(), 0
    data = len(whole) - sum(tensor.data.nbytes for tensor in GgufFile(source).tensors.values())
    regions = [(0, 900), (data - 1500, data), (0, data), (data, len(whole))]
    assert hotcold("import", source, "-o", bundle).status == 0
    for seed in range(TRIALS):
        shutil.rmtree(bundle, ignore_errors=True)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged_bytes(whole, random.Random(seed), regions[seed % 4]))
        if runs_or_is_refused(hotcold, "import", path, "-o", bundle):
            runs_or_is_refused(hotcold, "generate", bundle, "-p", "Hi", "-n", 2, "--device", "cpu")
        else:
            refused += 1
            assert not (bundle / "manifest.json").exists()
    assert refused > TRIALS / 3
    assert {each.name for each in tmp_path.iterdir()} <= {FILE, "b"}
