"""Rewrites a conversation so that its template shows all of it."""

import json
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from ..conversation import Tool, ToolCall, Turn
from .dialect import Dialect
from .messages import Message, as_function, as_message
from .syntax import WritableSyntax

_ABOUT_TOOLS = """\
These tools are available:
{tools}
To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>

Call a tool only when the request needs it. \
Reply to greetings, general questions and writing tasks yourself, in plain words."""

Step = tuple[Turn, list[Turn]]  # a turn, and the results of its calls


def template_messages(
    turns: Sequence[Turn], tools: Sequence[Tool], dialect: Dialect
) -> list[Message]:
    steps = _matched(turns)
    if dialect.shows_calls and not dialect.shows_parallel_calls:
        steps = [single for step in steps for single in _one_call_each(*step)]
    turns = _shown([turn for first, results in steps for turn in (first, *results)], dialect)
    if tools and not dialect.knows_tools:
        turns = _with_system(turns, _ABOUT_TOOLS.format(tools="\n".join(map(_listed, tools))))
    if tools and dialect.syntax_name == "phi4":
        first, *others = map(as_message, _with_system(turns, ""))
        return [first | {"tools": f"[{', '.join(map(_listed, tools))}]"}, *others]
    shows_first = dialect.shows_system and (dialect.shows_system_with_results or not tools)
    turns = _system_where_it_fits(turns, shows_first, dialect.shows_later_system)
    return list(map(as_message, _alternating(turns) if dialect.alternates else turns))


def _listed(tool: Tool) -> str:
    return json.dumps(as_function(tool)["function"], ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _matched(turns: Sequence[Turn]) -> list[Step]:
    """Calls get ids that every template takes, and results follow in the order of their calls."""
    steps, numbers = list[Step](), count(1)
    waiting = dict[str, list[ToolCall]]()  # by the client's id
    for turn in turns:
        if turn.role != "tool":
            calls = [replace(call, id=f"call{next(numbers):05}") for call in turn.calls]
            steps.append((replace(turn, calls=calls), []))
            waiting = {}
            for given, call in zip(turn.calls, calls, strict=True):
                waiting.setdefault(given.id, []).append(call)
        elif waiting:
            answered = turn.call_id if turn.call_id in waiting else next(iter(waiting))
            call = waiting[answered].pop(0)
            if not waiting[answered]:
                del waiting[answered]
            steps[-1][1].append(replace(turn, call_id=call.id, name=call.name))
        else:  # its call was dropped, and some templates refuse a result without one
            steps.append((Turn("user", _as_response(turn)), []))
    return [(turn, sorted(results, key=lambda result: result.call_id)) for turn, results in steps]


def _one_call_each(turn: Turn, results: list[Turn]) -> Iterator[Step]:
    if not turn.calls:
        yield turn, results
    answers = {result.call_id: [result] for result in results}
    for call in turn.calls:
        yield replace(turn, calls=[call]), answers.get(call.id, [])
        turn = Turn("assistant")


def _as_response(result: Turn) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"


def _shown(turns: list[Turn], dialect: Dialect) -> list[Turn]:
    """Puts into a turn's text what its template would leave out."""
    shown, syntax, thinking = list[Turn](), dialect.syntax, dialect.thinking
    asked = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        if turn.calls and not dialect.shows_calls:
            assert isinstance(syntax, WritableSyntax)
            text = "\n".join(filter(None, [turn.content, syntax.write(turn.calls)]))
            turn = replace(turn, content=text, calls=())
        if turn.calls and dialect.channels:  # its template takes one text beside a call
            turn = replace(turn, content="", reasoning=_joined(turn.reasoning, turn.content))
        # Models are trained to see only the reasoning since the last question.
        if turn.reasoning and thinking and not dialect.shows_reasoning and index > asked:
            thought = thinking.opening + turn.reasoning + thinking.closing + thinking.gap
            turn = replace(turn, content=thought + turn.content, reasoning="")
        if turn.role == "tool" and not dialect.shows_results:
            turn = Turn("user", _as_response(turn))
        after_result = index > 0 and turns[index - 1].role == "tool"
        if after_result and turn.role == shown[-1].role == "user":
            turn = Turn("user", f"{shown.pop().content}\n{turn.content}")
        shown.append(turn)
    return shown


def _with_system(turns: Sequence[Turn], text: str) -> list[Turn]:
    if turns and turns[0].role == "system":
        return [replace(turns[0], content=_joined(turns[0].content, text)), *turns[1:]]
    return [Turn("system", text), *turns]


def _system_where_it_fits(
    turns: Sequence[Turn], shows_first: bool, shows_later: bool
) -> list[Turn]:
    """A later one stays in its place, as moving it to the start would spoil the prompt cache."""
    fitted, moved = list[Turn](), False
    for turn in turns:
        misfit = turn.role == "system" and not (shows_later if fitted else shows_first)
        if (
            fitted
            and fitted[-1].role != "assistant"
            and (misfit or (moved and turn.role == "user"))
        ):
            fitted[-1] = replace(fitted[-1], content=_joined(fitted[-1].content, turn.content))
        else:
            fitted.append(replace(turn, role="user") if misfit else turn)
        moved = misfit and fitted[-1].role == "user"
    return fitted


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Calls and their results count for neither side."""
    joined = list[Turn]()
    for turn in turns:
        before = joined[-1] if joined else Turn("system")
        asks_on = turn.role == "user" and before.role in ("user", "tool")
        if asks_on or (turn.role == before.role == "assistant" and not before.calls):
            text = _joined(before.content, turn.content)
            joined[-1] = replace(before if asks_on else turn, content=text)
        else:
            joined.append(turn)
    return joined
