"""Which text a trace reads: what is asked for, or else what its work folder was made with."""

from pathlib import Path

import msgspec

from ...data.sources import Source
from ...runtime.bundle.manifest import Calibration
from ...runtime.system.files import Record, user_path
from ...runtime.system.progress import notify
from ..calibration.samples import WINDOW
from ..calibration.splits import Drawn, read_documents, shuffled
from ..storage.staging import fingerprint, unfinished
from ..workdir import LEFT_OUT, STAGE, Origin, Traced, Work, whole_record

TRACE_TEXT = "text.json"


class TraceText(Record, frozen=True, kw_only=True):
    version: int = 1
    identity: str  # of the checkpoint
    sources: list[Source]  # with full paths; none for the built-in text
    tokens: int

    def __str__(self) -> str:
        names = ", ".join(source.name for source in self.sources) or "the built-in text"
        return f"{self.tokens:,} tokens of {names}"


def trace_fingerprint(origin: Origin, drawn: Drawn, tokens: int) -> str:
    return fingerprint(origin.identity, origin.text, list(map(shuffled, drawn)), tokens)


def recorded_text(trace_folder: Path) -> TraceText | None:
    """Of the finished trace, or else of an interrupted one."""
    folder = trace_folder if (trace_folder / STAGE).is_file() else unfinished(trace_folder)
    # A kill while a finished trace is moved into place can leave its record in either.
    return whole_record(folder / TRACE_TEXT, TraceText) or whole_record(
        trace_folder / TRACE_TEXT, TraceText
    )


def calibration_of(work: Work) -> Calibration:
    """For its bundle, which may be shared, and so is given no whole path."""
    text = recorded_text(work.trace_folder)
    return Calibration(
        sources=[short_name(source) for source in text.sources] if text else None,
        tokens=work.traced().tokens,
        max_kl=work.trained().max_kl,
    )


def short_name(source: Source) -> str:
    """Of a source that has its full path, unless it is on the hub."""
    path = Path(source.name)
    return path.name if path.is_absolute() else source.name


def recognized_text(
    origin: Origin, done: Traced, sources: list[Source], tokens: int
) -> TraceText | None:
    """For a trace that has no record of its text: try its fingerprint against these sources."""
    drawn = read_documents(sources, tokens, quiet=True)  # they are read again, to be used
    for count in tokens, *range(done.tokens, done.tokens - WINDOW, -1):  # it ends on a whole window
        if trace_fingerprint(origin, drawn, count) == done.fingerprint:
            return TraceText(identity=origin.identity, sources=sources, tokens=count)
    return None


def with_full_paths(sources: list[Source]) -> list[Source]:
    paths = (user_path(source.name) for source in sources)
    return [
        msgspec.structs.replace(source, name=str(path.absolute())) if path.exists() else source
        for source, path in zip(sources, paths, strict=True)
    ]


def fill_in(
    before: TraceText | None, sources: list[Source], tokens: int | None
) -> tuple[list[Source], int | None]:
    """What is left out stays as `before`, unless other sources are named."""
    if before is None or (sources and _names(sources) != _names(before.sources)):
        return sources, tokens
    kept = [
        Source(new.name, new.columns or old.columns, new.encoding or old.encoding)
        for new, old in zip(sources or before.sources, before.sources, strict=True)
    ]
    if kept != sources or tokens is None:
        notify(f"This work folder was made with {before}. {LEFT_OUT}")
    return kept, tokens or before.tokens


def kept_tokens(trace_folder: Path, sources: list[Source]) -> int | None:
    """What `fill_in` will give, if the tokens are left out."""
    before = recorded_text(trace_folder)
    same = before and _names(with_full_paths(sources)) in ([], _names(before.sources))
    return before.tokens if before and same else None


def _names(sources: list[Source]) -> list[str]:
    return [source.name for source in sources]
