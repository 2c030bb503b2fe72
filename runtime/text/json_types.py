"""Which of JSON's types a value has, and which a schema lets it have."""

from collections.abc import Iterator
from typing import Any

_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
TYPES = ("string", "number", "boolean", "null", "array", "object")


def type_of(value: Any) -> str:
    return "null" if value is None else _NAMES.get(type(value), "object")


def argument_types(schema: Any, key: str) -> set[str]:
    """Integers count as numbers. The schema may be malformed."""
    places = []
    for node in _parts([schema], schema):
        listed = node.get("properties")
        known = isinstance(listed, dict) and key in listed
        places.append(listed[key] if known else node.get("additionalProperties"))  # type: ignore[index]
    types = set[str]()
    for node in _parts(places, schema):
        values = [node["const"]] if "const" in node else _listed(node.get("enum"))
        named = node.get("type")
        types |= set(map(type_of, values)) or set(map(str, _listed(named) or [named]))
        types |= {"null"} if node.get("nullable") is True else set()
    return {"number" if name == "integer" else name for name in types} & set(TYPES) or set(TYPES)


def _parts(waiting: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """These schemas, and all that they refer to or are made of."""
    seen = set[int]()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(node.get(keyword))
            if isinstance(node.get("$ref"), str):
                target = root
                for step in node["$ref"].split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                waiting.append(target)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
