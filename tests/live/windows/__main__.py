"""Other options go to pytest. Name test files as in tests/runtime/bundle/test_store.py."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import answers, wine

HERE = Path(__file__).parent
# The ordinary suite's, less what only computes or parses, and so cannot depend on the system.
SUITE = """
    live/windows/against_linux.py live/windows/commands.py live/windows/open_files.py
    runtime/test_systems.py runtime/backends/test_disk.py runtime/bundle/test_store.py
    runtime/generate/test_prompt_files.py runtime/generate/test_scheduler.py
    runtime/server/test_careless_clients.py runtime/server/test_chat_page.py
    runtime/server/test_every_api.py runtime/server/test_sdk_round_trips.py
    runtime/server/test_sdk_troubles.py runtime/server/test_server.py
    runtime/server/test_stored_models.py cli/test_chat.py
"""
CHECKOUT, BUNDLES, GIVEN = wine.HOME / "checkout", wine.HOME / "bundles", wine.HOME / "given"


def make_bundles():
    shutil.rmtree(BUNDLES, ignore_errors=True)
    command = [sys.executable, "-m", "pytest", "-q", HERE / "bundles.py"]
    environment = os.environ | {"HOTCOLD_TEST_BUNDLES": str(BUNDLES)}
    if subprocess.run(command, cwd=wine.ROOT, env=environment).returncode:
        sys.exit("The bundles could not be made.")


def copy_tests(given):
    """With Linux's answers, for the tests' bundles and for those that were given."""
    for folder in (CHECKOUT, GIVEN):
        shutil.rmtree(folder, ignore_errors=True)
    for index, bundle in enumerate(given):
        shutil.copytree(bundle, GIVEN / f"{index}-{bundle.resolve().name}")
    shutil.copytree(wine.ROOT / "tests", CHECKOUT / "tests", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(wine.ROOT / "pyproject.toml", CHECKOUT)
    print("Running the bundles on Linux.", flush=True)
    for bundle in answers.compared(wine.HOME):
        answers.record(wine.HOME, bundle)


def main():
    parser = argparse.ArgumentParser("make test-windows", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--bundle", type=Path, action="append", default=[], help="compare this one with Linux too"
    )
    options, rest = parser.parse_known_args()
    for bundle in options.bundle:
        if not (bundle / "manifest.json").is_file():
            parser.error(f"{bundle} is not a bundle")
    wine.check_prerequisites()
    named = any(word.startswith("tests/") for word in rest)
    files = [] if named else [f"tests/{name}" for name in SUITE.split()]
    try:
        wine.install()
        wine.step("Making bundles on Linux", make_bundles, HERE / "bundles.py")
        copy_tests(options.bundle)
        pytest = ("-m", "pytest", "-q", "-rfEs", "--noconftest", "-p", "windows.plugin")
        paths = ("-o", "pythonpath=tests tests/support tests/live")
        sys.exit(
            wine.python(*pytest, *paths, *files, *rest, folder=CHECKOUT, PYTHONIOENCODING="utf-8")
        )
    finally:
        wine.stop()


main()
