"""What the files beside a checkpoint's vocabulary say about it."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ....runtime.system.errors import HotcoldError, first_line
from ..model_files import read_settings

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


def optional_settings(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}


class Stated:
    """tokenizer_config.json, or the two older files that its `added_tokens_decoder` replaces."""

    def __init__(self, folder: Path) -> None:
        self.settings = optional_settings(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in self.settings:
            self.settings |= optional_settings(folder / "special_tokens_map.json")
        try:
            # By role, as in `bos_token`. The first Llama conversions left theirs blank.
            self.named = {
                role: _content(token)
                for role, token in (self.settings | self._extra_roles()).items()
                if role.endswith("_token") and isinstance(token, str | dict) and _content(token)
            }
            listed = (self.settings.get(key) for key in _LISTS)
            self.listed = [_content(t) for each in listed if isinstance(each, list) for t in each]
            self.added = dict(sorted(self._read_added(folder).items()))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HotcoldError(
                f"The added or special tokens in {folder} are damaged ({first_line(error)}). "
                "Fetch its tokenizer's files again."
            ) from None

    def _extra_roles(self) -> dict[str, Any]:
        extra = self.settings.get("extra_special_tokens")
        return extra if isinstance(extra, dict) else {}

    def _read_added(self, folder: Path) -> dict[int, AddedToken]:
        special = {*self.named.values(), *self.listed}
        older = optional_settings(folder / "added_tokens.json")
        stored: dict[int, Any] = {
            int(n): {"content": name, "special": name in special} for name, n in older.items()
        }
        stored |= {int(n): t for n, t in (self.settings.get("added_tokens_decoder") or {}).items()}
        return {
            number: AddedToken(token["content"], **{f: token[f] for f in _FLAGS if f in token})
            for number, token in stored.items()
            if number >= 0 and token["content"]
        }


def _content(token: str | dict[str, str]) -> str:
    return token["content"] if isinstance(token, dict) else token
