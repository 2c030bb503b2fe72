"""Stream CSV and TSV rows.

The `datasets` loader must be told the separator, the encoding and the header's line, and it turns
text such as "None" into nulls.
"""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from statistics import mode
from typing import TextIO

from ..runtime.errors import HotcoldError
from .decoding import CHUNK, MAX_RECORD_CHARS, TOO_LONG
from .records import KNOWN_COLUMNS, Record

SAMPLE_ROWS = 30
MAX_NAME_CHARS = 40


def csv_rows(text: TextIO) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    sample = text.read(CHUNK)
    separator, header_index = _find_header(sample)
    text.seek(0)
    # TSV writers seldom escape quotes, so a stray one is no error there.
    strict = separator != "\t"
    padded = f'{separator} "' in sample or _has_padded_header(sample, separator)  # 1, "a, b"
    reader = csv.reader(_lines(text), delimiter=separator, strict=strict, skipinitialspace=padded)
    rows = islice(filter(None, map(_trim, reader)), header_index, None)
    try:
        names = header = next(rows, [])
        if any(len(cell) > MAX_NAME_CHARS for cell in header) and not _is_known(header):
            names = [f"column {number + 1}" for number in range(len(header))]
            yield dict(zip(names, header, strict=True))  # the file has no header
        for row in rows:
            if len(row) > len(names) > 1:
                raise csv.Error("more cells than the header has")
            if row != header:  # joined files repeat it
                cells = row if len(names) > 1 else [separator.join(row)]
                yield dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise HotcoldError(
            f"broken CSV at line {reader.line_num} ({error}); check that row's quotes"
        ) from error


def _find_header(sample: str) -> tuple[str, int]:
    """The separator, and the header's index among the rows that are not blank."""
    by_name, by_shape = [], []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        rows = list(islice(filter(None, map(_trim, reader)), SAMPLE_ROWS))
        widths = [len(row) for row in rows]
        filled = [sum(map(bool, row)) for row in rows]
        for index, row in enumerate(rows):
            # Below a row as full, a word such as "article" is a value, not a column's name.
            if _is_known(row) and (len(row) == 1 or filled[index] not in filled[:index]):
                by_name.append((-len(row), index, separator))
        if widths and (usual := mode(reversed(widths))) > 1:
            index = next(i for i, width in enumerate(widths) if width >= usual)
            if widths[index] == max(widths[index:]):
                by_shape.append((index, -usual, separator))
    if by_name:
        _, index, separator = min(by_name, key=lambda found: found[:2])
    else:
        index, _, separator = min(by_shape, default=(0, 0, ","))
    return separator, index


def _has_padded_header(sample: str, separator: str) -> bool:
    rows = (line.split(f"{separator} ") for line in sample.splitlines()[:SAMPLE_ROWS])
    return any(len(row) > 1 and _is_known(row) for row in rows)


def _is_known(row: list[str]) -> bool:
    return any(cell.strip().lower() in KNOWN_COLUMNS for cell in row)


def _trim(row: list[str]) -> list[str]:
    while row and not row[-1].strip():
        row.pop()
    return row


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARS + 1):
        if len(line) > MAX_RECORD_CHARS:
            raise HotcoldError(TOO_LONG)
        yield line
