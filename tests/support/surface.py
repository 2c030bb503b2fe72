"""What programs can depend on, as lines of text by subject.

`fixtures/released/surface.json` holds what these functions gave for the first release. A line that
begins with "needs" is a demand on the caller; every other line is an offer.
"""

import dataclasses
import inspect
import typing

import msgspec
import typer
from hotcold import pipeline, runtime
from hotcold.cli.main import app
from prometheus_client.parser import text_string_to_metric_families

_CPU = ("--device", "cpu")
_TEXT = ("--data", "text.txt", "--tokens", 400)
_ONE_ROUND = ("--rounds", 1, "--prompt-tokens", 8, "-n", 2, "-t", 1)
_SCORED = ("--reference", "model", "--data", "text.txt", "--scored", 8)
# Each runs in its own copy of `fixtures/v1`, with some text and a folder that has been exported.
COMMAND_LINES = {
    "plan": ("plan", "model"),
    "prepare": ("prepare", "model", "-o", "new", *_TEXT),
    "trace": ("trace", "model", "-w", "new", *_TEXT),
    "train": ("train", "work", "--max-kl", 0.1, "--no-mixed"),
    "solve": ("solve", "work"),
    "solve, comparing": ("solve", "work", "--vram-budget", 0, "--vram-budget", 1),
    "bundle": ("bundle", "work", "-o", "new"),
    "finetune": ("finetune", "model", "-o", "new", "--tokens", 2048, "--end-to-end", 0, *_CPU),
    "generate": ("generate", "bundle", "-p", "A", "-n", 2, *_CPU),
    "generate, many": ("generate", "bundle", "--prompts", "prompts.txt", "-n", 2, *_CPU),
    "eval": ("eval", "bundle", *_TEXT, "--reference", "model", *_CPU),
    "inspect": ("inspect", "bundle"),
    "report": ("report", "bundle"),
    "export": ("export", "exported/work", "-o", "exported/export", "--recall", 0.9),
    "import": ("import", "exported/export", "-o", "new"),
    "bench": ("bench", "bundle", *_SCORED, *_ONE_ROUND, *_CPU),
    "bench-server": ("bench-server", "bundle", "--streams", 2, *_ONE_ROUND),
}

_SHORT = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_COMPLETION = _SHORT | {"prompt": "A", "logprobs": 1}
_CHAT = _SHORT | {"messages": [{"role": "user", "content": "A"}], "truncation": "auto"}
_CHAT |= {"logprobs": True, "top_logprobs": 1}
_LLAMA = _SHORT | {"prompt": "A", "n_probs": 1}
_PAGE = ("/", "/page.css", "/page.js", "/icon.svg")
_FACTS = ("/health", "/v1/health", "/models", "/v1/models", "/v1/models/tiny", "/props")
# A path, with any remark after a comma, and the body to post.
_REQUESTS = dict.fromkeys([*_PAGE, *_FACTS, "/tokenizer_info", "/no-such-route"]) | {
    "/v1/completions": _COMPLETION,
    "/v1/completions, streamed": _COMPLETION | _STREAM,
    "/v1/completions, refused": {"prompt": "A", "n": 0},
    "/chat/completions": _CHAT,
    "/v1/chat/completions": _CHAT,
    "/v1/chat/completions, streamed": _CHAT | _STREAM | {"activity": True},
    "/completion": _LLAMA,
    "/completion, streamed": _LLAMA | {"stream": True},
    "/tokenize": {"content": "A"},
    "/tokenize, with pieces": {"content": "A", "with_pieces": True},
    "/detokenize": {"tokens": [40]},
    "/metrics": None,
}
_KEYED_BY_TEXT = ("text_tokens", "choices[].logprobs.top_logprobs[]")


def breaks(released, today):
    """The offers that are gone, and the demands that are new."""
    gone = {line for line in set(released) - set(today) if not line.startswith("needs ")}
    return sorted(gone | {line for line in set(today) - set(released) if line.startswith("needs ")})


def keys(value, path=""):
    """The path to each plain value, such as `choices[].text`."""
    if isinstance(value, dict) and path not in _KEYED_BY_TEXT:
        inner = [keys(item, f"{path}.{name}".removeprefix(".")) for name, item in value.items()]
    elif isinstance(value, list):
        inner = [keys(item, f"{path}[]") for item in value if isinstance(item, dict | list)]
    else:
        inner = []
    return sorted(set().union(*inner)) or [path]


def flags():
    root = typer.main.get_command(app)
    return {name: _flags(command) for name, command in ({"hotcold": root} | root.commands).items()}


def _flags(command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    lines = []
    for place, argument in enumerate(arguments, 1):
        lines += [f"argument {place}"] + [f"needs argument {place}"] * argument.required
    for option in command.params:
        if option not in arguments:
            name = max(option.opts, key=len)
            lines += [name if option.is_flag else f"{name} VALUE", *option.secondary_opts]
            lines += [f"{other} is {name}" for other in option.opts if other != name]
            lines += [f"{name} repeats"] * option.multiple + [f"needs {name}"] * option.required
    return lines


def routes(client):
    return {name: _reply(client(name.partition(",")[0], body)) for name, body in _REQUESTS.items()}


def _reply(reply):
    kind = reply.headers.get_content_type()
    lines = [f"{reply.status} {kind}"]
    if kind == "application/json":
        lines += keys(msgspec.json.decode(reply.text))
    elif kind == "text/event-stream":
        lines += sorted({key for event in reply.events for key in keys(event)})
    elif kind == "text/plain":
        lines += sorted(family.name for family in text_string_to_metric_families(reply.text))
    return lines


def python_names():
    """With the methods of the classes, and the fields of the records that functions return."""
    found = {}
    for module in (runtime, pipeline):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _describe(name, thing):
    if inspect.isfunction(thing):
        returned = _fields(inspect.signature(thing).return_annotation)
        return {name: parameters(thing) + [f"returns .{field}" for field in returned]}
    if issubclass(thing, Exception):
        return {name: [f"is {base.__name__}" for base in thing.__mro__[1:-1]]}
    found = {name: parameters(thing) + [f"has .{field}" for field in _fields(thing)]}
    for own, member in inspect.getmembers(thing):
        if not own.startswith("_") and inspect.isfunction(member):
            found[f"{name}.{own}"] = parameters(member)
        elif not own.startswith("_") and isinstance(member, property):
            found[name].append(f"has .{own}")
    return found


def parameters(function):
    lines, listed = [], inspect.signature(function).parameters.values()
    for place, p in enumerate((p for p in listed if p.name != "self"), 1):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            lines.append(p.kind.description)
            continue
        lines += [f"{p.name}="] * (p.kind != p.POSITIONAL_ONLY)
        lines += [f"argument {place} is {p.name}"] * (p.kind != p.KEYWORD_ONLY)
        lines += [f"needs {p.name}"] * (p.default is p.empty)
    return lines


def _fields(kind):
    if options := typing.get_args(kind):
        return [field for option in options for field in _fields(option)]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "__struct_fields__", ())
