"""Enforces `uniqueItems`, which no grammar can, by following the JSON as it is written.

A token is ruled out if it completes a repeated item, or if the schema would then leave nothing
but repeats, as after `["red", "r` with an enum of colours.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import llguidance
import numpy as np

from .schema import UNIQUE, Node
from .vocabulary import Vocabulary

_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_MOST_PADDING = 3  # characters that may be tried on a number that repeats another


class _Open(NamedTuple):
    """An array or an object that has not been closed."""

    schemas: list[Node]  # all that may apply to it
    is_array: bool
    unique: bool  # its items, or its keys where `minProperties` counts them
    start: int  # of its unfinished value, in the text
    done: int = 0  # finished values, and keys
    key: str = ""
    texts: tuple[bytes, ...] = ()
    values: frozenset[bytes] = frozenset()


class _Place(NamedTuple):
    opened: tuple[_Open, ...] = ()
    text: bytes = b""  # without spaces, and with one spelling for each number and string
    scalar: bytes = b""  # unfinished


class UniqueItems:
    def __init__(self, schema: Node, matcher: llguidance.LLMatcher, vocabulary: Vocabulary) -> None:
        """`matcher` has the same grammar, with a token for each byte."""
        self._schema, self._matcher, self._vocabulary = schema, matcher, vocabulary
        self._place = _Place()

    def copy(self) -> "UniqueItems":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def restrict(self, allowed: np.ndarray) -> None:
        place, vocabulary = self._place, self._vocabulary
        if not any(container.unique for container in place.opened):
            tokens = set(vocabulary.with_items)
        elif place.scalar.startswith(b'"'):  # only these can end the string or keep to a repeat
            tokens = set(vocabulary.with_quote[allowed[vocabulary.with_quote]].tolist())
            for rest in _rests(place):
                for size in range(1, min(len(rest), vocabulary.longest) + 1):
                    tokens.update(vocabulary.tokens_of.get(rest[:size], ()))
        else:
            tokens = set(np.flatnonzero(allowed).tolist())
        for token in tokens:
            if allowed[token]:
                allowed[token] = self._leads_on(place, vocabulary.texts[token], _MOST_PADDING)

    def advance(self, token: int) -> bool:
        """Returns whether all items are still distinct."""
        text = self._vocabulary.texts[token]
        self._matcher.consume_tokens(list(text))
        place = self._after(self._place, text)
        self._place = place or self._place
        return place is not None

    def _leads_on(self, before: _Place, text: bytes, padding: int) -> bool:
        if not (place := self._after(before, text)):
            return False
        if not any(_rests(place)):
            if not _repeats_a_number(place):
                return True
            if (padding := padding - 1) < 0:
                return False
        self._matcher.consume_tokens(list(text))
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:255]
        following = (bytes([byte]) for byte in np.flatnonzero(mask))
        found = any(self._leads_on(place, byte, padding) for byte in following)
        self._matcher.rollback(len(text))
        return found

    def _after(self, start: _Place, text: bytes) -> _Place | None:
        """None if this completes a repeat."""
        place: _Place | None = start
        for index in range(len(text)):
            place = place and self._after_byte(place, text[index : index + 1])
        return place

    def _after_byte(self, place: _Place, byte: bytes) -> _Place | None:
        opened, text, scalar = place
        if scalar.startswith(b'"') or byte not in b"[]{},: \t\r\n":
            if byte == b'"' and _STRING.fullmatch(scalar + byte):
                return _finish(opened, text + _canonical(scalar + byte))
            return _Place(opened, text, scalar + byte)
        if scalar:
            finished = _finish(opened, text + _canonical(scalar))
            return finished and self._after_byte(finished, byte)
        if byte in b"]}":
            return _finish(opened[:-1], text + byte)
        if byte in b"[{":
            nodes = _children(opened[-1]) if opened else [self._schema]
            schemas = self._applying(nodes)
            unique = any(
                UNIQUE.items() <= s.items() if byte == b"[" else s.get("minProperties", 0) > 1
                for s in schemas
            )
            return _Place(
                (*opened, _Open(schemas, byte == b"[", unique, len(text) + 1)), text + byte
            )
        if byte in b",:":
            return _Place((*opened[:-1], opened[-1]._replace(start=len(text) + 1)), text + byte)
        return place

    def _applying(self, nodes: list[Any]) -> list[Node]:
        found = dict[int, Node]()
        while nodes:
            if isinstance(node := nodes.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                nodes += [
                    inner for key in ("allOf", "anyOf", "oneOf") for inner in node.get(key, ())
                ]
                if "$ref" in node:
                    nodes.append(self._schema["$defs"][node["$ref"].rsplit("/", 1)[1]])
        return list(found.values())


def _children(parent: _Open) -> list[Any]:
    children = []
    for schema in parent.schemas:
        if parent.is_array:
            first, rest = schema.get("prefixItems", []), schema.get("items")
            if isinstance(rest, list):  # as older drafts write a tuple
                first, rest = rest, schema.get("additionalItems")
            children.append(first[parent.done] if parent.done < len(first) else rest)
        elif parent.key in schema.get("properties", {}):
            children.append(schema["properties"][parent.key])
        else:
            children += schema.get("patternProperties", {}).values()
            children.append(schema.get("additionalProperties"))
    return children


def _finish(opened: tuple[_Open, ...], text: bytes) -> _Place | None:
    """A value or a key ends the text."""
    if not opened:
        return _Place()
    parent, own = opened[-1], text[opened[-1].start :]
    if _is_watched(parent):
        if (value := _canonical(own)) in parent.values:
            return None
        parent = parent._replace(texts=(*parent.texts, own), values=parent.values | {value})
    if not parent.is_array and parent.done % 2 == 0:
        parent = parent._replace(key=json.loads(own))
    elif not parent.is_array and own.startswith(b'"'):  # a union's tag rules out other members
        tag = json.loads(own)
        tags = (
            s.get("properties", {}).get(parent.key, {}).get("const", tag) for s in parent.schemas
        )
        fitting = [s for s, its in zip(parent.schemas, tags, strict=True) if its == tag]
        parent = parent._replace(schemas=fitting)
    return _Place((*opened[:-1], parent._replace(done=parent.done + 1, start=-1)), text)


def _is_watched(container: _Open) -> bool:
    is_item_or_key = container.is_array or container.done % 2 == 0
    return container.unique and is_item_or_key and container.start >= 0


def _rests(place: _Place) -> Iterator[bytes]:
    """What would make the unfinished item a repeat."""
    for container in filter(_is_watched, place.opened):
        begun = place.text[container.start :] + place.scalar
        yield from (text[len(begun) :] + b"," for text in container.texts if text.startswith(begun))


def _repeats_a_number(place: _Place) -> bool:
    """As 1.0 does 1, and -0 does 0."""
    if place.scalar[:1] in (b"", b'"'):
        return False
    with suppress(ValueError):
        number = place.scalar.rstrip(b".eE+-") or b"0"
        return any(_rests(place._replace(scalar=_canonical(number))))
    return False


def _canonical(text: bytes) -> bytes:
    def number(written: str) -> float:
        return int(value) if (value := float(written)).is_integer() else value

    value = json.loads(text, parse_float=number)
    return json.dumps(value, ensure_ascii=False, sort_keys=True).encode()
