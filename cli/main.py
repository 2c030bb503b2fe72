"""The `hotcold` command. It imports nothing slow until it is ready for Ctrl-C."""

import os
import signal
import sys


def main() -> None:
    if sys._getframe(1).f_globals.get("__name__") != "__main__":
        return _run()  # inside another program, which keeps its own signal handling
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # until `stopping` is imported
    from . import stopping

    with stopping.on_signals():
        _run()


def _run() -> None:
    try:
        from .commands import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .commands import app

    return app
