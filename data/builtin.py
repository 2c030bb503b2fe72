"""The default calibration text: model-written prose, chat, code, maths and other languages."""

from collections.abc import Iterator
from pathlib import Path

from .sources import Document, Message, Source, read_source

_FOLDER = Path(__file__).parent / "text"
_PROMPTS = _FOLDER / "prompts.jsonl"
# Of the same kinds, but never calibrated on, so that any bundle can be scored on it.
SCORING_TEXT = Source(str(_FOLDER / "scoring.jsonl"), encoding="utf-8")


def builtin_documents() -> list[Document]:
    files = sorted(set(_FOLDER.glob("*.jsonl")) - {_PROMPTS, Path(SCORING_TEXT.name)})
    return [document for file in files for document in _read(file)]


def builtin_prompts() -> list[list[Message]]:
    """Chats that end with a question, for the model to answer itself."""
    return [chat for chat in _read(_PROMPTS) if isinstance(chat, list)]


def _read(file: Path) -> Iterator[Document]:
    return read_source(Source(str(file), encoding="utf-8"), quiet=True)
