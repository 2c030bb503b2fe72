"""The body of a chat completion. Other APIs put their own into these words."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ..generate.runner import Runner
from ..text.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from .parameters import Likeliest, Parameters
from .request import Request
from .wire import Refusal

Budget = Annotated[int, Meta(ge=-1)]  # -1 is none


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Called
    id: str | None = None

    def as_call(self) -> ToolCall:
        name, arguments = self.function.name, self.function.arguments or {}
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments, type=dict[str, Any] | None) or {}
            except (msgspec.DecodeError, ValueError, RecursionError):
                message = f"The arguments of a call to {name} are not a JSON object. Send one."
                raise Refusal(message, param="messages") from None
        return ToolCall(name, arguments, self.id or "")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as Ollama and vLLM call it
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    prefix: bool | None = None

    def as_turn(self) -> Turn:
        if self.function_call:
            raise Refusal("function_call is not supported. Use tool_calls.", param="messages")
        if self.content is None and self.role != "assistant":
            raise Refusal(f"A {self.role} message has no content. Give some.", param="messages")
        if self.tool_calls and self.role != "assistant":
            message = f"A {self.role} message has tool_calls. Give them to the assistant."
            raise Refusal(message, param="messages")
        parts = self.content or ""
        return Turn(
            role="system" if self.role == "developer" else self.role,
            content=parts if isinstance(parts, str) else "\n".join(part.text for part in parts),
            reasoning=self.reasoning_content or self.reasoning or "",
            calls=[call.as_call() for call in self.tool_calls or ()],
            call_id=self.tool_call_id or "",
            name=self.name or "",
        )


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"

    def as_tool(self) -> Tool:
        given = self.function
        return Tool(given.name, given.description or "", given.parameters, bool(given.strict))


class _Reasoning(Struct):
    """As OpenRouter takes it."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Budget | None = None


class ChatParameters(Parameters, kw_only=True):
    unsupported: ClassVar = {"echo": [False], "n_probs": [0]}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    truncation: Literal["auto", "disabled"] = "disabled"
    activity: bool = False

    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice | _Tool = "auto"
    parallel_tool_calls: bool = True

    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    reasoning_effort: str | None = None
    thinking_budget_tokens: Budget | None = None  # llama.cpp's
    thinking_token_budget: Budget | None = None  # vLLM's

    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def request(self, runner: Runner) -> Request:
        logprobs = self.top_logprobs if self.logprobs else None
        job = self._job(runner, logprobs=logprobs, watch=self.activity and self.stream)
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
        choice, effort = self.tool_choice, self.reasoning_effort or self.reasoning.effort
        reasoning = self.reasoning.enabled
        if reasoning is None and effort:
            reasoning = effort != "none"
        asked = Conversation(
            messages=[message.as_turn() for message in self.messages],
            template_arguments=self.chat_template_kwargs,
            truncate=self.truncation == "auto",
            tools=[tool.as_tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            only_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            reasoning=reasoning,
            reasoning_effort=None if effort == "none" else effort,
            reasoning_budget=self._budget(),
            continuing=self._continuing(),
            may_begin_anew=not (self.continue_final_message or self.messages[-1].prefix),
        )
        return self._request([asked], job)

    def _budget(self) -> int | None:
        given = (self.reasoning.max_tokens, self.thinking_budget_tokens, self.thinking_token_budget)
        return min((budget for budget in given if budget is not None and budget >= 0), default=None)

    def _continuing(self) -> bool:
        *earlier, last = self.messages
        if any(message.prefix for message in earlier):
            raise Refusal("Only the last message can have prefix. Leave it out.", param="messages")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Keep one."
            raise Refusal(message, param="continue_final_message")
        if last.prefix or self.continue_final_message:
            return True
        if self.add_generation_prompt is False:
            message = "Without a generation prompt, set continue_final_message to true."
            raise Refusal(message, param="add_generation_prompt")
        declined = self.add_generation_prompt or False in (self.continue_final_message, last.prefix)
        return last.role == "assistant" and not last.tool_calls and not declined
