"""Finding a checkpoint's chat template."""

from pathlib import Path
from typing import Any

from ....runtime.system.errors import HotcoldError, first_line
from ....runtime.system.progress import notify
from ....runtime.text.chat_template import turn_frames
from ....runtime.text.settings import CHAT_TEMPLATE
from .stated import Stated, optional_settings

_DEFAULT = "default"
_FOR_TASKS = ("tool_use", "rag")  # transformers' names for templates that need more than messages
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def find_template(folder: Path, stated: Stated) -> str | None:
    return _choose(_templates(folder, stated), stated.named)


def template_in(settings: dict[str, Any]) -> str | None:
    """From a tokenizer_config.json alone. None if it holds nothing like one."""
    try:
        templates = _not_blank(_by_name(settings.get("chat_template")))
    except _MALFORMED:
        return None
    return _choose(templates, {role: "" for role in settings if role.endswith("_token")})


def _choose(templates: dict[str, str], named: dict[str, str]) -> str | None:
    if not templates:
        return None

    def drawbacks(name: str) -> tuple[bool, ...]:
        renders = bool(turn_frames(templates[name], named).strip())
        return name != _DEFAULT, not renders, name in _FOR_TASKS

    chosen = min(templates, key=drawbacks)
    if len(templates) > 1:
        notify(
            f"Of the model's chat templates ({', '.join(templates)}), {chosen} is used. "
            "To chat or serve with another, give its file to --chat-template."
        )
    return templates[chosen]


def _templates(folder: Path, stated: Stated) -> dict[str, str]:
    """By name. A file of its own outranks an entry in the settings."""
    stored = stated.settings.get("chat_template")
    stored = stored or optional_settings(folder / "chat_template.json").get("chat_template")
    files = {p.stem: p for p in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files[_DEFAULT] = folder / CHAT_TEMPLATE
    try:
        templates = _by_name(stored)
        templates |= {name: p.read_text("utf-8") for name, p in files.items() if p.is_file()}
        return _not_blank(templates)
    except _MALFORMED as error:
        raise HotcoldError(
            f"A chat template in {folder} is damaged ({first_line(error)}). "
            "Fetch its tokenizer's files again."
        ) from None


def _not_blank(templates: dict[str, str]) -> dict[str, str]:
    return {str(name): text for name, text in templates.items() if text.strip()}


def _by_name(stored: Any) -> dict[str, str]:
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {_DEFAULT: stored} if isinstance(stored, str) else dict(stored or {})
