"""A program that tries the llguidance grammar on its standard input, for `grammar.py`."""

import faulthandler
import sys
import threading

import llguidance

_STACK_BYTES = 2**20  # less than the threads that will use the grammar have
_STEPS = 64
_ORPHAN_SECONDS = 10  # in case its parent is killed


def walk(grammar: str) -> None:
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    for _ in range(_STEPS):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if not allowed or not matcher.consume_token(allowed[0]):
            return


if __name__ == "__main__":
    faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=walk, args=[sys.stdin.buffer.read().decode()]).start()
