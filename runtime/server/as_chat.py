"""What Responses and Messages share: each is read by putting it into a chat completion's words."""

from collections.abc import Callable, Iterable
from itertools import groupby

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ..generate.runner import Runner
from .chat_parameters import ChatParameters
from .models import Models
from .request import Request
from .visits import Visit
from .wire import Json, Refusal, json_response

_TEXTS = ("text", "input_text", "output_text", "refusal")
# A chat completion's own fields, whose results these replies have no place for.
_LEFT_OUT = dict.fromkeys(("n", "logprobs", "stream_options", "activity"))


class Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""


Content = str | list[Part]


def text_of(content: Content, param: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in _TEXTS:
            message = f"Only text can be read here, and not {part.type[:40]!r}. Leave that out."
            raise Refusal(message, param=param)
    return "\n".join(part.text or part.refusal for part in content)


def result_of(content: Content) -> str:
    """A tool's image is not refused: an agent would send it again with every later turn."""
    if isinstance(content, str):
        return content
    return "\n".join(
        part.text if part.type in _TEXTS else f"[{part.type} left out: only text can be read]"
        for part in content
    )


def function(name: str, description: str | None, schema: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"function": fields}


def calling(call_id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def joined(fragments: Iterable[Json]) -> list[Json]:
    """Neighbours of one role become one message, as many templates want roles to alternate."""
    messages = list[Json]()
    for role, neighbours in groupby(fragments, lambda fragment: fragment["role"]):
        run = list(neighbours)
        if role == "tool":
            messages += run
            continue
        texts = {
            key: "\n\n".join(fragment[key] for fragment in run if fragment.get(key))
            for key in ("content", "reasoning_content")
        }
        calls = [call for fragment in run for call in fragment.get("tool_calls", ())]
        messages.append({"role": role, **texts, "tool_calls": calls})
    return messages


def chat_request(given: Json, kind: type[Struct], translated: Json, runner: Runner) -> Request:
    """Fields that `kind` does not know, such as `seed`, mean what they do in a chat completion."""
    others = {name: value for name, value in given.items() if name not in kind.__struct_fields__}
    translated = {name: value for name, value in translated.items() if value is not None}
    return ChatParameters.from_fields(others | _LEFT_OUT | translated, runner)


def add_counting(
    router: APIRouter,
    path: str,
    models: Models,
    parse: Callable[[bytearray, Runner], Request],
    head: Json,
) -> None:
    @router.post(path)
    async def count(http: HttpRequest) -> Response:
        visit = Visit.of(http)
        async with models.use(await models.asked_for(visit)) as service:
            runner, chat = service.runner, service.chat_format
            tokens = await service.prompts.run(
                visit, lambda: parse(visit.body, runner).count_tokens(runner, chat)
            )
        return json_response(head | {"input_tokens": tokens})
