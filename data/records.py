"""Find the passage or the chat in each record of a dataset."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ..runtime.errors import HotcoldError
from ..runtime.progress import notify

Message = dict[str, str]  # "role" (system, user or assistant) and "content"
Document = str | list[Message]
Record = dict[str, Any]

TEXT_COLUMNS = ("text", "content", "contents", "body", "document", "article", "passage")
CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "input")
REPLY_COLUMNS = ("output", "response", "completion", "answer", "chosen")
KNOWN_COLUMNS = {*TEXT_COLUMNS, *CHAT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS}
WRAPPERS = ("data", "rows", "records", "items", "examples", "documents", "texts", "train")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
}
SAMPLE_RECORDS = 64
CLEARLY_LONGER = 3


class NoTextError(HotcoldError):
    """An empty or binary file, or a table without text: skipped when met in a folder."""


def documents(values: Iterable[Any]) -> Iterator[Document]:
    """Yield a document for each value that holds one."""
    records = chain.from_iterable(map(_records, values))
    sample: list[Record] = []
    columns: tuple[str, ...] = TEXT_COLUMNS
    for record in islice(records, SAMPLE_RECORDS):
        sample.append(record)
        if _document(record, columns) or any(record.get(c, 0) is None for c in CHAT_COLUMNS):
            break
    else:
        if sample and not any(name in record for record in sample for name in columns):
            columns = (_longest_column(sample),)
            notify(f"No column is named 'text', so the longest is read: {columns[0][:40]!r}.")
    for record in chain(sample, records):
        if document := _document(record, columns):
            yield document


def _records(value: Any) -> Iterator[Record]:
    """Also accepts a bare string, a bare chat, a list of records and {"data": [records]}."""
    if isinstance(value, str):
        yield {"text": value}
    elif isinstance(value, list):
        for item in [{"messages": value}] if _turns(value) else value:
            yield from _records(item)
    elif isinstance(value, dict) and value:
        record = _fold_keys(value)
        wrapped = [record[name] for name in WRAPPERS if isinstance(record.get(name), list)]
        yield from _records(wrapped[0]) if wrapped and not _document(record) else [record]


def _document(record: Record, text_columns: tuple[str, ...] = TEXT_COLUMNS) -> Document:
    """The record's chat, else its prompt and reply, else its text; empty if it has none."""
    if chat := _turns(_first(record, CHAT_COLUMNS)) or _exchange(record):
        has_system = chat[0]["role"] == "system"
        return chat if has_system else _turn("system", record.get("system")) + chat
    return _text(_first(record, text_columns))


def _exchange(record: Record) -> list[Message]:
    prompt, reply = _first(record, PROMPT_COLUMNS), _first(record, REPLY_COLUMNS)
    context = _first(record, ("input", "context"))
    parts = [prompt] if context is prompt else [prompt, context]
    asked = _turns(prompt) or _turn("user", "\n\n".join(filter(None, map(_text, parts))))
    answered = _turns(reply) or _turn("assistant", reply)
    if not asked or not answered:
        return []
    return answered if answered[0]["role"] != "assistant" else asked + answered


def _turns(value: Any) -> list[Message]:
    if isinstance(value, str) and value.startswith("[{"):  # a chat kept as JSON in a cell
        with suppress(ValueError):
            value = json.loads(value)
    chat: list[Message] = []
    for turn in value if isinstance(value, list) else []:
        fields = _fold_keys(turn) if isinstance(turn, dict) else {}
        if role := ROLES.get(str(_first(fields, ("role", "from"))).strip().lower()):
            chat += _turn(role, _first(fields, ("content", "value", "text")))
    return chat


def _turn(role: str, content: Any) -> list[Message]:
    return [{"role": role, "content": text}] if (text := _text(content)) else []


def _text(value: Any) -> str:
    """A string, or a list of strings or text parts, as text; empty if blank."""
    parts = value if isinstance(value, list) else [value]
    parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    text = "\n".join(part for part in parts if isinstance(part, str))
    # JSON can hold half of a surrogate pair, which tokenizers reject.
    return text.encode(errors="replace").decode() if text.strip() else ""


def _first(record: Record, names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name)), None)


def _fold_keys(record: Record) -> Record:
    return {name.strip().lower(): value for name, value in record.items()}


def _longest_column(sample: list[Record]) -> str:
    letters: Counter[str] = Counter()  # not characters, since a CSV's numbers are strings too
    for record in sample:
        letters += Counter(
            {name: sum(map(str.isalpha, _text(value))) for name, value in record.items()}
        )
    (name, longest), (_, runner_up), *_ = [*letters.most_common(2), ("", 0), ("", 0)]
    if longest and longest >= CLEARLY_LONGER * runner_up:
        return name
    names = ", ".join(islice(dict.fromkeys(chain.from_iterable(sample)), 20))
    # A lone record is likely a settings file, which should not spoil a folder of source code.
    error = HotcoldError if longest and len(sample) > 1 else NoTextError
    raise error(f"cannot tell which column holds the text ({names}); name it 'text'")
