"""A program that translates and tries a grammar or schema, for `constraint.py`.

Some overflow llguidance's stack or keep it busy for minutes, and only a process can be stopped.
"""

import faulthandler
import json
import sys
import threading
from typing import Any

import llguidance
import msgspec

from .calls import Calls, calls_to_lark
from .gbnf import to_lark
from .schema import UNIQUE, to_grammar

_STACK_BYTES = 2**20  # less than the threads that will use the grammar have
_STEPS = 64
_ORPHAN_SECONDS = 10  # in case its parent is killed


def translate(kind: str, text: str) -> dict[str, Any]:
    """llguidance's `grammar`, with the `schema` if items must be distinct; or else an `error`."""
    try:
        if kind == "gbnf":
            return {"grammar": llguidance.LLMatcher.grammar_from_lark(to_lark(text))}
        if kind == "calls":
            lark = calls_to_lark(msgspec.json.decode(text, type=Calls))
            return {"grammar": llguidance.LLMatcher.grammar_from_lark(lark)}
        grammar, schema = to_grammar(json.loads(text))
    except (ValueError, TypeError) as error:
        return {"error": str(error)}
    except RecursionError:
        return {"error": "it is nested too deeply"}
    written = json.dumps(schema)
    distinct = json.dumps(UNIQUE)[1:-1] in written or '"minProperties"' in written
    return {"grammar": grammar, "schema": schema if distinct else None}


def walk(grammar: str) -> None:
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if not allowed or not matcher.consume_token(allowed[0]):
            return


def _answer() -> None:
    answer = translate(*json.load(sys.stdin))
    if "grammar" in answer:
        walk(answer["grammar"])
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_answer)).start()
    thread.join()
