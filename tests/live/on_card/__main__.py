"""python -m on_card RECORD card|emulator STEP [ARGUMENT...]"""

import faulthandler
import sys
import traceback
from importlib import import_module
from pathlib import Path

from .step import Skipped, Step

MODULES = {"first_wrong_kernel": "locating"}
MODULES |= dict.fromkeys(("check", "kernels", "models", "stages", "commands"), "correctness")
MODULES |= dict.fromkeys(("decode", "prefill", "streams", "split", "memory"), "targets")


def main(record, where, name, *arguments):
    faulthandler.enable()
    step = Step(Path(record), rehearsal=where == "emulator")
    try:
        run = getattr(import_module(f"{__package__}.{MODULES[name]}"), name)
        step.open_card()
        run(step, *arguments)
        step.finish()
    except Skipped as reason:
        step.record(status="skipped", reason=str(reason))
    except ModuleNotFoundError as error:
        step.record(status="failed", reason=f"{error}: install it, or bring it with --wheels")
    except Exception as error:
        traceback.print_exc()
        step.record(status="failed", reason=f"{type(error).__name__}: {str(error)[:500]}")


main(*sys.argv[1:])
