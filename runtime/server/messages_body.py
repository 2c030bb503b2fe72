"""The body of a request to Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ..generate.runner import Runner
from .as_chat import Content, calling, chat_request, function, joined, result_of, text_of
from .parameters import Count
from .request import Request
from .wire import Json, Refusal, convert

# Claude Code begins its system prompt with this line, which differs in every request.
# Left in, it would defeat the prompt cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _Redacted | _ToolUse | _ToolResult]

    def fragments(self) -> Iterator[Json]:
        content = self.content or ""
        blocks = [_Text(content)] if isinstance(content, str) else content
        # Results must follow their calls, whatever text stands among them.
        for block in sorted(blocks, key=lambda block: not isinstance(block, _ToolResult)):
            match block, self.role:
                case _Text(text), role:
                    yield {"role": role, "content": text}
                case _Thinking(thinking), "assistant":
                    yield {"role": "assistant", "reasoning_content": thinking}
                case _Redacted(), "assistant":
                    pass
                case _ToolUse(call_id, name, arguments), "assistant":
                    yield calling(call_id, name, arguments)
                case _ToolResult(call_id, result, failed), "user":
                    text = ("Error: " if failed else "") + result_of(result or "")
                    yield {"role": "tool", "tool_call_id": call_id, "content": text}
                case _:
                    kind = block.__struct_config__.tag
                    message = f"A {kind} block cannot be in the {self.role}'s message. Move it."
                    raise Refusal(message, param="messages")


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        if self.input_schema is None:
            message = (
                f"The tool {self.name[:60]!r} has no input_schema, and Anthropic's built-in tools "
                "do not exist here. Give it one, or leave it out."
            )
            raise Refusal(message, param="tools")
        return function(self.name, self.description, self.input_schema, self.strict)


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_choice(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _ThinkingSwitch(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: Count | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Count
    system: Content = ""
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _ThinkingSwitch = field(default_factory=_ThinkingSwitch)
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None  # its older place
    mcp_servers: list[Json] = []


def parse_messages(fields: Json, runner: Runner) -> Request:
    body = convert(fields, _Body)
    if body.mcp_servers:
        message = "This server calls no MCP servers. Send their tools as tools."
        raise Refusal(message, param="mcp_servers")
    system = _BILLING.sub("", text_of(body.system, "system"))
    fragments = [{"role": "system", "content": system}] if system else []
    fragments += [fragment for message in body.messages for fragment in message.fragments()]
    wanted = body.output_config.format or body.output_format
    translated = {
        "messages": joined(fragments),
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": [tool.as_function() for tool in body.tools],
        "tool_choice": body.tool_choice.as_choice(),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "reasoning": {
            "enabled": body.thinking.type and body.thinking.type != "disabled",
            "effort": body.output_config.effort,
            "max_tokens": body.thinking.budget_tokens,
        },
        "json_schema": wanted.schema if wanted else None,
    }
    return chat_request(fields, _Body, translated, runner)
