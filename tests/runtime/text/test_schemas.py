"""JSON schemas as people write them. Pydantic, which wrote them, judges what comes out."""

import datetime
import json
import re
import uuid
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from constrained import Writer, accepted, all_texts, small_tokenizer
from hotcold.runtime import HotcoldError
from hotcold.runtime.text.grammar.schema import to_grammar
from pydantic import BaseModel, Field, IPvAnyAddress, TypeAdapter, WithJsonSchema


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Colour(Enum):
    RED, GREEN = "red", "green"


class Tree(BaseModel):
    path: Path
    children: list["Tree"] = Field([], max_length=1)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def decimal(digits, **limits):
    """With the pattern that Pydantic 2.12 gives it."""
    schema = {"type": "string", "pattern": f"^(?!^[-+.]*$)[+-]?0*{digits}"}
    return Annotated[Decimal, Field(**limits), WithJsonSchema(schema)]


Number = decimal(r"\d*\.?\d*$")
Money = decimal(r"(?:\d{0,2}|(?=[\d.]{1,5}0*$)\d{0,2}\.\d{0,2}0*$)", max_digits=4, decimal_places=2)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return Writer(small_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Pet, {"kind": "dog", "good": False}),
        (list[Pet], [{"kind": "cat"}, {"kind": "dog"}]),
        (set[Colour], ["green", "red"]),
        (frozenset[Annotated[int, Field(ge=0, le=3)]], [1, 0, 3]),
        (set[str], ["a", "ab", ""]),
        (Tree, {"path": "/a b", "children": [{"path": "c"}]}),
        (Number, "-12.50"),
        (Money, "12.34"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-12-31T23:59:59Z"),
        (uuid.UUID, str(uuid.UUID(int=7))),
        (IPvAnyAddress, "10.0.0.255"),
        (dict[Colour, bool], {"red": True}),
        (tuple[bool, Colour], [True, "red"]),
    ],
)
def test_what_is_written_is_valid_for_pydantic(writer, kind, example):
    adapter = TypeAdapter(kind)
    constraint = writer.compile(schema=adapter.json_schema())
    assert writer.can_write(constraint, json.dumps(example))
    texts = list(writer.samples(constraint))
    assert texts
    for text in texts:
        value = adapter.validate_json(text)
        if isinstance(value, set | frozenset):
            assert len(value) == len(json.loads(text)), text


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Pet, "{}"),
        (Pet, '{"kind": "cat", "lives": 10}'),
        (set[Colour], '["red", "green", "red"]'),
        (set[float], "[1, 1.0]"),
        (set[tuple[int, int]], "[[1, 2], [1, 2]]"),
        (Number, '"+."'),
        (Money, '"1.234"'),
        (datetime.date, '"2023-02-29"'),
    ],
)
def test_what_is_invalid_cannot_be_written(writer, kind, text):
    assert not writer.can_write(writer.compile(schema=TypeAdapter(kind).json_schema()), text)


@pytest.mark.parametrize(
    "pattern", ["^(?!a*$)[ab]*1?$", r"^(?=.*1)(?=.*a).{3,}$", r"\bab\b", "a(?!b)", "^(?!ab)(a|b)+$"]
)
def test_a_pattern_with_look_aheads_matches_as_in_python(pattern):
    grammar, _ = to_grammar({"type": "string", "pattern": pattern})
    texts = all_texts("ab1-", 4)
    wanted = [json.dumps(text) for text in texts if re.search(pattern, text)]
    assert accepted(grammar, list(map(json.dumps, texts))) == wanted


@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"type": "string", "pattern": "(?<=a)b"}, '"pattern": "(?<=a)b"'),
        ({"type": "string", "pattern": r"(a)\1"}, r'"pattern": "(a)\\1"'),
        ({"type": "string", "pattern": "(a"}, '"pattern": "(a"'),
        ({"type": "string", "format": "isbn"}, '"format": "isbn"'),
        ({"not": {"const": 1}}, '"not": {"const": 1}'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf"'),
        ({"$ref": "other.json"}, '"$ref": "other.json"'),
    ],
)
def test_a_refusal_names_the_keyword_its_place_and_a_reason(writer, inner, named):
    with pytest.raises(HotcoldError) as refusal:
        writer.compile(schema={"type": "object", "properties": {"a": inner}})
    assert named in str(refusal.value)
    assert re.search(r"at #/properties/a cannot be enforced: \w.{15}", str(refusal.value))
