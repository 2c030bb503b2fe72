"""Rewrites a JSON schema in the keywords that llguidance enforces, or says which one it cannot."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import llguidance

from .schema_formats import FORMATS, PATTERNS
from .schema_patterns import plain_patterns

UNIQUE = {"$comment": "unique"}  # llguidance passes over it, and schema_unique.py enforces it

_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # inwards
_LARGEST_BOUND = 9e18  # llguidance needs one to fit 64 bits
_AS_GIVEN = {"type", "const", "enum", "required", "multipleOf"}
_AS_GIVEN |= {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_HOLDING_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf"}
_UNSUPPORTED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_UNSUPPORTED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
# Pydantic's pattern for a Decimal with few digits lacks a `$`, though it refuses "1x".
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
# Given free whitespace, a small model may never write anything else.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Node = dict[str, Any]
Tags = frozenset[str]  # properties that tell a union's objects apart, and so must be written


class Refusal(ValueError):
    def __init__(self, keyword: str, value: Any, where: str, reason: str) -> None:
        shown = json.dumps(value, ensure_ascii=False)
        shown = shown if len(shown) < 1000 or keyword == "pattern" else shown[:1000] + "..."
        super().__init__(f'"{keyword}": {shown} at {where} cannot be enforced: {reason}')


def to_grammar(schema: Any) -> tuple[str, Node]:
    """Returns llguidance's grammar and the rewritten schema. Raises ValueError."""
    rewriter = _Rewriter(schema)
    rewritten = rewriter.rewrite(schema, "#") | {"$defs": rewriter.definitions}
    if rewriter.options:
        rewritten["x-guidance"] = rewriter.options
    if fault := _fault(rewritten):
        raise rewriter.blame(fault)
    return _grammar(rewritten), rewritten


def _grammar(schema: Node) -> str:
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=ONE_LINE)


def _fault(schema: Node) -> str:
    return " ".join(llguidance.LLMatcher.validate_grammar(_grammar(schema)).split())


def _inside(where: str, key: str | int) -> str:
    return f"{where}/{str(key).replace('~', '~0').replace('/', '~1')}"


class _Rewriter:
    def __init__(self, root: Any) -> None:
        self.options = root.get("x-guidance", {}) if isinstance(root, dict) else {}
        self.definitions: Node = {}
        self._nodes, self._bases = dict[str, Any](), dict[str, str]()  # by where they are
        self._named = {"": "#"}  # where each $id and $anchor is
        self._index(root, "#", "")
        self._names = dict[tuple[str, Tags], str]()
        self._finished, self._unfolding = list[tuple[str, Node]](), set[str]()

    def rewrite(self, node: Any, where: str, tags: Tags = frozenset()) -> Node:
        if isinstance(node, bool):
            return {} if node else {"anyOf": [False]}
        if not isinstance(node, dict):
            raise ValueError(f"{json.dumps(node)} at {where} is not a schema")
        result: Node = {}
        for keyword, value in node.items():
            try:
                parts = self._keyword(keyword, value, node, where, tags)
            except Refusal:
                raise
            except (ValueError, TypeError, AttributeError) as error:
                if self.options.get("lenient"):  # llguidance's own way to ask for this
                    continue
                reason = str(error) if isinstance(error, ValueError) else "its value is malformed"
                raise Refusal(keyword, value, where, reason) from None
            for part in parts:
                if "allOf" in part or part.keys() & result.keys():
                    result.setdefault("allOf", []).append(part)
                else:
                    result |= part
        if tags and not node.keys() & {"$ref", "oneOf", "anyOf"}:
            required = list(dict.fromkeys([*result.get("required", []), *sorted(tags)]))
            result |= {"type": "object", "required": required}
        if node.get("nullable") is True and not tags:  # OpenAPI's way to allow it
            result = {"anyOf": [result, {"type": "null"}]}
        self._finished.append((where, result))
        return result

    def blame(self, fault: str) -> ValueError:
        """Finds the innermost schema with this fault, and the keyword without which it has none."""
        stubs = {"$defs": dict.fromkeys(self.definitions, True)}
        for where, rewritten in list(self._finished):
            if not (own := _fault(rewritten | stubs)) or own[:40] not in fault:
                continue
            node = self._nodes[where]
            for keyword in sorted(node, key=lambda keyword: keyword != "type")[::-1]:
                others = {key: value for key, value in node.items() if key != keyword}
                if _fault(self.rewrite(others, where) | stubs) != own:
                    overlap = own.startswith("oneOf")
                    reason = (
                        "one value might fit two alternatives, so use anyOf" if overlap else own
                    )
                    return Refusal(keyword, node[keyword], where, reason)
        return ValueError(fault)

    def _keyword(self, keyword: str, value: Any, node: Node, where: str, tags: Tags) -> list[Node]:
        """Schemas that say the same together. Annotations and unknown keywords say nothing."""
        inside = _inside(where, keyword)
        if keyword in ("const", "enum"):
            json.loads(json.dumps(value), parse_int=_check_exact)
        if keyword in _AS_GIVEN:
            return [{keyword: value}]
        if keyword in _BOUNDS:
            return [{keyword: _within(value, _BOUNDS[keyword])}]
        if keyword == "additionalProperties" and self._key_schema(node, where):
            return []
        if keyword in _HOLDING_SCHEMAS and not isinstance(value, list):
            return [{keyword: self.rewrite(value, inside)}]
        if keyword in _HOLDING_SCHEMAS or keyword == "anyOf":
            return [{keyword: self._each(value, inside, tags if keyword == "anyOf" else Tags())}]
        match keyword:
            case "properties" | "patternProperties":
                listed = {k: self.rewrite(v, _inside(inside, k)) for k, v in value.items()}
                if keyword == "properties":
                    return [{keyword: listed}]
                # Pydantic writes a dict with patterned keys so, and takes no other keys.
                closed = not node.keys() & {"properties", "additionalProperties", "required"}
                patterned = {keyword: {_one_pattern(k): v for k, v in listed.items()}}
                return [patterned | ({"additionalProperties": False} if closed else {})]
            case "$ref":
                return [{"$ref": self._define(self._resolve(value, where), tags)}]
            case "oneOf":
                return [self._one_of(value, inside, tags)]
            case "propertyNames":
                return [self._named_keys(node, where)] if self._key_schema(node, where) else []
            case "uniqueItems":
                return [UNIQUE] if value else []
            case "pattern":
                return [{"pattern": pattern} for pattern in _patterns(value)]
            case "format" if "string" in node.get("type", "string"):
                if value in FORMATS:
                    return [FORMATS[value]]
                # Zod gives its own formats, such as "ulid", with the pattern that defines them.
                if not any("pattern" in part for part in [node, *node.get("allOf", ())]):
                    raise ValueError("the format is unknown, so give a pattern instead")
            case "not" if value in ({}, True):  # as Zod writes `undefined`
                return [{"anyOf": [False]}]
        if keyword in _UNSUPPORTED:
            raise ValueError("the keyword is not supported")
        return []

    def _each(self, nodes: list[Any], where: str, tags: Tags) -> list[Node]:
        return [self.rewrite(node, _inside(where, i), tags) for i, node in enumerate(nodes)]

    def _define(self, where: str, tags: Tags) -> str:
        if (where, tags) not in self._names:
            name = self._names[where, tags] = f"d{len(self._names)}"
            self.definitions[name] = self.rewrite(self._nodes[where], where, tags)
        return f"#/$defs/{self._names[where, tags]}"

    def _one_of(self, nodes: list[Any], where: str, tags: Tags) -> Node:
        places = [_inside(where, index) for index in range(len(nodes))]
        constants = [self._constants(place) for place in places]
        declared = self._nodes[where.rsplit("/", 1)[0]].get("discriminator")
        declared = declared.get("propertyName") if isinstance(declared, dict) else None
        for tag in [declared, *(constants[0] if constants else ())]:
            values = [own.get(tag or "", set()) for own in constants]
            if all(values) and sum(map(len, values)) == len(set().union(*values)):
                return {"anyOf": self._each(nodes, where, tags | {str(tag)})}
        if where in self._unfolding:
            return {"oneOf": self._each(nodes, where, tags)}
        # llguidance may show that they exclude each other, but does not look behind a $ref.
        self._unfolding.add(where)
        unfolded = [self.rewrite(self._nodes[p], p, tags) for p in map(self._followed, places)]
        self._unfolding.remove(where)
        return {"oneOf": unfolded}

    def _constants(self, where: str) -> dict[str, set[str]]:
        """The properties that have listed values in every object that fits."""
        node = self._nodes[where := self._followed(where)]
        if not isinstance(node, dict):
            return {}
        for union in ("oneOf", "anyOf"):
            if count := len(node.get(union, ())):
                inner = [self._constants(f"{where}/{union}/{index}") for index in range(count)]
                shared = [name for name in inner[0] if all(name in own for own in inner)]
                return {name: set().union(*(own[name] for own in inner)) for name in shared}
        if node.get("type", "object") != "object":
            return {}
        places = {name: _inside(f"{where}/properties", name) for name in node.get("properties", {})}
        values = {name: _listed(self._nodes[self._followed(p)]) for name, p in places.items()}
        return {name: set(map(json.dumps, listed)) for name, listed in values.items() if listed}

    def _key_schema(self, node: Node, where: str) -> Node:
        """What `propertyNames` asks beyond being strings."""
        if "propertyNames" not in node:
            return {}
        names = self._nodes[self._followed(f"{where}/propertyNames")]
        if isinstance(names, bool):
            return {} if names else {"enum": []}
        asked = _AS_GIVEN | _UNSUPPORTED | {"pattern", "format", "allOf", "anyOf", "oneOf", "$ref"}
        if not FORMATS.get(names.get("format", ""), "pattern" not in names):
            asked.remove("format")  # any text has it, or the pattern defines it
        return {key: value for key, value in names.items() if key in asked and key != "type"}

    def _named_keys(self, node: Node, where: str) -> Node:
        names, closed = self._key_schema(node, where), {"additionalProperties": False}
        values = self.rewrite(node.get("additionalProperties", {}), f"{where}/additionalProperties")
        if node.keys() & {"properties", "patternProperties"}:
            if node.get("additionalProperties", True) is not True:
                raise ValueError("it is not supported beside both other kinds of properties")
            values = {}
        if names.keys() in ({"enum"}, {"const"}):
            return {"allOf": [{"properties": dict.fromkeys(_listed(names), values)} | closed]}
        if names.keys() - {"pattern", "format", "minLength", "maxLength"}:
            raise ValueError("keys can have only an enum, or a pattern, a format and lengths")
        needs = [rf"[\s\S]*(?:{names['pattern']})"] if "pattern" in names else []
        if names.keys() & {"minLength", "maxLength"}:
            needs.append(rf"[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
        if "format" in names and names["format"] not in PATTERNS:
            raise ValueError("keys cannot have this format, so give a pattern instead")
        needs += [f"(?:{PATTERNS[names['format']]})$"] if "format" in names else []
        pattern = "^" + "".join(f"(?={need})" for need in needs[:-1]) + needs[-1]
        pattern = names["pattern"] if names.keys() == {"pattern"} else pattern
        return {"allOf": [{"patternProperties": {_one_pattern(pattern): values}} | closed]}

    def _index(self, node: Any, where: str, base: str) -> None:
        children: Iterator[tuple[Any, Any]] = enumerate(node if isinstance(node, list) else ())
        if isinstance(node, dict):
            children = iter(node.items())
            if isinstance(name := node.get("$id", node.get("id")), str):
                self._named.setdefault(urljoin(base, name).removesuffix("#"), where)
                base = urldefrag(urljoin(base, name)).url
            if isinstance(node.get("$anchor"), str):
                self._named[f"{base}#{node['$anchor']}"] = where
        self._nodes[where], self._bases[where] = node, base
        for key, child in children:
            self._index(child, _inside(where, key), base)

    def _resolve(self, reference: str, where: str) -> str:
        base = self._bases[where]
        whole = base + reference if reference.startswith("#") else urljoin(base, reference)
        document, _, pointer = whole.partition("#")
        target = self._named.get(whole) or self._named.get(document, "?") + unquote(pointer)
        if target not in self._nodes:
            raise ValueError(f"{reference} is not in this schema, and nothing is fetched")
        return target

    def _followed(self, where: str) -> str:
        """Where a schema that only refers to another leads."""
        node, notes = self._nodes[where], {"title", "description", "default"}
        if isinstance(node, dict) and node.keys() - notes == {"$ref"}:
            return self._followed(self._resolve(node["$ref"], where))
        return where


def _listed(node: Any) -> list[Any]:
    if not isinstance(node, dict):
        return []
    return [node["const"]] if "const" in node else node.get("enum", [])


def _within(bound: Any, inwards: int) -> Any:
    """llguidance reads a bound as a float, which must not round outwards."""
    if abs(bound) <= 2**53:
        return bound
    if bound * inwards < -_LARGEST_BOUND:
        return -inwards * _LARGEST_BOUND
    if abs(bound) > _LARGEST_BOUND:
        raise ValueError(f"bounded numbers stay within {_LARGEST_BOUND:g} of zero")
    return math.nextafter(bound, inwards * math.inf)


def _check_exact(digits: str) -> None:
    if Decimal(repr(float(digits))) != Decimal(digits):
        raise ValueError(f"{digits} would be rounded to a float, so make it a string")


def _patterns(pattern: str) -> list[str]:
    if pattern.startswith(_DECIMAL) and not pattern.endswith("$"):
        pattern += "$"
    if not (fault := _fault({"type": "string", "pattern": pattern})):
        return [pattern]
    if fault.startswith("Unsatisfiable"):
        raise ValueError("no text matches it")
    return plain_patterns(pattern)


def _one_pattern(pattern: str) -> str:
    patterns = _patterns(pattern)
    return patterns[0] if len(patterns) == 1 else plain_patterns(f"(?:{pattern}){{1}}")[0]
