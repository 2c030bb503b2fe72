"""In place of conftest.py under Wine: its fixtures, but with the bundles that Linux has made."""

import _winapi
import os
import socket
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import dictated
import pytest
from conftest import *  # noqa: F403
from hotcold.runtime.bundle.reader import Bundle

assert sys.platform == "win32" and not any(map(find_spec, ("torch", "transformers")))

HOME = Path.home()
os.environ.pop("PYTHONIOENCODING", None)  # it is for the report, and would spare the commands
# Wine 8 lacks these, and `shutil` and Anthropic's SDK can do without.
del _winapi.CopyFile2, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT


def _needs_torch(*_, **__):
    pytest.skip("needs the full install")


class _WithTorch(ModuleType):
    """A module that a test's file imports, though only some of its tests call it."""

    VOCABULARY = Bundle(HOME / "bundles/llama-relu").spec.vocabulary

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _needs_torch


for name in ("tiny", "same_weights", "hotcold.pipeline.bench.workload"):
    sys.modules[name] = _WithTorch(name)
dictated.make_bundle = lambda _: HOME / "bundles/dictated"


@pytest.fixture(scope="session")
def prepared():
    return lambda name: SimpleNamespace(bundle=HOME / "bundles" / name)


@pytest.fixture
def checkpoint():
    _needs_torch()


@pytest.fixture
def work():
    _needs_torch()
