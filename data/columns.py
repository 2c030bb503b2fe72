"""Choose the columns that hold a table's text, and read them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ..runtime.system.errors import HotcoldError
from .reading import NoTextError, Reading, listed
from .records import (
    CHAT_COLUMNS,
    TEXT_COLUMNS,
    Document,
    Found,
    Record,
    as_text,
    by_layout,
    by_names,
    fields,
    fold,
    is_prose,
    records,
)
from .tally import Tally

SAMPLE_RECORDS, SAMPLE_CHARS = 64, 16_000_000
CLEARLY_LONGER = 3
SHORTEST_PASSAGE, LONGEST_TITLE = 40, 100  # characters, on average
SHORTEST_NESTED = 400  # characters in all; less may be a settings file's descriptions

Pick = Callable[[Record], Found]


def documents(values: Iterable[Any], reading: Reading) -> Iterator[Document]:
    """Yield a document for each value that holds one."""
    sample, rest = sampled(record for v in values for record in records(v, reading) if record)
    if not sample:
        return
    pick = choose(sample, reading)
    tally = _tally(sample, pick, reading)
    tally.report()
    yield from filter(None, (pick(record)[0] for record in sample))
    for record in rest:
        tally.add(record, found := pick(record))
        tally.report()
        if found[0]:
            yield found[0]


def sampled(stream: Iterator[Record]) -> tuple[list[Record], Iterator[Record]]:
    """The first records, and the rest. Damage is raised only once reading gets that far."""
    sample, size = [], 0
    try:
        for record in stream:
            sample.append(record)
            size += sum(len(text) for _, text in fields(record))
            if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARS:
                break
    except HotcoldError as error:
        if not any(by_layout(record)[0] for record in sample):
            raise
        return sample, _failing(error)
    return sample, stream


def named_columns(sample: list[Record], reading: Reading) -> tuple[str, ...]:
    """Those that the user asked for, if the table has them."""
    present = _names(sample)
    for name in reading.columns:
        if not any(f"{path}.".startswith(f"{fold(name)}.") for path in present):
            raise NoTextError(
                f"no column is named {name!r}; give --column one of {listed(present)}"
            )
    return tuple(dict.fromkeys(map(fold, reading.columns)))


def _longest_column(sample: list[Record]) -> str:
    letters: Counter[str] = Counter()  # not characters, since a CSV's numbers are strings too
    prose: Counter[str] = Counter()
    for record in sample:
        letters += Counter({k: sum(map(str.isalpha, as_text(v))) for k, v in record.items()})
        for name, text in fields(record):
            prose[name] += len(text) * is_prose(text)
    if name := _clear_winner(letters):
        return name
    name = _clear_winner(prose)
    if "." in name and prose[name] >= SHORTEST_NESTED:
        return name
    # A lone record is likely a settings file, which should not spoil a folder of source code.
    error = HotcoldError if letters and len(sample) > 1 else NoTextError
    raise error(
        f"cannot tell which column holds the text ({listed(_names(sample))}); give --column"
    )


def choose(sample: list[Record], reading: Reading) -> Pick:
    if reading.columns:
        names = named_columns(sample, reading)
        return lambda record: by_names(record, names)
    has_layout = any(
        by_layout(record)[0]
        or any(name in record for name in TEXT_COLUMNS)
        or any(record.get(name, 0) is None for name in CHAT_COLUMNS)
        for record in sample
    )
    columns = TEXT_COLUMNS if has_layout else (_longest_column(sample),)

    def usual(record: Record) -> Found:
        return by_layout(record, columns)

    def overruled(record: Record) -> Found:
        found = by_names(record, (better,))
        return found if found[0] else usual(record)

    better = _overruling_column(sample, usual, _tally(sample, usual, reading))
    return overruled if better else usual


def _overruling_column(sample: list[Record], usual: Pick, tally: Tally) -> str:
    """Where the text is, if the usual columns plainly do not hold it. In doubt they stay."""
    name, size = next(iter(tally.unread.most_common(1)), ("", 0))
    found = [document for record in sample if (document := usual(record)[0])]
    has_passages = size >= max(CLEARLY_LONGER * tally.read, SHORTEST_PASSAGE * len(sample))
    if any(column in CHAT_COLUMNS for column in tally.used):
        return ""
    if any(isinstance(document, list) for document in found):  # questions about a passage
        return name if has_passages and name in TEXT_COLUMNS else ""
    are_names = not any(is_prose(str(document)) for document in found)
    are_short = tally.read < LONGEST_TITLE * len(sample)
    if "text" in tally.used:  # which people name so on purpose
        return name if has_passages and are_names and are_short else ""
    if are_names and len(found) > 1 and size > tally.read:
        return name
    return name if has_passages and are_short else ""


def _tally(sample: list[Record], pick: Pick, reading: Reading) -> Tally:
    tally = Tally(reading)
    for record in sample:
        tally.add(record, pick(record))
    return tally


def _clear_winner(sizes: Counter[str]) -> str:
    (name, longest), (_, runner_up), *_ = [*sizes.most_common(2), ("", 0), ("", 0)]
    return name if longest and longest >= CLEARLY_LONGER * runner_up else ""


def _names(sample: list[Record]) -> list[str]:
    nested = (name for record in sample for name, _ in fields(record))
    return list(dict.fromkeys(chain(*sample, nested)))


def _failing(error: HotcoldError) -> Iterator[Record]:
    yield from ()
    raise error
