"""Reasoning apart from the answer, its switch and budget, and continuing a message."""

import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.text.conversation import Tool, Turn
from replies import HELLO, THINKER, THOUGHT, Scripted, marked_tokenizer, template

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
FAMILIES = {  # a template, and what its models write before and after their reasoning
    "qwen3": (THINKER, "<think>\n", "\n</think>\n\n"),
    "opened": (template("<tool_call>", "<think>\n", THOUGHT), "", "\n</think>\n\n"),
    "glm": (template("<arg_key><think>"), "\n<think>", "</think>"),
    "mistral": (template("[ARGS][THINK]"), "[THINK]", "[/THINK]"),
    "gemma4": (template("<|tool_call><|channel>"), "<|channel>thought\n", "\n<channel|>"),
    "granite3": (template("<think><response>"), "<think>", "</think><response>"),
    "harmony": (template("<|channel|>"), ANALYSIS, f"<|end|><|start|>assistant{FINAL}"),
}
THOUGHTS, ANSWER = 'Not <tool_call> or {"a"},\n\nbut é', "Yes:\n\na < b"
NUMBER = {"type": "integer", "minimum": 10, "maximum": 99}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tokenizer = marked_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return {name: Scripted(tokenizer, text) for name, (text, _, _) in FAMILIES.items()}


def script(name, answer=ANSWER, thoughts=THOUGHTS):
    _, before, after = FAMILIES[name]
    return before + thoughts + after + answer


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_comes_apart_however_the_reply_is_cut(models, name):
    text = script(name) + "</response>" * (name == "granite3")
    for tools in ([], [Tool("wave")]):
        assert models[name].play(text, tools=tools).parts == (THOUGHTS, ANSWER, [])
    _, asking = models[name].job()
    for pieces in ([text], list(text)):
        reader = asking.reader()
        parts = [*map(reader.feed, pieces), reader.finish()]
        assert "".join(part.reasoning for part in parts) == THOUGHTS
        assert "".join(part.text for part in parts) == ANSWER
    assert (parts[-1].text, parts[-1].reasoning) == ("", "")  # nothing waited for the end


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grammar_applies_after_the_reasoning(models, name):
    job = models[name].job(schema=NUMBER)
    assert models[name].play(script(name, "42"), job=job).parts == (THOUGHTS, "42", [])
    played = models[name].play(script(name), job=job)
    assert played.choice.reasoning == THOUGHTS
    assert 10 <= int(played.choice.text) <= 99
    if name != "opened":
        assert models[name].play(FINAL * (name == "harmony") + "42", job=job).parts == (
            "",
            "42",
            [],
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_budget_ends_the_reasoning(models, name):
    played = models[name].play(script(name, thoughts="Z" * 99), reasoning_budget=7, schema=NUMBER)
    new_line = FAMILIES[name][1].endswith("\n")  # which is a token of the reasoning too
    assert played.choice.reasoning == "Z" * (7 - new_line)
    assert 10 <= int(played.choice.text) <= 99
    if THOUGHT in FAMILIES[name][0]:  # its template shows the white space around the closing
        assert "Z\n</think>\n\n" in played.written
    assert models[name].play(script(name), reasoning_budget=500).parts == (THOUGHTS, ANSWER, [])


def test_the_budget_does_not_split_a_character(models):
    played = models["mistral"].play("[THINK]éééé", reasoning_budget=3, max_tokens=6)
    assert played.written.startswith("[THINK]éé[/THINK]")


def test_a_required_call_follows_the_reasoning(models):
    played = models["qwen3"].play(
        script("qwen3"), tools=[Tool("wave")], tool_choice="required", only_tool="wave"
    )
    assert played.parts == (THOUGHTS, "", [("wave", {})])


def test_reasoning_that_is_cut_off_is_not_the_answer(models):
    played = models["opened"].play("ZZZZZZ", max_tokens=4)
    assert (played.parts, played.choice.finish) == (("ZZZZ", "", []), "length")
    assert played.choice.reasoning_tokens == 4


def test_the_switch_reaches_the_template_and_holds_without_one(models):
    played = models["qwen3"].play(ANSWER, reasoning=False)
    assert played.prompt.endswith("assistant:<think>\n\n</think>\n\n")
    assert played.parts == ("", ANSWER, [])
    assert models["qwen3"].prompt(HELLO, reasoning=True).endswith("assistant:")
    for name in FAMILIES.keys() - {"qwen3"}:
        played = models[name].play(script(name), reasoning=False, schema=NUMBER)
        assert (played.choice.reasoning, len(played.choice.text)) == ("", 2)


def test_an_answer_or_reasoning_is_continued(models):
    def play(name, text, *last, **asked):
        messages = [*HELLO, Turn("assistant", *last)]
        return models[name].play(text, messages=messages, continuing=True, **asked)

    played = play("opened", " blue <think>", "It is ", "Hm")
    assert played.prompt.endswith("Hello</turn><turn>assistant:<think>\nHm\n</think>\n\nIt is ")
    assert played.parts == ("", " blue <think>", [])
    for last in (("", "First, "), ("<think>\nFirst, ",)):
        played = play("qwen3", "so.\n</think>\n\nYes", *last)
        assert played.prompt.endswith("assistant:<think>\nFirst, ")
        assert played.parts == ("so.", "Yes", [])
    assert play("mistral", "", "", "First, ").prompt.endswith("assistant:[THINK]First, ")
    played = play("mistral", "so.[/THINK]Yes", "[THINK]First, ")
    assert (played.prompt[-14:], played.parts) == ("[THINK]First, ", ("so.", "Yes", []))
    assert play("opened", "Hm", "").parts == ("Hm", "", [])
    skipped = play("qwen3", "Yes", "<think>\n\n</think>\n\n")
    assert (skipped.prompt[-10:], skipped.parts) == ("</think>\n\n", ("", "Yes", []))


def test_a_grammar_holds_for_the_whole_of_a_continued_message(models):
    def play(begun):
        messages = [*HELLO, Turn("assistant", begun)]
        return models["qwen3"].play("234", messages=messages, continuing=True, schema=NUMBER)

    assert (play("1").choice.text, play("12").choice.text) == ("2", "")
    with pytest.raises(HotcoldError, match="does not fit"):
        play("x")
