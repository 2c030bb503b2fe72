"""Read a file of prompts. Each line or record gives exactly one, or the file is refused."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from ..runtime.system.errors import HotcoldError
from ..runtime.system.files import user_path
from .columns import choose, named_columns, sampled
from .decoding import check_encoding, open_text
from .local_files import check_kind, is_table, table_values
from .reading import NoTextError, Reading, naming
from .records import PROMPT_COLUMNS, Record, as_text, cell, records
from .tally import Tally

MAX_CHARS = 64_000_000
TOO_MUCH = f"it has more than {MAX_CHARS:,} characters; split it"
USUAL_COLUMNS = ("prompt", "text")


def read_whole(path: Path, encoding: str | None = None) -> str:
    """A file or a pipe as one text."""
    reading = Reading(str(path), encoding=check_encoding(encoding))
    with naming(reading.name):
        return _whole_text(reading)


def read_prompts(path: Path, columns: Sequence[str] = (), encoding: str | None = None) -> list[str]:
    reading = Reading(str(path), tuple(columns), check_encoding(encoding))
    with naming(reading.name):
        check_kind(path)
        if is_table(path):
            with closing(table_values(user_path(path), reading)) as values:
                prompts = list(_from_table(values, reading))
        elif reading.columns:
            raise HotcoldError("plain text has no columns; leave out --column")
        else:
            prompts = [line for line in _whole_text(reading).split("\n") if line.strip()]
        if not prompts:
            raise HotcoldError("it has no prompts; write one on each line")
        return prompts


def _whole_text(reading: Reading) -> str:
    with open_text(user_path(reading.name), reading) as file:
        if len(text := file.read(MAX_CHARS + 1)) > MAX_CHARS:
            raise HotcoldError(TOO_MUCH)
    return text


def _from_table(values: Iterator[Any], reading: Reading) -> Iterator[str]:
    sample, rest = sampled(record for value in values for record in _records(value, reading))
    if not sample:
        return
    names, tally = named_columns(sample, reading) or _choose(sample, reading), Tally(reading)
    for number, record in enumerate(chain(sample, rest), 1):
        texts = {name: text for name in names if (text := _prompt(cell(record, name))) is not None}
        used = tuple(texts if reading.columns else list(texts)[:1])
        if not used:
            wanted = " or ".join(map(repr, names))
            raise HotcoldError(f"Record {number} has no prompt in {wanted}; mend or remove it")
        prompt = "\n\n".join(filter(None, (texts[name] for name in used)))
        tally.add(record, (prompt, used))
        if tally.read > MAX_CHARS:
            raise HotcoldError(TOO_MUCH)
        yield prompt
    tally.report()


def _records(value: Any, reading: Reading) -> Iterator[Record]:
    if isinstance(value, dict) and "prompt" in value:  # its "data" or "examples" wrap nothing
        reading = Reading(reading.name, ("prompt",))
    return records({} if value == [] else value, reading)


def _prompt(value: Any) -> str | None:
    """A nested field comes as a list of one."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, str) else None


def _choose(sample: list[Record], reading: Reading) -> tuple[str, ...]:
    present = set(chain(*sample))
    if not present or present.intersection(USUAL_COLUMNS):
        return USUAL_COLUMNS
    for name in PROMPT_COLUMNS:
        if any(as_text(record.get(name)) for record in sample):
            return (name,)
    pick = choose(sample, reading)
    name = next((name for record in sample for name in pick(record)[1]), "prompt")
    # Lines of plain text, cut at their commas, look like a table without a header.
    if " " in name and present != {"column 1"}:
        raise NoTextError(
            "cannot tell which column holds the prompts; name it 'prompt', give --column, or "
            "save one on each line as .txt"
        )
    return (name,)
