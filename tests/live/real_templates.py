"""Takes each chat template in a folder through a conversation with tools.

The template is the reference: the calls that it writes into a history must be ones that the
grammar lets a model write, and that are read back as they were given.
"""

import sys
import tempfile
from pathlib import Path

from hotcold.runtime import HotcoldError
from hotcold.runtime.text.chat_template import sought_strings
from hotcold.runtime.text.conversation import Tool, ToolCall, Turn
from replies import Scripted, marked_tokenizer

NESTED = {"type": "object", "properties": {"ids": {"type": "array", "items": {"type": "integer"}}}}
PROPERTIES = {"all": {"type": "boolean"}, "code": {"type": "string"}, "where": NESTED}
TOOLS = [Tool("run", "TOOL-TEXT", {"type": "object", "properties": PROPERTIES})]
ARGUMENTS = {"all": True, "code": '  if a < b:\n\tsay("é")', "where": {"ids": [1, 2]}}
HISTORY = [
    Turn("system", "SYSTEM-1"),
    Turn("user", "USER-1"),
    Turn("assistant", "ANSWER-1"),
    Turn("system", "SYSTEM-2"),
    Turn("user", "USER-2"),
    Turn("assistant", "", "THOUGHT", [ToolCall("run", {"code": f"CALL-{n}"}) for n in (1, 2)]),
    Turn("tool", "RESULT-1"),
    Turn("tool", "RESULT-2"),
]
SHOWN = "TOOL-TEXT SYSTEM-1 USER-1 ANSWER-1 SYSTEM-2 USER-2 CALL-1 CALL-2 RESULT-1 RESULT-2"


def faults(model):
    dialect, prompt = model.chat.dialect, model.prompt(HISTORY, tools=TOOLS)
    drops_reasoning = not dialect.shows_reasoning and "</think>" in sought_strings(
        model.chat.template
    )
    wanted = SHOWN.split() + ["THOUGHT"] * bool(dialect.thinking and not drops_reasoning)
    yield from (f"{text} is not shown" for text in wanted if text not in prompt)

    if "USER-3" not in model.prompt([*HISTORY, Turn("user", "USER-3")], tools=TOOLS):
        yield "a message after a result is not shown"

    begun = [*HISTORY[:2], Turn("assistant", "It is ")]
    if not model.prompt(begun, continuing=True).endswith("It is "):
        yield "a message is not continued"

    called = [*HISTORY[:2], Turn("assistant", calls=[ToolCall("run", ARGUMENTS)]), HISTORY[-1]]
    after = model.prompt(called, tools=TOOLS).partition("USER-1")[2]
    starts = [*dialect.syntax.openings, " to=functions", '{"name"']
    script = after[min(after.index(start) for start in starts if start in after) :]
    job, asking = model.job(
        HISTORY[:2], tools=TOOLS, parallel_calls=False, template_arguments={"describe_tools": True}
    )
    if asking.phase == "opened":
        script = dialect.thinking.closing + dialect.thinking.gap + script
    played = model.play(script, job=(job, asking))
    written = played.written.removesuffix("<tool_response>")  # the script runs on past the turn
    if played.calls != [("run", ARGUMENTS)] or not script.startswith(written):
        yield f"the template wrote {script[:200]!r}, and the grammar let through {played.written!r}"


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer, failed = marked_tokenizer(Path(scratch)), False
    for path in sorted(Path(folder).glob("*.jinja")):
        model = Scripted(tokenizer, path.read_text("utf-8"))
        try:
            found = list(faults(model))
        except HotcoldError as error:
            found = [str(error)]
        dialect, failed = model.chat.dialect, failed or bool(found)
        syntax = dialect.syntax_name if dialect.knows_tools else "none of its own"
        reasoning = dialect.thinking.opening if dialect.thinking else "no reasoning"
        print(f"{path.stem}: {syntax}; {reasoning}; {'; '.join(found) or 'passed'}")
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
