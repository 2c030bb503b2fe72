"""The options of generate, chat and serve, and the files that they name."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

from ..runtime.system.errors import HotcoldError, first_line
from ..runtime.system.files import user_path

if TYPE_CHECKING:
    from ..runtime.generate.sampling import Sampling

Temperature = Annotated[float, Option("--temp", "--temperature", help="0 is greedy.")]
TopK = Annotated[int, Option(help="Sample from this many tokens; 0 is all.")]
TopP = Annotated[float, Option(help="Sample from this much of the probability.")]
MinP = Annotated[float, Option(help="Drop tokens under this share of the best one's.")]
RepeatPenalty = Annotated[float, Option(help="Above 1 discourages recent tokens.")]
RepeatLastN = Annotated[int, Option(help="How many tokens count as recent.")]
PresencePenalty = Annotated[float, Option(help="Up to 2; discourages tokens already generated.")]
FrequencyPenalty = Annotated[float, Option(help="Up to 2; likewise, for each time they were.")]
Seed = Annotated[int | None, Option("-s", "--seed", help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End before this text; repeatable.")]
Dense = Annotated[bool, Option("--dense", help="Compute every neuron.")]
Slots = Annotated[
    int | None,
    Option("--slots", "-np", help="How many texts to decode together. Default: as solved, or 4."),
]
Speculate = Annotated[
    Literal["auto", "off"],
    Option(help="Check several guessed tokens in a pass, where that pays. The text is the same."),
]
PromptCache = Annotated[
    Path | None, Option(metavar="DIR", help="Keep prompts' caches here, to outlive the process.")
]
PromptCacheSize = Annotated[
    str | None, Option(metavar="SIZE", help="The most to keep in that folder. Default: 16GiB.")
]
PromptCacheRam = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="For idle prompts. Default: half of what the RAM budget leaves, up to 4GiB.",
    ),
]

Grammar = Annotated[
    str | None,
    Option("--grammar", "--grammar-file", metavar="GBNF|FILE", help="Keep to this grammar."),
]
JsonSchema = Annotated[
    str | None, Option(metavar="JSON|FILE", help="Write JSON that fits this schema.")
]
ChatTemplate = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="alpaca, chatml, llama2, llama3, vicuna, zephyr, plain, last, or a Jinja file. "
        "Default: the model's own.",
    ),
]
TemplateArguments = Annotated[
    list[str] | None,
    Option(
        "--template-arg", metavar="NAME=VALUE", help="Such as enable_thinking=false; repeatable."
    ),
]


def fill_sampling(command: Context, sampling: "Sampling", stated: dict[str, Any]) -> "Sampling":
    """Options that were left out take the values that the model states."""

    def is_unset(option: str) -> bool:
        source = command.get_parameter_source(option)
        return source is not None and source.name == "DEFAULT"

    return replace(sampling, **{name: value for name, value in stated.items() if is_unset(name)})


def piped_encoding(pipe: io.BufferedReader) -> str:
    """UTF-8, UTF-16 or UTF-32, by its first bytes."""
    return json.detect_encoding(pipe.peek(4)[:4])


def read_text(path: Path, encoding: str | None = None) -> str:
    from ..data.prompts import read_whole

    return read_whole(path, encoding)


def grammar(value: str | None) -> str | None:
    return value if value is None or "::=" in value else read_text(Path(value))


def schema(value: str | None) -> str | None:
    return value if value is None or value.lstrip().startswith("{") else read_text(Path(value))


def chat_template(value: str | None) -> str | None:
    """A name stays as it is, and a file gives its text."""
    from ..pipeline.sources.tokenizing.templates import template_in
    from ..runtime.text.chat_format import NAMED

    if value is None or value in NAMED or "{{" in value or not user_path(value).exists():
        return value
    text = read_text(Path(value))
    if not value.lower().endswith(".json"):
        return text
    settings = _json(text, value)  # a tokenizer_config.json
    if not isinstance(settings, dict) or not (template := template_in(settings)):
        raise HotcoldError(f"{value} has no chat_template. Give a Jinja template's file.")
    return template


def template_arguments(pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON if it can be, and otherwise text."""
    arguments = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals or not name.isidentifier():
            raise HotcoldError(f"{pair!r} is not a template argument. Write it as NAME=VALUE.")
        try:
            arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            arguments[name] = value
    return arguments


def prompts(path: Path, columns: list[str], encoding: str | None) -> list[str]:
    from ..data.prompts import read_prompts

    return read_prompts(path, columns, encoding)


def _json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HotcoldError(f"{where} is not JSON ({first_line(error)}). Correct it.") from None
