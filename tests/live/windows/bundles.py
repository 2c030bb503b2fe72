"""Makes the suite's bundles with its own fixtures, on Linux, for the install that has no torch."""

import os
import shutil
from pathlib import Path

import current
import dictated
from hotcold import pipeline
from hotcold.runtime.bundle.reader import Bundle


def test_making_them(prepared, checkpoint, tmp_path):
    made = {name: prepared(name).bundle for name in ("llama-relu", "llama-silu", "opt", "t5")}
    made["dictated"] = dictated.make_bundle(tmp_path)
    recurrent = current.save_checkpoint("qwen3.5", tmp_path / "model")
    dense = {"recurrent": (recurrent, "f16"), "q4_0": (checkpoint("llama-silu"), "q4_0")}
    for name, (model, weights) in dense.items():
        made[name] = pipeline.prepare(model, tmp_path / name, dense=True, weights=weights).bundle
    for name, folder in made.items():
        Bundle(shutil.copytree(folder, Path(os.environ["HOTCOLD_TEST_BUNDLES"], name))).verify()
