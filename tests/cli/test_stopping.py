"""Ctrl-C at awkward moments, SIGTERM, and streams that have been closed."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from hotcold.cli import commands
from hotcold.pipeline.bench import worker
from hotcold.runtime import HotcoldError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

# `hotcold inspect`, with `work` in place of opening the bundle.
PROGRAM = """
import atexit, ctypes, os, signal, subprocess, sys, threading, time
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)

def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)

class Importing:
    def __init__(self, name, action):
        self.name, self.action = name, action
        sys.meta_path.insert(0, self)
    def find_spec(self, name, *_):
        if name == self.name:
            self.action()

def swallowed():
    try:
        ctrl_c()
    except BaseException:
        pass

{setting}

from hotcold.cli.main import main
if "work" in dir():
    from hotcold.runtime.bundle.reader import Bundle
    Bundle.__init__ = lambda *_: (work(), print("went on", flush=True), sys.exit())
sys.argv = ["hotcold", "inspect", "bundle"]
main()
"""
MOMENTS = {
    "the very first import": "Importing('hotcold.cli.stopping', swallowed)",
    "an import that swallows it": "Importing('typer', swallowed)",
    "a finalizer": "def work(): type('Doomed', (), {'__del__': ctrl_c})()",
    "a callback from C": "def work(): ctypes.CFUNCTYPE(None)(ctrl_c)()",
    "a library that swallows it": "def work(): swallowed(); time.sleep(999)",
    "a library that renames it": """def work():
        from hotcold.runtime import HotcoldError
        try: ctrl_c()
        except BaseException: raise HotcoldError("It is damaged.") from None""",
    "a second one in the clean-up": """def work():
        try: ctrl_c()
        finally: swallowed(); print("went on", flush=True)""",
    "native code that never returns": """def work():
        lock, libc = ctypes.create_string_buffer(256), ctypes.CDLL(None)
        libc.pthread_mutex_init(lock, None); libc.pthread_mutex_lock(lock)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        libc.pthread_mutex_lock(lock)""",
    "an exit handler": "def work(): atexit.register(ctrl_c); sys.exit()",
}


def run(folder, setting):
    script = [sys.executable, "-c", PROGRAM.format(setting=setting)]
    result = subprocess.run(script, cwd=folder, capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_in(tmp_path, moment):
    assert run(tmp_path, MOMENTS[moment]) == (130, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_file_being_replaced_stays_as_it_was_and_no_process_is_left(tmp_path, number):
    (tmp_path / "file").write_text("old")
    setting = f"""def work():
        import psutil
        from hotcold.runtime.system.files import atomic
        subprocess.Popen(["sleep", "999"])  # which holds the pipes that `run` waits on
        with atomic(Path("file")) as partial:
            partial.write_text("half")
            signal.raise_signal({number})"""
    assert run(tmp_path, setting) == (128 + number, "")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_background_job_goes_on(tmp_path):
    setting = "signal.signal(signal.SIGINT, signal.SIG_IGN); work = ctrl_c"
    assert run(tmp_path, setting) == (0, "went on\n")


def test_another_program_keeps_its_handlers(hotcold, bundle, monkeypatch):
    def handlers():
        return [*map(signal.getsignal, signal.valid_signals()), sys.unraisablehook]

    def interrupt(_):
        during.extend(handlers())
        raise KeyboardInterrupt

    before, during = handlers(), []
    monkeypatch.setattr(commands.generate, "write_now", interrupt)
    result = hotcold("generate", bundle, "-p", "a", "--grammar", 'root ::= "x"')
    assert (result.status, during) == (130, before)


def test_a_benchmarks_process_is_quiet_while_it_starts(capfd):
    with worker.Worker("hotcold") as started:
        process = psutil.Process(started._process.pid)
        while process.status() != psutil.STATUS_ZOMBIE and not process.memory_info().rss > 30e6:
            pass  # until Python is well into its imports
        process.send_signal(signal.SIGINT)
        with pytest.raises(HotcoldError, match="died"):
            started._call(int)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("redirection", "status", "lines"), [("", 1, 0), (">&- <&-", 0, 0), (">/dev/full", 1, 1)]
)
def test_output_that_goes_nowhere(redirection, status, lines):
    """With no redirection, it is a pipe whose reader has left."""
    if "full" in redirection and sys.platform != "linux":
        pytest.skip("needs /dev/full")
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'"$0" -m hotcold.cli --version {redirection}', sys.executable]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, len(result.stderr.splitlines())) == (status, lines), result.stderr
