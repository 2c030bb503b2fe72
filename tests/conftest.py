import json
import shutil
import sys
from dataclasses import dataclass
from functools import cache

import pytest
from hotcold import pipeline
from hotcold.cli.main import main


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    import tiny

    return cache(lambda name: tiny.save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Two files that share no text: to calibrate on, and to test on."""
    import tiny

    folder = tmp_path_factory.mktemp("texts")
    (folder / "calibration.txt").write_text(tiny.TEXT[-60_000:], "utf-8")
    (folder / "test.txt").write_text(tiny.TEXT[-75_000:-60_000], "utf-8")
    return folder / "calibration.txt", folder / "test.txt"


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, checkpoint, texts):
    """Shared between tests: copy before changing."""

    @cache
    def prepare(name):
        output = tmp_path_factory.mktemp("prepared") / name
        options = {"data": texts[0], "tokens": 5000, "weights": "f16", "max_kl": 0.002}
        return pipeline.prepare(checkpoint(name), output, **options)

    return prepare


@pytest.fixture
def bundle(prepared, tmp_path):
    return shutil.copytree(prepared("llama-relu").bundle, tmp_path / "bundle")


@pytest.fixture
def work(prepared, tmp_path):
    return shutil.copytree(prepared("llama-relu").work, tmp_path / "work")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *phrases):
        assert self.status != 0
        assert self.out == ""
        (line,) = [line for line in self.err.splitlines() if line.startswith("hotcold: ")]
        assert self.err.endswith(line + "\n")
        assert all(phrase in line for phrase in phrases), line


@pytest.fixture
def hotcold(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotcold", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run
