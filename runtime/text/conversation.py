"""What a client asks of a chat model, in no API's words and no template's."""

import re
import secrets
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from ..system.errors import HotcoldError

_NAME = re.compile(r"[\w.:/-]{1,128}")

ToolChoice = Literal["auto", "none", "required"]


def new_call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # a JSON schema of the arguments
    strict: bool = False  # a schema that no grammar can hold is an error, and not passed over


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id)


class Turn(Struct, frozen=True):
    """One message. A system message may stand anywhere."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""  # an assistant's
    calls: Sequence[ToolCall] = ()  # an assistant's
    call_id: str = ""  # which call a tool's turn answers; without it, the oldest unanswered one
    name: str = ""  # the speaker's, or the tool's


class Conversation(Struct, frozen=True):
    messages: Sequence[Turn]
    template_arguments: Mapping[str, Any] = {}
    truncate: bool = False  # drop the oldest turns if a reply has no room
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    only_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    reasoning: bool | None = None  # None leaves it to the model
    reasoning_effort: str | None = None  # such as "low", for the templates that read it
    reasoning_budget: int | None = None  # tokens, after which the reasoning is ended
    continuing: bool = False  # the reply goes on with the last message, an assistant's
    may_begin_anew: bool = False  # if that message does not fit the reply's grammar

    def __post_init__(self) -> None:
        names = Counter(tool.name for tool in self.tools)
        for name, count in names.items():
            if not _NAME.fullmatch(name):
                raise HotcoldError(
                    f"{name[:60]!r} cannot name a tool. Use 1 to 128 letters, digits and _ - . : /"
                )
            if count > 1:
                raise HotcoldError(f"Two tools are named {name}. Rename one.")
        if self.only_tool is not None and self.only_tool not in names:
            raise HotcoldError(f"tool_choice names {self.only_tool[:60]!r}. Add it to the tools.")
        if self.tool_choice == "required" and not names:
            raise HotcoldError("tool_choice asks for a call, but there are no tools. Give some.")
        if self.continuing and (self.messages[-1].role != "assistant" or self.messages[-1].calls):
            raise HotcoldError(
                "Only an assistant's message without tool calls can be continued. End with one."
            )
