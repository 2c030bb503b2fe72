"""The table of commands, and how their errors are reported."""

import errno
import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ..runtime.system.errors import HotcoldError
from . import (
    bench,
    bench_server,
    chat,
    comparing,
    demo,
    doctor,
    exchange,
    finetuning,
    generate,
    inspecting,
    models,
    running,
    serve,
    sharing,
    stages,
    stopping,
)
from .repeats import NoticingRepeats

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": models.run,
    "list": models.list_models,
    "rm": models.remove,
    "calibrate": models.calibrate,
    "push": sharing.push,
    "demo": demo.demo,
    "plan": stages.plan,
    "prepare": stages.prepare,
    "trace": stages.trace,
    "train": stages.train,
    "solve": stages.solve,
    "bundle": stages.bundle,
    "refresh": stages.refresh,
    "finetune": finetuning.finetune,
    "generate": generate.generate,
    "chat": chat.chat,
    "serve": serve.serve,
    "eval": running.evaluate,
    "compare": comparing.compare,
    "inspect": inspecting.inspect,
    "report": inspecting.report,
    "export": exchange.export,
    "import": exchange.import_model,
    "bench": bench.bench,
    "bench-server": bench_server.bench_server,
    "hardware": bench.hardware,
    "doctor": doctor.doctor,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in _COMMANDS.items():
    app.command(name, cls=NoticingRepeats)(command)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def hotcold(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run language models fast by reading only the neurons that fire."""
    if context.invoked_subcommand is None:
        print(metadata.version("hotcold") if version else context.get_help())


def _fail(message: str, status: int = 1) -> NoReturn:
    print("hotcold:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)


def _flush_results() -> None:
    """Now, since at exit Python would report a failure in its own words."""
    try:
        sys.stdout.flush()
    except OSError as error:
        stopping.discard(sys.stdout.fileno())
        if sys.platform == "win32" and error.errno == errno.EINVAL:
            raise BrokenPipeError from None
        raise


def run() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed, as by `<&-`
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():  # Windows would use a legacy code page, and change line ends
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="replace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        try:
            # Expanding would turn a prompt's * into file names, and its %PATH% into the variable.
            sys.exit(app(prog_name="hotcold", standalone_mode=False, windows_expand_args=False))
        finally:
            _flush_results()
    except BrokenPipeError:  # its reader, such as `head`, has had enough
        sys.exit(1)
    except HotcoldError as error:
        _fail(str(error))
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or error}{where}. Check the path, its permissions and free space.")
    except ModuleNotFoundError as error:
        _fail(
            f"This command needs {error.name}, which an install for running bundles leaves out. "
            "Install all of hotcold: pip install . in its folder."
        )
    except MemoryError:
        _fail("Out of memory. Close other programs, or shorten the context with -c.")
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", status=2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is too slow to import here
            raise
        _fail("The GPU is out of memory. Close other programs, or give --device cpu.")
