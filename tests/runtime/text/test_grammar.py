"""GBNF and JSON schemas."""

import json
import re

import pytest
from constrained import Writer, accepted, all_texts, small_tokenizer
from hotcold.runtime import Engine, HotcoldError, Sampling
from hotcold.runtime.text.grammar import constraint
from hotcold.runtime.text.grammar.gbnf import to_lark

JSON = r"""
root   ::= "{" ws (string ":" ws value ("," ws string ":" ws value){0,2})? "}"
value  ::= root | string | [1-9] [0-9]{0,3} | "true" # and so on
string ::=
  "\"" ( [^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u00" [0-9a-fA-F]{2}) ){0,5} "\""
ws     ::= | " "
"""
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [1, 20]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def accepts(gbnf, texts):
    return accepted(to_lark(gbnf), texts)


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= word "ab"\nword ::= [a-c]+', "[a-c]+ab"),
        ('root ::= word end\nword ::= [ab]+\nend ::= "a" | "c" end', "[ab]+c*a"),
        ('root ::= ("a" | "ab") rest\nrest ::= "bc" | "c" rest', "(a|ab)c*bc"),
        ('root ::= start Start\nstart ::= "a"{2,}\r\nStart ::= ( | [^a]{ 1 } )', "a{2,}[^a]?"),
        ('root ::= "" | root "a" . ', "(a.)*"),
    ],
)
def test_a_grammar_matches_exactly_its_language(gbnf, pattern):
    texts = all_texts("abc", 5)
    assert accepts(gbnf, texts) == [text for text in texts if re.fullmatch(pattern, text)]


def is_nested(text):
    """Whether `a` and `b` are one pair of brackets around balanced others and any `c`."""
    depths = [text[:end].count("a") - text[:end].count("b") for end in range(1, len(text) + 1)]
    return len(text) > 1 and depths[-1] == 0 and min(depths[:-1]) > 0


@pytest.mark.parametrize(
    "gbnf",
    [
        'root ::= "a" (text | root)* "b"\ntext ::= "c"+',
        'root ::= "a" inner "b"\ninner ::= | "c"{1,99} inner | root inner',
        'root ::= "a" inner? "b"\ninner ::= inner inner | "c" | root',
    ],
)
def test_nesting_around_free_text_matches_exactly(gbnf):
    texts = all_texts("abc", 7)
    assert accepts(gbnf, texts) == list(filter(is_nested, texts))


def test_a_literal_may_spell_an_added_token(tmp_path):
    writer = Writer(small_tokenizer(tmp_path))
    constraint = writer.compile('root ::= "<think>" [a-z]{3} "</think>" "<|start|>"')
    texts = list(writer.samples(constraint))
    assert len(texts) == 8
    assert all(re.fullmatch(r"<think>[a-z]{3}</think><\|start\|>", text) for text in texts)
    assert constraint.allowed()[writer.tokenizer.encode("<think>")[0]]


def test_characters_stay_characters():
    gbnf = r'root ::= "\u00e9/#\"\\" . [\]^&&-] [日-本\t] "\U0001F642"'
    good = ['é/#"\\\n]日🙂', 'é/#"\\日-\t🙂', 'é/#"\\x&本🙂']
    assert accepts(gbnf, [*good, 'é/#"\\xa日🙂']) == good


@pytest.fixture(scope="module")
def engine(prepared):
    return Engine(prepared("llama-relu").bundle)


def test_a_random_model_keeps_to_a_grammar_and_a_schema(engine):
    def texts(**constraint):
        samplings = (Sampling(temperature=2, seed=seed) for seed in range(6))
        done = [engine.generate("a", max_tokens=250, sampling=s, **constraint) for s in samplings]
        return [completion.text for completion in done if completion.finish_reason == "stop"]

    objects, people = texts(grammar=JSON), texts(json_schema=PERSON)
    assert len(set(objects)) > 1
    assert all(isinstance(json.loads(text), dict) for text in objects)
    assert len(people) == 6
    for person in map(json.loads, people):
        assert (list(person), person["age"] in (1, 20)) == (["name", "age"], True)
        assert len(person["name"]) <= 6


CHAIN = "".join(f'a{i} ::= "x" a{i + 1}?\n' for i in range(4000))


@pytest.mark.parametrize(
    ("constraint", "phrase"),
    [
        ({"grammar": 'root ::= "a'}, "line 1"),
        ({"grammar": "root ::= word"}, "no rule named word"),
        ({"grammar": 'a ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= ("a"'}, "not closed"),
        ({"grammar": r'root ::= "\d"'}, "not an escape"),
        ({"grammar": "root ::= [z-a]"}, "cannot be used"),
        ({"grammar": "root ::= root"}, "no token of this model"),
        ({"grammar": f'root ::= a0\n{CHAIN}a4000 ::= "b"'}, "nested too deeply"),
        ({"grammar": "#" * 100_001}, "longer than"),
        ({"json_schema": "{"}, "cannot be used"),
        ({"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "Keep one"),
    ],
)
def test_bad_grammars(engine, constraint, phrase):
    with pytest.raises(HotcoldError, match=phrase):
        engine.generate("a", **constraint)


def test_a_grammar_that_takes_minutes_is_given_up(engine, monkeypatch):
    monkeypatch.setattr(constraint, "_TRIAL_SECONDS", 0.3)
    with pytest.raises(HotcoldError, match="took over"):
        engine.generate("a", grammar="root ::= " + ".?" * 30_000)


def test_the_command_takes_text_or_files(hotcold, prepared, tmp_path):
    generate = ("generate", prepared("t5").bundle, "-p", "a")
    (tmp_path / "g").write_bytes('# é\r\nroot ::= "oui" | "déjà"\r\n'.encode("utf-16"))
    (tmp_path / "s").write_bytes('{"const": "é"}'.encode("utf-8-sig"))
    assert hotcold(*generate, "--grammar-file", tmp_path / "g").out in ("oui\n", "déjà\n")
    assert json.loads(hotcold(*generate, "--json-schema", tmp_path / "s").out) == "é"
    assert "Raise -n" in hotcold(*generate, "--grammar", 'root ::= "x"{9}', "-n", 2).err
    hotcold(*generate, "--grammar", tmp_path / "none").assert_refused("No such file")
