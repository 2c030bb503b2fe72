"""Which of JSON's types a value has, and whether a schema lets it have that."""

from collections.abc import Iterator
from typing import Any

_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
TYPES = ("string", "number", "boolean", "null", "array", "object")


def type_of(value: Any) -> str:
    return "null" if value is None else _NAMES.get(type(value), "object")


def may_have(schema: Any, key: str, value: Any) -> bool:
    """Whether the value's type, or the value itself, is one that this argument's schema names.

    Integers count as numbers. The schema may be malformed, and one that names none allows all.
    """
    places = []
    for node in _parts([schema], schema):
        listed, others = node.get("properties"), node.get("additionalProperties")
        places.append(listed.get(key, others) if isinstance(listed, dict) else others)
    types, values = list[Any](), list[Any]()
    for node in _parts(places, schema):
        own = [node["const"]] if "const" in node else _listed(node.get("enum"))
        values += own + [None] * (node.get("nullable") is True)
        types += [] if own or "type" not in node else _listed(node["type"]) or [node["type"]]
    types = ["number" if name == "integer" else name for name in types]
    return type_of(value) in types or value in values or not (types or values)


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
