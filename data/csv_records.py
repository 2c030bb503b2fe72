"""Stream CSV and TSV rows.

The `datasets` loader must be told the separator, the encoding and the header's line, and it turns
text such as "None" into nulls.
"""

import csv
import io
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from statistics import mode
from typing import TextIO

from ..runtime.system.errors import HotcoldError
from .decoding import CHUNK, MAX_RECORD_CHARS, TOO_LONG
from .reading import Reading
from .records import KNOWN_COLUMNS, Record, fold

SAMPLE_ROWS = 30
MAX_NAME_CHARS = 40


def csv_rows(text: TextIO, reading: Reading, usual_separator: str = ",") -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    sample, known = text.read(CHUNK), {*KNOWN_COLUMNS, *map(fold, reading.columns)}
    separator, header_index, width = _find_header(sample, known, usual_separator)
    text.seek(0)
    padded = f'{separator} "' in sample or _has_padded_header(sample, separator)  # 1, "a, b"
    rows = _Rows(text, separator, width, padded and width > 1, reading)
    filled = filter(None, map(_trim, rows))
    if list(islice(filled, header_index)):
        reading.tell("title", f"skipping what is above the header, to line {rows.line}")
    header = next(filled, [])
    names = _column_names(header)
    if _is_data(header) and not _is_known(header, known):
        names = [f"column {number + 1}" for number in range(len(header))]
        yield dict(zip(names, header, strict=True))
    for row in filled:
        if len(row) > len(names) > 1:
            raise rows.broken("more cells than the header has")
        if row != header:  # joined files repeat it
            cells = row if len(names) > 1 else [separator.join(row)]
            yield dict(zip(names, cells, strict=False))


class _Rows:
    """As `csv` reads them, but a quote that is only part of a TSV's text stays so."""

    def __init__(
        self, text: TextIO, separator: str, width: int, padded: bool, reading: Reading
    ) -> None:
        self.text, self.separator, self.width = text, separator, width
        self.padded, self.reading = padded, reading
        self.line = 0  # where the latest row starts
        self.taken: list[str] = []
        self.put_back: deque[str] = deque()

    def __iter__(self) -> Iterator[list[str]]:
        self.line = 1
        while (row := self._next_row()) is not None:
            yield row
            self.line += len(self.taken)

    def broken(self, cause: object) -> HotcoldError:
        return HotcoldError(f"broken CSV at line {self.line} ({cause}); check that row's quotes")

    def _next_row(self) -> list[str] | None:
        self.taken = []
        reader = csv.reader(
            self._lines(), delimiter=self.separator, strict=True, skipinitialspace=self.padded
        )
        try:
            row = next(reader, None)
        except csv.Error as error:
            if self.separator != "\t":
                raise self.broken(error) from error
            return self._first_line_as_written()
        if not self._swallowed_rows():
            return row
        if self.separator == "\t":
            return self._first_line_as_written()
        self.reading.tell(
            "swallowed",
            f"lines {self.line} to {self.line + len(self.taken) - 1} are read as one row; if they "
            "are several, close the quote in the first",
        )
        return row

    def _swallowed_rows(self) -> bool:
        """Whether each line of a row that spans several has the look of a row itself."""
        if self.width == 1 or len(self.taken) < 2:
            return False
        rows = [line.split(self.separator) for line in self.taken if line.strip()]
        if self.separator != "\t" and any(cell[:1].isspace() for row in rows for cell in row):
            return False  # the commas of sentences
        return all(len(row) == self.width and row[0] for row in rows)

    def _first_line_as_written(self) -> list[str]:
        """TSV writers seldom escape quotes."""
        self.put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        self.reading.tell("quotes", f"stray quotes are kept as text, first at line {self.line}")
        return self.taken[0].removesuffix("\n").split("\t")

    def _lines(self) -> Iterator[str]:
        while line := self.put_back.popleft() if self.put_back else self._read_line():
            self.taken.append(line)
            yield line

    def _read_line(self) -> str:
        if len(line := self.text.readline(MAX_RECORD_CHARS + 1)) > MAX_RECORD_CHARS:
            raise HotcoldError(TOO_LONG)
        return line


def _find_header(sample: str, known: set[str], usual_separator: str) -> tuple[str, int, int]:
    """The separator, the header's index among the rows that are not blank, and its width."""
    by_name, by_shape = [], []
    for separator in dict.fromkeys(f"{usual_separator},;\t|"):
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        rows = list(islice(filter(None, map(_trim, reader)), SAMPLE_ROWS))
        widths = [len(row) for row in rows]
        filled = [sum(map(bool, row)) for row in rows]
        for index, row in enumerate(rows):
            # Below a row as full, a word such as "article" is a value, not a column's name.
            if _is_known(row, known) and (len(row) == 1 or filled[index] not in filled[:index]):
                by_name.append((-len(row), index, separator))
        if widths and (usual := mode(reversed(widths))) > 1:
            index = next(i for i, width in enumerate(widths) if width >= usual)
            if widths[index] == max(widths[index:]):
                by_shape.append((index, -usual, separator, widths[index]))
    if by_name:
        negated_width, index, separator = min(by_name, key=lambda found: found[:2])
        return separator, index, -negated_width
    lines = sample.strip().splitlines()[:SAMPLE_ROWS]
    tabs = {line.count("\t") for line in lines[:-1] or lines}  # the last may be cut off
    if usual_separator == "\t" and len(tabs) == 1 and (count := tabs.pop()):
        return "\t", 0, count + 1  # whatever its quotes and commas suggest
    index, _, separator, width = min(by_shape, default=(0, 0, usual_separator, 1))
    return separator, index, width


def _column_names(header: list[str]) -> list[str]:
    """Of two columns with one name, the last keeps it."""
    last = {fold(name): number for number, name in enumerate(header, 1)}
    return [
        name if name.strip() and last[fold(name)] == number else f"column {number}"
        for number, name in enumerate(header, 1)
    ]


def _is_data(first_row: list[str]) -> bool:
    """Whether a first row is no header: it has a long cell, or a sentence."""
    sentences = [cell for cell in first_row if len(cell.split()) > 2]
    is_numbered = bool(first_row) and first_row[0].strip().isdigit()
    if sentences and (len(first_row) == 1 or is_numbered):
        return True
    return any(len(cell) > MAX_NAME_CHARS for cell in first_row) or any(
        sentence.endswith((".", "!")) for sentence in sentences
    )


def _has_padded_header(sample: str, separator: str) -> bool:
    rows = (line.split(f"{separator} ") for line in sample.splitlines()[:SAMPLE_ROWS])
    return any(len(row) > 1 and _is_known(row, KNOWN_COLUMNS) for row in rows)


def _is_known(row: list[str], known: Collection[str]) -> bool:
    return any(fold(cell) in known for cell in row)


def _trim(row: list[str]) -> list[str]:
    while row and not row[-1].strip():
        row.pop()
    return row
