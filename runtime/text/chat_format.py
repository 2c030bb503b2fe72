"""How a conversation becomes a prompt, and how its reply ends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..system.errors import HotcoldError
from .chat_template import ChatTemplateError, render, sought_strings, turn_frames
from .markers import Markers
from .prompts import check_length, prompt_tokens
from .replies.dialect import Dialect, dialect_of
from .replies.messages import Message
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .grammar.constraint import Grammars


def _turns(system: str, user: str, assistant: str, opening: str) -> str:
    """A template from each role's turn, in which @ is the content."""
    branches = (
        f"{{% if m.role == '{role}' %}}{{{{ {turn!r}.replace('@', m.content) }}}}{{% endif %}}"
        for role, turn in {"system": system, "user": user, "assistant": assistant}.items()
    )
    return (
        f"{{% for m in messages %}}{''.join(branches)}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening!r} }}}}{{% endif %}}"
    )


def _headed(header: str, ending: str) -> str:
    system, user, assistant = (header.format(role) for role in ("system", "user", "assistant"))
    return _turns(f"{system}@{ending}", f"{user}@{ending}", f"{assistant}@{ending}", assistant)


# None of these writes the token that begins a text: the tokenizer adds its own.
NAMED = {
    "plain": _turns("System: @\n", "User: @\n", "Assistant: @\n", "Assistant:"),
    "alpaca": _turns("@\n\n", "### Instruction:\n@\n\n", "### Response:\n@\n\n", "### Response:\n"),
    "chatml": _headed("<|im_start|>{}\n", "<|im_end|>\n"),
    "llama2": (
        "{% for m in messages %}"
        "{% if m.role == 'assistant' %} {{ m.content }} </s><s>{% continue %}{% endif %}"
        "{% if loop.first or loop.previtem.role != 'system' %}[INST] {% endif %}"
        "{% if m.role == 'system' %}<<SYS>>\n{{ m.content }}\n<</SYS>>\n\n"
        "{% else %}{{ m.content }} [/INST]{% endif %}"
        "{% endfor %}"
    ),
    "llama3": _headed("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    "vicuna": _turns("@ ", "USER: @ ", "ASSISTANT: @</s>", "ASSISTANT:"),
    "zephyr": _headed("<|{}|>\n", "</s>\n"),
    "last": "{{ messages[-1].content }}",
}
_RESERVED = {"messages", "add_generation_prompt", "tools"}


def check_template_name(template: str | None) -> None:
    if template is not None and template not in NAMED and "{" not in template:
        raise HotcoldError(
            f"{template[:60]!r} is not a chat template. "
            f"Give a Jinja template's file, or one of: {', '.join(NAMED)}."
        )


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        has_encoder: bool = False,
    ) -> None:
        """`template` is a name or Jinja text. The default is the model's own, if it has one."""
        self.tokenizer, self.arguments = tokenizer, dict(arguments or {})
        self.notice = ""
        if template is None and not tokenizer.chat_template:
            template = "last" if has_encoder else "plain"
            how = (
                "only the newest message" if has_encoder else 'plain "User:" and "Assistant:" turns'
            )
            self.notice = (
                f"This model has no chat template, so it is given {how}. "
                "--chat-template chooses another way."
            )
        check_template_name(template)
        self._own = template is None
        self._framed = template in NAMED or has_encoder  # others write their own special tokens
        self.template = NAMED.get(template or "", template) or tokenizer.chat_template or ""

    def encode(self, messages: Sequence[Message], add_generation_prompt: bool) -> list[int]:
        return self._encode(messages, add_generation_prompt, None)

    def prompt(
        self, messages: list[Message], context: int, arguments: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens that ask for the next reply, if they fit."""
        tokens = self._encode(messages, True, arguments, context)
        return prompt_tokens(tokens, self.tokenizer, context)

    @property
    def endings(self) -> tuple[list[str], list[int]] | None:
        """The stop strings and tokens that end a reply. None if the model's own end tokens do."""
        return None if self._own else self._endings

    @cached_property
    def dialect(self) -> Dialect:
        variables = self.tokenizer.settings.special_tokens | self.arguments
        dialect = dialect_of(self.template, variables)
        # "last" leaves a system message out on purpose.
        ours = self.template in NAMED.values()
        return replace(dialect, shows_system=True, shows_later_system=True) if ours else dialect

    @property
    def reasons(self) -> bool:
        return self.dialect.thinking is not None

    @cached_property
    def spelt(self) -> frozenset[int]:
        """The special tokens that a reply's reader must see."""
        special, markers = self.tokenizer.special, " ".join(self.dialect.markers)
        return frozenset(number for name, number in special.items() if name in markers)

    @property
    def call_ends(self) -> list[int]:
        """A model's settings do not always list these among its end tokens."""
        added = self.tokenizer.added
        return [added[name] for name in self.dialect.syntax.ends if name in added]

    @cached_property
    def grammars(self) -> "Grammars":
        from .grammar.constraint import Grammars  # llguidance is slow to import

        return Grammars(self.tokenizer, self.spelt)

    def check(self) -> None:
        """Find a broken template before the first message does."""
        if "Hello" not in self.render([{"role": "user", "content": "Hello"}], True, None):
            raise ChatTemplateError(
                "The chat template leaves the messages out. Choose another with --chat-template."
            )

    @cached_property
    def _endings(self) -> tuple[list[str], list[int]]:
        turns = [("user", "FIRST"), ("assistant", "SECOND"), ("user", "THIRD")]
        text = self.render([{"role": role, "content": words} for role, words in turns], True, None)
        between = text.partition("SECOND")[2].partition("THIRD")[0]
        if not (marker := between.strip().partition("\n")[0].strip()):
            return [], []
        if tokens := [n for name, n in self.markers.numbers.items() if marker.startswith(name)]:
            return [], tokens
        space = between[: between.index(marker)]
        return [space + marker, space[-1:] + marker], []

    @cached_property
    def markers(self) -> Markers:
        """Special tokens, and the other added tokens that end a reply or frame a turn."""
        tokenizer, settings = self.tokenizer, self.tokenizer.settings
        frames = turn_frames(self.template, settings.special_tokens)
        sought = sought_strings(self.template)

        def frames_a_turn(name: str) -> bool:
            # Words are text wherever they stand, and so is what the template expects in a message.
            return name in frames and name not in sought and not name.strip().isalnum()

        others = {
            name: number
            for name, number in tokenizer.added.items()
            if number in settings.end_tokens or frames_a_turn(name)
        }
        return Markers(tokenizer.special | others, sought)

    @cached_property
    def tool_markers(self) -> tuple[Markers, Markers]:
        """With tools there are more: for what a person typed, and for all that comes from tools."""
        written = " ".join([self.template, *self.dialect.markers])
        more = {
            name: number
            for name, number in self.tokenizer.added.items()
            if name.startswith(("<", "[")) and name in written
        }
        usual, sought = self.markers.numbers, sought_strings(self.template)
        unsought = {name: number for name, number in more.items() if name not in sought}
        return Markers(usual | unsought, sought), Markers(usual | more)

    def _encode(
        self,
        messages: Sequence[Message],
        for_reply: bool,
        arguments: Mapping[str, Any] | None,
        context: int | None = None,
    ) -> list[int]:
        text = self.render(messages, for_reply, arguments)
        if context is not None:
            check_length(text, self.tokenizer, context)
        escaped = self.render(
            [_escape_message(message, self.markers) for message in messages],
            for_reply,
            self.markers.escape_all(self.arguments | dict(arguments or {})),
        )
        return self.encode_rendered(text, escaped, self.markers)

    def encode_rendered(self, text: str, escaped: str, markers: Markers) -> list[int]:
        """Both are the same conversation, as it was given and with its markers escaped."""
        # Escapes can change what a template does, so they are used only where a marker was typed.
        usual, own = ([span.token for span in markers.read(each)[1]] for each in (text, escaped))
        return self.tokenizer.encode_escaped(
            text if usual == own else escaped, self._framed, markers
        )

    def render(
        self,
        messages: Sequence[Message],
        for_reply: bool,
        arguments: Mapping[str, Any] | None,
        tools: list[Any] | None = None,
    ) -> str:
        arguments = self.arguments | dict(arguments or {})
        if taken := _RESERVED & arguments.keys():
            raise HotcoldError(f"{min(taken)} is not a template argument. Leave it out.")
        variables = self.tokenizer.settings.special_tokens | arguments
        return render(
            self.template,
            **variables,
            messages=messages,
            add_generation_prompt=for_reply,
            tools=tools,
        )


def _escape_message(message: Message, markers: Markers) -> Message:
    # Templates do make markers of roles, as in `'<|' + role + '|>'`.
    return {
        key: markers.escape_start(value) if isinstance(value, str) and key != "role" else value
        for key, value in markers.escape_all(message).items()
    }
