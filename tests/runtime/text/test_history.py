"""What templates are given of a conversation with tools, whatever they were written to take."""

import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.text.conversation import Conversation, Tool, ToolCall, Turn
from hotcold.runtime.text.replies.asking import Asking
from replies import ADDED, HELLO, SPECIAL, THINKER, Scripted, marked_tokenizer, template

TOOLS = [Tool("add", "Adds.")]
CALLS = [ToolCall("add", {"x": 1}, "first"), ToolCall("add", {"x": 2}, "second")]
ROUND_TRIP = [
    *HELLO,
    Turn("assistant", "", "Hm", CALLS),
    Turn("tool", "two", call_id="second"),
    Turn("tool", "one", call_id="first"),
]
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}</turn>{% endfor %}<turn>"
VALUE = "[{{ c.function.arguments.x }}]"


def refusing(condition):
    return f"{{% for m in messages if {condition} %}}{{{{ raise_exception('no') }}}}{{% endfor %}}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = marked_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return lambda text: Scripted(tokenizer, text)


def turns_of(prompt):
    return prompt.removeprefix("<turn>").split("</turn><turn>")[:-1]


def test_reasoning_calls_and_results_reach_the_template(model):
    listed, *turns = turns_of(model(THINKER).prompt(ROUND_TRIP, tools=TOOLS))
    assert '"name": "add", "description": "Adds."' in listed
    calls = "".join(f'{{"name": "add", "arguments": {{"x": {x}}}}}' for x in (1, 2))
    thought = "<think>\nHm\n</think>\n\n"
    assert turns == ["user:Hello", f"assistant:{thought}{calls}", "tool:one", "tool:two"]
    assert "Adds." not in model(THINKER).prompt(HELLO, tools=TOOLS, tool_choice="none")


def test_a_template_that_takes_one_call_and_ids_of_nine(model):
    picky = refusing("m.tool_calls | length > 1 or (m.tool_call_id or 'x' * 9) | length != 9")
    prompt = model(template("Environment: ipython", call=VALUE, extra=picky)).prompt(ROUND_TRIP)
    assert turns_of(prompt)[1:] == ["assistant:[1]", "tool:one", "assistant:[2]", "tool:two"]


def test_what_a_template_leaves_out_goes_into_the_text(model):
    prompt = model(template("List of tools: <think>", call="")).prompt(ROUND_TRIP)
    calls = "<|tool_call_start|>[add(x=1), add(x=2)]<|tool_call_end|>"
    assert turns_of(prompt)[1] == f"assistant:<think>Hm</think>{calls}"


def test_a_template_without_tools_is_told_of_them(model):
    plain = model(PLAIN)
    system, _, called, results = turns_of(plain.prompt(ROUND_TRIP, tools=TOOLS))
    assert system.startswith("system:")
    assert '{"name": "add", "description": "Adds."' in system
    assert results == "user:" + "\n".join(
        f"<tool_response>\n{text}\n</tool_response>" for text in ("one", "two")
    )
    tools = [Tool("add", "", {"type": "object"})]
    played = plain.play(called.removeprefix("assistant:"), messages=ROUND_TRIP, tools=tools)
    assert played.calls == [("add", {"x": 1}), ("add", {"x": 2})]


def test_such_a_template_is_not_told_of_tools_that_are_only_offered(model):
    plain = model(PLAIN)
    played = plain.play("Hi", tools=TOOLS)
    assert (played.prompt, played.parts) == (plain.prompt(HELLO), ("", "Hi", []))
    for wanted in ({"tool_choice": "required"}, {"template_arguments": {"describe_tools": True}}):
        assert "Adds." in plain.prompt(HELLO, tools=TOOLS, **wanted)


def test_system_messages_go_where_the_template_takes_them(model):
    a, b, c = (Turn("system", text) for text in "ABC")
    turns = [a, b, Turn("user", "1"), Turn("assistant", "2"), c, Turn("user", "3")]
    anywhere = ["system:A", "system:B", "user:1", "assistant:2", "system:C", "user:3"]
    assert turns_of(model(template()).prompt(turns)) == anywhere
    only_first = template(extra=refusing("m.role == 'system' and m is not sameas messages[0]"))
    ending = ["assistant:2", "user:C\n\n3"]
    assert turns_of(model(only_first).prompt(turns)) == ["system:A\n\nB", "user:1", *ending]
    nowhere = template(extra=refusing("m.role == 'system'"))
    assert turns_of(model(nowhere).prompt(turns)) == ["user:A\n\nB\n\n1", *ending]


def test_turns_are_joined_for_a_template_whose_roles_alternate(model):
    strict = template(extra=refusing("messages[1] is defined and messages[1].role == 'user'"))
    turns = [Turn(role, text) for role in ("user", "assistant") for text in "12"] + HELLO
    assert turns_of(model(strict).prompt(turns)) == [
        "user:1\n\n2",
        "assistant:1\n\n2",
        "user:Hello",
    ]


@pytest.mark.parametrize(
    "text", [THINKER, template("<arg_key>"), template("<|tool_call|>", call="")]
)
def test_text_from_tools_stays_text(model, text):
    chat = model(text).chat

    def markers(words):
        tools = [Tool("add", words, {"properties": {words: {"description": words}}})]
        called = Turn("assistant", "", words, [ToolCall("add", {words: [words]})])
        asked = Conversation([*HELLO, called, Turn("tool", words)], tools=tools)
        tokens = Asking(chat, asked, 30_000).tokens()
        assert words in chat.tokenizer.decode(tokens, keep_special=True)
        return [token for token in tokens if token in chat.tokenizer.added.values()]

    known = [name for name in ADDED.split() if name in text or name in chat.dialect.markers]
    assert len(known) >= (0 if "<|" in text else 4)
    assert markers(" ".join(SPECIAL.split() + known)) == markers("words")


@pytest.mark.parametrize(
    ("asked", "phrase"),
    [
        ({"tools": [Tool('a"b')]}, "cannot name a tool"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": TOOLS, "only_tool": "other"}, "other"),
        ({"tool_choice": "required"}, "no tools"),
        ({"continuing": True}, "can be continued"),
    ],
)
def test_contradictions_are_refused(asked, phrase):
    with pytest.raises(HotcoldError, match=phrase):
        Conversation(HELLO, **asked)


def test_arguments_that_are_nested_too_deeply_are_refused(model):
    arguments = {}
    for _ in range(5000):
        arguments = {"x": arguments}
    with pytest.raises(HotcoldError, match="too deeply"):
        model(template(call="", sign="<tool_call>")).prompt(
            [Turn("assistant", calls=[ToolCall("add", arguments)])]
        )
