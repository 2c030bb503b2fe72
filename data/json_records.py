"""Stream JSON Lines and JSON arrays.

The `datasets` loader holds a whole array in memory, wants one schema for all records, and cannot
say which line is broken.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ..runtime.system.errors import HotcoldError, first_line
from .decoding import CHUNK, MAX_RECORD_CHARS, TOO_LONG

SEPARATORS = re.compile(r"[\s,\ufeff]*")  # joining files leaves byte-order marks between records


def json_values(text: TextIO, open_arrays: bool) -> Iterator[object]:
    """Yield each top-level value; with `open_arrays`, an array's items one by one instead."""
    decode = json.JSONDecoder().raw_decode
    buffer, position, line, in_array = "", 0, 1, False
    while True:
        if gap := SEPARATORS.match(buffer, position):
            position = gap.end()
        if open_arrays and buffer.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decode(buffer, position)
        except json.JSONDecodeError as error:
            error_line = line + error.lineno - 1
            line += buffer.count("\n", 0, position)
            rest = buffer[position:]
            # No token spans lines, so only an error in the last line can be a cut-off record.
            cut_off = "\n" not in buffer[error.pos :]
            if cut_off and len(rest) >= MAX_RECORD_CHARS:
                raise HotcoldError(f"line {line}: {TOO_LONG}") from error
            wanted = min(max(CHUNK, len(rest)), MAX_RECORD_CHARS - len(rest))
            if cut_off and (more := text.read(wanted)):
                buffer, position = rest + more, 0
            elif rest or in_array:
                # A record left open is noticed only where the next one starts.
                is_next_record = error.colno == 1 and error_line == line + 1
                raise HotcoldError(
                    f"broken JSON at line {line if is_next_record else error_line} "
                    f"({error.msg.removesuffix(' at')}); mend or remove that record"
                ) from error
            else:
                return
        except (ValueError, RecursionError) as error:  # a number or a nesting without end
            line += buffer.count("\n", 0, position)
            raise HotcoldError(
                f"broken JSON at line {line} ({first_line(error)}); mend or remove that record"
            ) from error
        else:
            yield value
