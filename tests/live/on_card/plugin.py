"""For pytest: picks the tests that ask for a GPU, and notes each outcome as soon as it is known."""

from pathlib import Path

_REHEARSED = 3  # tests, since `make test` runs them all on the emulator


def pytest_addoption(parser):
    parser.addoption("--failures", type=Path)
    parser.addoption("--gpu-tests-only", action="store_true")
    parser.addoption("--rehearse", action="store_true")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes(config.option.failures))


def pytest_collection_modifyitems(config, items):
    if config.option.gpu_tests_only:
        items[:] = [item for item in items if "gpus" in item.fixturenames]
    if config.option.rehearse:
        items[:] = items[:: max(1, -(-len(items) // _REHEARSED))]


class Outcomes:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logstart(self, nodeid):
        self._note("begun", nodeid)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note(report.outcome, report.nodeid)

    def _note(self, outcome, test):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{outcome} {test}\n")
