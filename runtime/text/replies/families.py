"""Each family's syntax for calls and markers for reasoning, known by what its template holds."""

from dataclasses import dataclass

from .json_calls import Harmony, Hermes, JsonList, Llama3, Mistral
from .named_calls import Gemma4, Glm, Pythonic, QwenXml
from .syntax import Syntax

# By name: what only such a template holds, and the syntax. The first that fits counts.
_SYNTAXES: dict[str, tuple[str, Syntax]] = {
    "harmony": ("<|channel|>", Harmony()),
    "gemma4": ("<|tool_call>", Gemma4()),
    "glm": ("<arg_key>", Glm()),
    "qwen-xml": ("<parameter=", QwenXml()),
    "mistral": ("[ARGS]", Mistral()),
    "mistral-list": ("[TOOL_CALLS]", JsonList("[TOOL_CALLS]")),
    "nemotron": ("<TOOLCALL>", JsonList("<TOOLCALL>", closing="</TOOLCALL>")),
    "phi4": ("<|/tool|>", JsonList("<|tool_call|>", closing="<|/tool_call|>")),
    "granite3": ("<|tool_call|>", JsonList("<|tool_call|>", "<tool_call>")),  # 3.1 writes the last
    "olmo3": ("<functions>", Pythonic("<function_calls>", "</function_calls>", listed=False)),
    "lfm2": ("List of tools: ", Pythonic("<|tool_call_start|>", "<|tool_call_end|>", listed=True)),
    "hermes": ("<tool_call>", Hermes()),
    "llama3": ("Environment: ipython", Llama3()),
}
SYNTAXES = {name: syntax for name, (_, syntax) in _SYNTAXES.items()}


@dataclass(frozen=True)
class Thinking:
    """How reasoning is set apart, at the start of a reply."""

    opening: str
    closing: str
    gap: str = ""  # between the closing and whatever comes next
    answer_opening: str = ""  # before an answer's text, with reasoning or without
    answer_closing: str = ""
    pause: str = ""  # what the model is used to before the closing


_HARMONY = Thinking(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)
THINKING = {
    "<|channel|>": _HARMONY,
    "<|channel>": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
    "<response>": Thinking("<think>", "</think>", "<response>", answer_closing="</response>"),
    "think>": Thinking("<think>", "</think>"),
}


def syntax_of(template: str) -> str | None:
    return next((name for name, (sign, _) in _SYNTAXES.items() if sign in template), None)


def thinking_of(template: str) -> Thinking | None:
    return next((thinking for sign, thinking in THINKING.items() if sign in template), None)
