"""Each family's calls: what the grammar lets a model write, and what is read from it."""

import datetime
import json
from typing import Annotated, Literal

import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.generate.generation import Generation
from hotcold.runtime.text.conversation import Tool
from hotcold.runtime.text.replies.families import SYNTAXES
from pydantic import BaseModel, ConfigDict, Field
from replies import Scripted, marked_tokenizer, template

# Every family's closing markers and openings, as text inside a string.
NOTE = "a </tool_call> <tool_call|> </parameter> [TOOL_CALLS] <|tool_call_end|> )] }, 'é'"
CALLS = [("note", {"pinned": True, "text": NOTE, "times": 12}), ("note_all", {"text": "12"})]
PROPERTIES = {
    "pinned": {"type": "boolean"},
    "text": {"type": "string"},
    "times": {"type": "integer"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [Tool("note", "", SCHEMA), Tool("note_all", "", SCHEMA)]

FIRST, SECOND = f'{{"pinned": true, "text": "{NOTE}", "times": 12}}', '{"text": "12"}'
ONE, TWO = (
    f'{{"name": "note", "arguments": {FIRST}}}',
    f'{{"name": "note_all", "arguments": {SECOND}}}',
)
PYTHON = f'note(pinned=True, text="{NOTE}", times=12)', 'note_all(text="12")'
WRITTEN = {  # what its template holds, and those calls as its models write them
    "hermes": (
        "<tool_call>",
        f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
    ),
    "granite3": ("<|tool_call|>", f"<|tool_call|>[{ONE}, {TWO}]"),
    "phi4": ("<|/tool|>", f"<|tool_call|>[{ONE}, {TWO}]<|/tool_call|>"),
    "nemotron": ("<TOOLCALL>", f"<TOOLCALL>[{ONE}, {TWO}]</TOOLCALL>"),
    "mistral-list": ("[TOOL_CALLS]", f"[TOOL_CALLS] [{ONE}, {TWO}]"),
    "mistral": ("[ARGS]", f"[TOOL_CALLS]note[ARGS]{FIRST}[TOOL_CALLS]note_all[ARGS]{SECOND}"),
    "llama3": ("Environment: ipython", f'{{"name": "note", "parameters": {FIRST}}}'),
    "harmony": (
        "<|channel|>",
        f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{FIRST}",
    ),
    "qwen-xml": (
        "<parameter=",
        "<tool_call>\n<function=note>\n<parameter=pinned>\nTrue\n</parameter>\n<parameter=text>\n"
        f"{NOTE}\n</parameter>\n<parameter=times>\n12\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=note_all>\n<parameter=text>\n12\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    "glm": (
        "<arg_key>",
        "<tool_call>note<arg_key>pinned</arg_key><arg_value>true</arg_value><arg_key>text</arg_key>"
        f"<arg_value>{NOTE}</arg_value><arg_key>times</arg_key><arg_value>12</arg_value></tool_call>"
        "\n<tool_call>note_all\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n</tool_call>",
    ),
    "gemma4": (
        "<|tool_call>",
        f'<|tool_call>call:note{{pinned:true,text:<|"|>{NOTE}<|"|>,times:12}}<tool_call|>'
        '<|tool_call>call:note_all{text:<|"|>12<|"|>}<tool_call|>',
    ),
    "lfm2": ("List of tools: ", f"<|tool_call_start|>[{', '.join(PYTHON)}]<|tool_call_end|>"),
    "olmo3": ("<functions>", "<function_calls>" + "\n".join(PYTHON) + "</function_calls>"),
}
NOTATIONS = ["hermes", "qwen-xml", "glm", "gemma4", "lfm2"]  # the others write JSON, as the first


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tokenizer = marked_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return {name: Scripted(tokenizer, template(sign)) for name, (sign, _) in WRITTEN.items()}


def all_calls(name):
    return CALLS if SYNTAXES[name].parallel else CALLS[:1]


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_are_let_through_and_read(models, name):
    script = WRITTEN[name][1]
    for choice in ("auto", "required"):
        played = models[name].play(script, tools=TOOLS, tool_choice=choice)
        assert (played.written, played.parts) == (script, ("", "", all_calls(name)))
        assert played.choice.finish == "tool_calls"


@pytest.mark.parametrize("name", SYNTAXES)
def test_what_a_syntax_forces_can_be_drafted(models, name, monkeypatch):
    script, advance, drafts = WRITTEN[name][1], Generation.advance, []

    def draft_and_advance(generation, logits):
        drafts.append((generation.history, len(generation.history), generation.forced(15)))
        advance(generation, logits)

    monkeypatch.setattr(Generation, "advance", draft_and_advance)
    assert models[name].play(script, tools=TOOLS, tool_choice="required").written == script
    assert all(history[at : at + len(draft)] == draft for history, at, draft in drafts)
    assert sum(bool(draft) for *_, draft in drafts) > 8


@pytest.mark.parametrize("name", SYNTAXES)
def test_text_is_free_until_a_call_opens(models, name):
    model, script, words = models[name], WRITTEN[name][1], '{"name": "note"} < [x'
    job = model.job(tools=TOOLS)
    answer = f"<|channel|>final<|message|>{words}" if name == "harmony" else words
    played = model.play(answer, job=job)
    assert (played.parts, played.choice.finish) == (("", words, []), "stop")
    before = {
        "harmony": "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
        "llama3": "Wait. <|python_tag|>",
    }.get(name, "Wait.\n\n")
    assert model.play(before + script, job=job).parts == ("", "Wait.", all_calls(name))


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_that_is_cut_off_is_none(models, name):
    script, (_, asking) = WRITTEN[name][1], models[name].job(tools=TOOLS)
    whole_at = script.index("12", script.index(NOTE)) + len("12}")
    for end in range(len(script)):
        reader = asking.reader()
        parts = [
            reader.feed(script[: end // 2]),
            reader.feed(script[end // 2 : end]),
            reader.finish(),
        ]
        calls = [(call.name, call.arguments) for part in parts for call in part.calls]
        assert calls in ([], CALLS[:1] if end >= whole_at else [])
        text = "".join(part.text for part in parts)
        assert text in ("", script[:end] if end < script.index("pinned") - 2 else "")
    played = models[name].play(script, max_tokens=40, tools=TOOLS)
    assert (played.parts, played.choice.finish) == (("", "", []), "length")


@pytest.mark.parametrize("name", SYNTAXES)
def test_one_call_of_one_tool_can_be_demanded(models, name):
    model = models[name]
    assert model.play(WRITTEN[name][1], tools=TOOLS, parallel_calls=False).calls == CALLS[:1]
    tools = [*TOOLS, Tool("wave")]
    played = model.play("No.", tools=tools, tool_choice="required", only_tool="wave")
    assert (played.choice.text, played.calls) == ("", [("wave", {})])


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Stop(Strict):
    day: datetime.date
    kind: Literal["bus", "1", 2] = "bus"


class Trip(Strict):
    code: Annotated[str, Field(pattern=r"^\d{2}/[a-c]$|^x$")]
    name: Annotated[str, Field(min_length=2, max_length=4)] | None = None
    seats: Annotated[int, Field(ge=3, le=40)]
    stops: Annotated[list[Stop], Field(min_length=1, max_length=2)]
    paid: bool = False


@pytest.mark.parametrize("name", NOTATIONS)
def test_random_arguments_fit_the_schema(models, name):
    """Pydantic wrote the schema, and is the judge."""
    tools = [Tool("book", "", Trip.model_json_schema(), strict=True)]
    job, keys = models[name].job(tools=tools, tool_choice="required", only_tool="book"), set()
    for seed in range(6):
        (call,) = models[name].play("\0", seed=seed, job=job).choice.calls
        Trip.model_validate_json(json.dumps(call.arguments))
        keys |= call.arguments.keys()
    assert keys > {"code", "seats", "stops"}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("keyword", [{"not": {"const": "x"}}, {"format": "odd"}, {"type": "odd"}])
def test_only_a_strict_tool_is_refused_for_its_schema(models, name, keyword):
    schema = SCHEMA | {"properties": PROPERTIES | {"text": {"type": "string"} | keyword}}
    tools = [Tool("note", "", schema), TOOLS[1]]
    assert models[name].play(WRITTEN[name][1], tools=tools).calls == CALLS
    with pytest.raises(HotcoldError, match="strict tool note"):
        models[name].job(tools=[Tool("note", "", schema, strict=True)])


@pytest.mark.parametrize("name", NOTATIONS)
def test_an_argument_that_is_not_listed_cannot_be_written(models, name):
    script = WRITTEN[name][1].replace("times", "other")
    assert "other" not in models[name].play(script, max_tokens=400, tools=TOOLS).written


def test_with_a_schema_the_answer_fits_it_or_calls(models):
    model, schema = models["hermes"], {"type": "string"}
    job, quoted = model.job(schema=schema, tools=TOOLS), '"<tool_call>{} </tool_call>"'
    assert model.play(quoted, job=job).parts == ("", quoted, [])
    assert model.play(WRITTEN["hermes"][1], job=job).calls == CALLS
    assert model.play("Plain words", job=job, max_tokens=1).written[0] in '"\n<'


def test_a_reply_ends_where_the_model_would_make_up_a_result(models):
    played = models["hermes"].play(WRITTEN["hermes"][1] + "\n<tool_response>\n3", tools=TOOLS)
    assert (played.parts, played.choice.finish) == (("", "", CALLS), "tool_calls")


def test_a_value_without_quotes_has_the_type_that_its_schema_allows(models):
    kinds = {"a": {"type": ["string", "null"]}, "b": {"$ref": "#/$defs/n"}, "c": {"enum": ["1", 2]}}
    tools = [Tool("f", "", {"properties": kinds, "$defs": {"n": {"type": "number"}}})]
    for written, read in {
        ("None", "1.5", "2"): (None, 1.5, 2),
        ("None of them", "7", "1"): ("None of them", 7, "1"),
        (" 12\n", "-1", "2"): (" 12\n", -1, 2),
    }.items():
        pairs = zip("abc", written, strict=True)
        members = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in pairs)
        played = models["glm"].play(f"<tool_call>f{members}</tool_call>", tools=tools)
        assert played.calls == [("f", dict(zip("abc", read, strict=True)))]


def test_other_ways_to_write_a_call(models):
    bare = WRITTEN["qwen-xml"][1].removeprefix("<tool_call>\n")
    assert models["qwen-xml"].play(bare, tools=TOOLS).calls == CALLS
    assert models["granite3"].play(f"<tool_call>[{ONE}, {TWO}]", tools=TOOLS).calls == CALLS
    assert models["hermes"].play(ONE, tools=TOOLS).parts == ("", "", CALLS[:1])
    in_role = f" to=functions.note<|channel|>commentary json<|message|>{FIRST}"
    assert models["harmony"].play(in_role, tools=TOOLS).calls == CALLS[:1]
