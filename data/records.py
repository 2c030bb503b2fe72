"""The layouts of a dataset's records, and the passage or the chat that each holds."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .reading import Reading, listed

Message = dict[str, str]  # "role" (system, user or assistant) and "content"
Document = str | list[Message]
Record = dict[str, Any]
Found = tuple[Document, tuple[str, ...]]  # and the columns that gave it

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
NOTHING: Found = "", ()


def records(value: Any, reading: Reading) -> Iterator[Record]:
    """Also accepts a bare string, a bare chat, a list of records and {"data": [records]}."""
    if isinstance(value, str):
        yield {"text": value}
    elif isinstance(value, list):
        for item in [{"messages": value}] if _turns(value) else value:
            yield from records(item, reading)
    elif not isinstance(value, dict):
        yield {}
    elif wrapper := _wrapper(record := _fold_keys(value), reading):
        if others := [name for name, text in fields(record) if _is_beside(name, text, wrapper)]:
            reading.tell("wrapped", f"reading inside {wrapper!r}, and not {listed(others)}")
        yield from records(record[wrapper], reading)
    else:
        yield record


def _wrapper(record: Record, reading: Reading) -> str | None:
    name = next((name for name in WRAPPERS if isinstance(record.get(name), list)), None)
    if name is None or any(cell(record, fold(column)) for column in reading.columns):
        return None
    return None if by_layout(record)[0] else name


def _is_beside(name: str, text: str, wrapper: str) -> bool:
    return name.partition(".")[0] != wrapper and is_prose(text)


def by_layout(record: Record, text_columns: tuple[str, ...] = TEXT_COLUMNS) -> Found:
    """The record's chat, else its prompt and reply, else its text."""
    name = _first(record, CHAT_COLUMNS)
    chat, used = (turns, (name,)) if (turns := _turns(record.get(name))) else _exchange(record)
    if chat:
        system = [] if chat[0]["role"] == "system" else _turn("system", record.get("system"))
        return system + chat, ("system",) * len(system) + used
    name = next((name for name in text_columns if cell(record, name)), "")
    return (text, (name,)) if name and (text := as_text(cell(record, name))) else NOTHING


def by_names(record: Record, names: tuple[str, ...]) -> Found:
    """A chat if these columns make one, and else their texts as paragraphs."""
    cells = {name: value for name in names if (value := cell(record, name))}
    document, used = by_layout(cells, ())
    if set(used) == set(cells):
        return document, used
    chats = {name: _turns(value) for name, value in cells.items()}
    if all(chats.values()):
        return [turn for chat in chats.values() for turn in chat], tuple(cells)
    texts = {
        name: text
        for name, value in cells.items()
        if (text := as_text([part for _, part in fields(chats[name] or value, name)]))
    }
    return "\n\n".join(texts.values()), tuple(texts)


def cell(record: Record, name: str) -> Any:
    """A dotted name reaches into nested fields, and through lists of them."""
    if name in record or "." not in name:
        return record.get(name)
    return [text for path, text in fields(record) if f"{path}.".startswith(f"{name}.")] or None


def fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every string within `value`, with its dotted name."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, f"{path}.{fold(name)}" if path else fold(name))
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from fields(item, path)


def is_prose(text: str) -> bool:
    """Not a number, a label, a file's name or an address."""
    start = text.strip()[:100]
    has_words = " " in start or (len(start) > 9 and not start.isascii())
    return has_words and 3 * sum(map(str.isalpha, start)) > len(start)


def as_text(value: Any) -> str:
    """A string, or a list of strings or text parts, as text; empty if blank."""
    parts = value if isinstance(value, list) else [value]
    parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    text = "\n".join(part for part in parts if isinstance(part, str))
    # JSON can hold half of a surrogate pair, which tokenizers reject.
    return text.encode(errors="replace").decode() if text.strip() else ""


def fold(name: str) -> str:
    return name.strip().lower()


def _exchange(record: Record) -> tuple[list[Message], tuple[str, ...]]:
    prompt, reply = _first(record, PROMPT_COLUMNS), _first(record, REPLY_COLUMNS)
    if not reply:
        return [], ()
    given: tuple[str, ...] = (prompt,)
    if not (asked := _turns(record.get(prompt))):
        context = _first(record, ("input", "context"))
        names = [prompt] if record.get(context) is record.get(prompt) else [prompt, context]
        given = tuple(name for name in names if as_text(record.get(name)))
        asked = _turn("user", "\n\n".join(as_text(record[name]) for name in given))
    answered = _turns(record[reply]) or _turn("assistant", record[reply])
    if not asked or not answered:
        return [], ()
    if answered[0]["role"] != "assistant":
        return answered, (reply,)
    return asked + answered, (*given, reply)


def _turns(value: Any) -> list[Message]:
    if isinstance(value, str) and value.startswith("[{"):  # a chat kept as JSON in a cell
        with suppress(ValueError):
            value = json.loads(value)
    chat: list[Message] = []
    for turn in value if isinstance(value, list) else []:
        keys = _fold_keys(turn) if isinstance(turn, dict) else {}
        if role := ROLES.get(fold(str(keys.get(_first(keys, ("role", "from")))))):
            chat += _turn(role, keys.get(_first(keys, ("content", "value", "text"))))
    return chat


def _turn(role: str, content: Any) -> list[Message]:
    return [{"role": role, "content": text}] if (text := as_text(content)) else []


def _first(record: Record, names: tuple[str, ...]) -> str:
    """The first of these columns that is filled, or "", which no folded key is."""
    return next((name for name in names if record.get(name)), "")


def _fold_keys(record: Record) -> Record:
    """Of two keys that differ only in case, the last keeps the name. None is left blank."""
    folded: Record = {}
    for number, (key, value) in enumerate(record.items(), 1):
        name = fold(key) or f"column {number}"
        if name in folded:
            folded[f"{name} (before column {number})"] = folded[name]
        folded[name] = value
    return folded
