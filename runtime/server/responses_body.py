"""The body of a request to OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ..generate.runner import Runner
from .as_chat import Content, Part, calling, chat_request, function, joined, result_of, text_of
from .parameters import Count
from .request import Request
from .wire import Json, Refusal, convert

_STATELESS = "This server stores no responses. Send the whole conversation, with store false."
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "This server stores no prompts. Send instructions and input.",
    "background": "Nothing runs in the background here. Leave it out, and stream.",
    "top_logprobs": "Only /v1/chat/completions gives log-probabilities. Use that.",
}
# A custom tool takes free text, while models are trained to write named arguments.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Target(Struct, kw_only=True):
    """A tool, as the client knows it."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """As the model knows it."""
        return _flat(self.namespace, self.name)


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str | None = None

    def fragment(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text_of(self.content, "input")}


class _Reasoning(Struct, tag="reasoning"):
    content: list[Part] | None = None
    summary: list[Part] | None = None

    def fragment(self) -> Json:
        text = "\n".join(part.text for part in self.content or self.summary or ())
        return {"role": "assistant", "reasoning_content": text}


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None

    def fragment(self) -> Json:
        return calling(self.call_id, _flat(self.namespace, self.name), self.arguments)


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    def fragment(self) -> Json:
        return calling(self.call_id, _flat(self.namespace, self.name), {"input": self.input})


class _Output(Struct, tag="function_call_output"):
    call_id: str
    output: Content

    def fragment(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": result_of(self.output)}


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


class _Reference(Struct, tag="item_reference"):
    def fragment(self) -> Json:
        raise Refusal(_STATELESS, param="input")


_Item = _Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput | _Reference


class _Grammar(Struct):
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list["_Tool"] = []

    def functions(self, namespace: str | None = None) -> Iterator[tuple[Target, Json]]:
        """None for a tool that OpenAI would run itself: Codex always offers web_search."""
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise Refusal(f"A {self.type} tool has no name. Give it one.", param="tools")
        target = Target(type=self.type, name=self.name, namespace=namespace)
        if self.type == "function":
            yield target, function(target.flat_name, self.description, self.parameters, self.strict)
        elif self.type == "custom":
            description = self.description or ""
            if self.format and self.format.definition:
                description += f"\nThe input must match this grammar:\n{self.format.definition}"
            yield target, function(target.flat_name, description, _FREE_TEXT, True)
        elif self.type == "namespace" and namespace is None:
            for tool in self.tools:
                yield from tool.functions(self.name)


class _Choice(Target):
    mode: Literal["auto", "required"] = "auto"  # these two are of the type allowed_tools
    tools: list[Target] = []


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None

    def as_schema(self) -> Json | None:
        if self.type == "json_schema" and self.schema is None:
            raise Refusal("text.format has no schema. Give one.", param="text")
        return {"text": None, "json_object": {"type": "object"}}.get(self.type, self.schema)


class _Text(Struct):
    format: _Format | None = None


class _Body(Struct):
    input: Annotated[list[_Item], Meta(min_length=1)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    text: _Text = field(default_factory=_Text)
    include: list[str] = []


def parse_responses(fields: Json, runner: Runner) -> tuple[Request, dict[str, Target]]:
    """Also gives the client's tools, by the names that the model will call them."""
    for name, advice in _REFUSED.items():
        if fields.get(name):
            message = f"{name} is not supported. {advice}"
            raise Refusal(message, param=name, code="unsupported_parameter")
    body = convert(_with_typed_items(fields), _Body)
    if "message.output_text.logprobs" in body.include:
        raise Refusal(_REFUSED["top_logprobs"], param="include", code="unsupported_parameter")
    fragments = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fragments += [item.fragment() for item in body.input]
    offered, choice = _offered(body)
    last = body.input[-1]
    finished = not isinstance(last, _Message) or last.status == "completed"
    translated = {
        "messages": joined(fragments),
        "add_generation_prompt": finished or None,
        "max_tokens": body.max_output_tokens,
        "tools": [tool for _, tool in offered],
        "tool_choice": choice,
        "json_schema": body.text.format.as_schema() if body.text.format else None,
    }
    targets = {target.flat_name: target for target, _ in offered}
    return chat_request(fields, _Body, translated, runner), targets


def _with_typed_items(fields: Json) -> Json:
    """A message may leave its type out, and a lone text is the user's message."""
    given = fields.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return fields
    typed = [{"type": "message"} | item if isinstance(item, dict) else item for item in items]
    return fields | {"input": typed}


def _offered(body: _Body) -> tuple[list[tuple[Target, Json]], str | Json]:
    """The tools, and the choice among them."""
    offered, choice = [each for tool in body.tools for each in tool.functions()], body.tool_choice
    if isinstance(choice, str):
        return offered, choice
    if choice.type == "allowed_tools":
        allowed = {target.flat_name for target in choice.tools}
        return [each for each in offered if each[0].flat_name in allowed], choice.mode
    if choice.type not in ("function", "custom"):
        message = f"There is no {choice.type[:40]!r} tool here. Choose a function of your own."
        raise Refusal(message, param="tool_choice")
    return offered, {"function": {"name": choice.flat_name}}
