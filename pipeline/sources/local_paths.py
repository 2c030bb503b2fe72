"""A checkpoint's config often notes where it was loaded from or trained, on someone's machine."""

import re
from typing import Any

_PATH_KEY = re.compile(r".*(path|_dir)", re.IGNORECASE)
# From the root, a home folder, the current one, a drive or a share, alone or within other text
_PATH = re.compile(r"(^|[\s=,\"'])((~[\w.-]*|\.\.?|[a-z]:)?[/\\]+[\w.]|file:/)", re.IGNORECASE)


def without_paths(value: Any) -> Any:
    """Of plain JSON values, at any depth."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items() if not _is_path(each, key)}
    if isinstance(value, list):
        return [without_paths(each) for each in value if not _is_path(each)]
    return value


def _is_path(value: object, key: str = "") -> bool:
    named = isinstance(value, str) and bool(_PATH_KEY.fullmatch(key) or _PATH.search(value))
    return named or bool(_PATH.search(key))
