"""The chat command."""

from __future__ import annotations

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from .. import runtime
from ..runtime.system.errors import BundleChanged, HotcoldError
from ..runtime.system.progress import aside, notify
from ..runtime.text.conversation import Conversation, Turn
from . import options, stopping, text_options
from .generate import write_now

if TYPE_CHECKING:
    from ..runtime.generate.generation import Job
    from ..runtime.generate.runner import Runner
    from ..runtime.text.replies.asking import Asking
    from ..runtime.text.replies.reader import Parts

_END_OF_INPUT = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_HELP = (
    "Ctrl-C stops a reply. End a line with \\ to go on. "
    f"/clear forgets the conversation, and /exit or {_END_OF_INPUT} leaves."
)
# A terminal would obey these.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def chat(
    command: Context,
    bundle: options.BundleFolder,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Answer this and exit. Default: chat.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    chat_template: text_options.ChatTemplate = None,
    template_arguments: text_options.TemplateArguments = None,
    reasoning: Annotated[
        bool | None, Option(help="Whether a model that can reason does. Default: as it chooses.")
    ] = None,
    reasoning_budget: Annotated[
        int | None, Option(min=0, help="Tokens of reasoning for each reply. Default: no limit.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option("-n", "--max-tokens", min=1, help="For each reply. Default: no limit.")
    ] = None,
    temperature: text_options.Temperature = 0.7,
    top_k: text_options.TopK = 40,
    top_p: text_options.TopP = 0.95,
    min_p: text_options.MinP = 0.05,
    repeat_penalty: text_options.RepeatPenalty = 1.0,
    repeat_last_n: text_options.RepeatLastN = 64,
    presence_penalty: text_options.PresencePenalty = 0.0,
    frequency_penalty: text_options.FrequencyPenalty = 0.0,
    seed: text_options.Seed = None,
    stop: text_options.Stop = None,
    grammar: text_options.Grammar = None,
    json_schema: text_options.JsonSchema = None,
    dense: text_options.Dense = False,
    speculate: text_options.Speculate = "auto",
    prompt_cache: text_options.PromptCache = None,
    prompt_cache_size: text_options.PromptCacheSize = None,
    prompt_cache_ram: text_options.PromptCacheRam = None,
    context: options.Context = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    kv: options.RunKv = None,
    adapt: options.Adapt = "on",
    threads: options.Threads = None,
) -> None:
    """Talk to a model in the terminal.

    The sampling settings that the model states replace the defaults below.
    """
    from ..runtime.generate.generation import Job
    from ..runtime.generate.prompt_caching import PromptCaching
    from ..runtime.generate.replying import reply_constraint
    from ..runtime.generate.runner import Runner
    from ..runtime.text.replies.asking import Asking

    sampling = runtime.Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        repeat_last_n=repeat_last_n,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
    )
    template = text_options.chat_template(chat_template)
    arguments = text_options.template_arguments(template_arguments)
    gbnf, schema = text_options.grammar(grammar), text_options.schema(json_schema)
    devices = options.devices(
        device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv, adapt
    )
    caching = PromptCaching.parse(prompt_cache, prompt_cache_size, prompt_cache_ram)
    runner = Runner(bundle, threads, context, devices, prompt_cache=caching, speculate=speculate)
    sampling = text_options.fill_sampling(command, sampling, runner.bundle.manifest.sampling)
    chat_format = runner.chat_format(template, arguments)
    chat_format.check()
    job = Job(
        prompt=[],
        max_tokens=max_tokens or runner.context + 1,
        sampling=sampling,
        stop=stop or (),
        dense=dense,
    )
    formatted = gbnf is not None or schema is not None

    def ask(turns: list[Turn]) -> tuple[Job, Asking]:
        asked = Conversation(turns, reasoning=reasoning, reasoning_budget=reasoning_budget)
        asking = Asking(chat_format, asked, runner.context, formatted)
        return replace(job, constraint=reply_constraint(runner, asking, gbnf, schema)), asking

    ask([Turn("user", "Hello")])  # a faulty grammar shows before anything is typed
    typing = prompt is None and sys.stdin.isatty()
    notices = [runner.notice, chat_format.notice, _HELP if typing else ""]
    notify("\n".join(filter(None, notices)))

    messages = opening = [Turn("system", system)] if system is not None else []
    for text in _typed_messages() if prompt is None else [prompt]:
        order = text.strip() if prompt is None else None
        if order in ("/exit", "/quit"):
            break
        if order == "/clear":
            messages = opening
            notify("The conversation is forgotten.")
        elif order == "/help":
            notify(_HELP)
        elif text.strip():
            try:
                messages = _reply(runner, *ask([*messages, Turn("user", text)]))
            except HotcoldError as error:
                # Trying again cannot help, or nobody is there to try.
                if isinstance(error, BundleChanged) or not typing:
                    raise
                notify(str(error))


def _reply(runner: Runner, job: Job, whole: Asking) -> list[Turn]:
    """Prints the reply, and returns the conversation as it then stands."""
    from ..runtime.generate.generation import Completion, Token
    from ..runtime.generate.replying import reply_job
    from ..runtime.text.replies.reader import Parts

    interrupted, printer = threading.Event(), _Printer()
    with stopping.ctrl_c_calls(lambda *_: interrupted.set()):
        asking = whole.fitted()
        job, reader, kept = reply_job(job, asking), asking.reader(), list(asking.asked.messages)
        if dropped := len(whole.asked.messages) - len(kept):
            notify(f"The context is nearly full, so the {dropped} oldest messages were dropped.")
        for _, event in runner.run([job], interrupted):
            if isinstance(event, Token):
                printer.show(reader.feed(event.text) if reader else Parts(text=event.text))
            elif reader:
                printer.show(reader.finish())
    assert isinstance(event, Completion)
    print(flush=True)
    endings = {
        "cancelled": " Stopped.",
        "context": " The context is full.",
        "length": " Cut at -n.",
    }
    speed = f"{len(event.token_ids)} tokens at {event.tokens_per_second:.1f} tokens/s."
    notify(f"({speed}{endings.get(event.finish_reason, '')})")
    if event.finish_reason == "cancelled" and not printer.text:
        return kept[:-1]  # as if it had never been asked
    return [*kept, Turn("assistant", printer.text, printer.reasoning)]


class _Printer:
    """Reasoning goes to stderr, so that stdout holds only the answer."""

    def __init__(self) -> None:
        self.reasoning = self.text = ""

    def show(self, parts: Parts) -> None:
        if parts.reasoning:
            aside(("" if self.reasoning else "Reasoning: ") + parts.reasoning.translate(_CONTROLS))
            self.reasoning += parts.reasoning
        if parts.text and self.reasoning and not self.text:
            aside("\n\n")
        self.text += parts.text
        write_now(parts.text.translate(_CONTROLS) if sys.stdout.isatty() else parts.text)


def _typed_line(prompt: str) -> str | None:
    """At a terminal. None if it was abandoned with Ctrl-C."""
    try:
        with stopping.ctrl_c_calls(signal.default_int_handler):
            return input(prompt if sys.stdout.isatty() else "")
    except KeyboardInterrupt:
        return None


def _typed_messages() -> Iterator[str]:
    terminal = sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):  # Windows's console edits and recalls lines by itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines stay together
    elif isinstance(sys.stdin, io.TextIOWrapper) and isinstance(
        sys.stdin.buffer, io.BufferedReader
    ):
        encoding = text_options.piped_encoding(sys.stdin.buffer)
        sys.stdin.reconfigure(encoding=encoding, errors="replace", newline=None)
    lines: list[str] = []
    while True:
        try:
            line = _typed_line("  " if lines else "\n> ") if terminal else input()
        except EOFError:
            write_now("\n" if terminal else "")
            yield "\n".join(lines)
            return
        if line is None:
            lines = []
            notify(f"\n/exit or {_END_OF_INPUT} leaves.")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []
