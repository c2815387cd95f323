"""JSON schemas in terms that llguidance can compile, narrowed to answers that end."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from colab_llm.chat.grammar_check import GrammarFault, faults_in, refusal
from colab_llm.generation import Tool

LARGEST = 9 * 10**18  # nearly 2**63, past which llguidance cannot spell a range
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPEN_TO_MORE = {"additionalProperties", "patternProperties", "minProperties"}
_COMPOSING = {"$ref", "anyOf"}
_PARTS = {"items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"}
_NAMED_PARTS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = {-1: ("minimum", "exclusiveMinimum"), 1: ("maximum", "exclusiveMaximum")}
# pydantic and zod write these. They rule nothing out, and llguidance would refuse them.
_IDLE = [
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    *(("format", name) for name in ("path", "file-path", "directory-path", "password", "binary")),
]
# Those that llguidance knows. zod gives each of the others a pattern, which says as much.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_UNDEFINED: object = {"not": {}}  # zod has it beside the type of an optional field
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_MOST_COPIED = 16_384  # characters
_ALSO_URI = ("url", "uri-reference", "iri", "iri-reference")


def as_rule(schema: Mapping[str, Any], strict: bool) -> str:
    """Whatever it admits, `schema` admits too.

    Unless `strict`, keywords that no grammar can follow, such as `uniqueItems`, are passed over.
    """
    narrowed = _narrowed(schema, schema, close=not _is_composed(schema))
    narrowed["x-guidance"] = {**_ONE_LINE, "lenient": not strict}
    return f"%json {json.dumps(narrowed, ensure_ascii=False)}"


def require_enforceable(schema: Mapping[str, Any], subject: str, param: str) -> None:
    """Raises RequestError with the place of the first part that cannot be compiled."""
    for place, _, fault in _faulty_parts([(schema, True)])[0]:
        raise refusal(f"{subject}, at {place},", fault, param)


def enforceable_tools(tools: Sequence[Tool]) -> list[Tool]:
    """Those that are not strict lose what cannot be compiled. Raises RequestError for others."""
    copies = [replace(tool, parameters=json.loads(json.dumps(tool.parameters))) for tool in tools]
    faulty = _faulty_parts([(tool.parameters, tool.strict) for tool in copies])
    for tool, parts in zip(copies, faulty, strict=True):
        for place, node, fault in parts:
            if fault.is_limit:
                raise refusal("tools", fault, "tools")
            if tool.strict:
                raise refusal(f"the strict tool {tool.name}, at {place},", fault, "tools")
            kept = {*_PARTS, *_NAMED_PARTS} if _is_well_formed(node) else set()
            if isinstance(node.get("required"), list):
                kept.add("required")
            if node.get("type") in _TYPES:
                kept.add("type")
            for key in node.keys() - kept:
                del node[key]
    return copies


def _faulty_parts(
    schemas: Sequence[tuple[Mapping[str, Any], bool]],
) -> list[list[tuple[str, Any, GrammarFault]]]:
    """For each schema and its strictness, the parts that fail by their own keywords."""
    parts = [
        [
            (place, node, f"start: {as_rule(_alone(node, root), strict)}")
            for place, node in _walk(root)
        ]
        for root, strict in schemas
    ]
    rules = list({rule for each in parts for *_, rule in each})
    faults = dict(zip(rules, faults_in(rules), strict=True))
    return [[(p, node, f) for p, node, rule in each if (f := faults[rule])] for each in parts]


def _walk(schema: object, place: str = "#") -> Iterator[tuple[str, Any]]:
    """A schema and all of its parts, each with its JSON pointer."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _walk(each, f"{place}/{index}")
    elif isinstance(schema, Mapping) and schema != _UNDEFINED:
        yield place, schema
        for key, value in schema.items():
            if key in _PARTS:
                yield from _walk(value, f"{place}/{key}")
            elif key in _NAMED_PARTS and isinstance(value, Mapping):
                for name, each in value.items():
                    yield from _walk(each, f"{place}/{key}/{name}")


def _alone(node: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """A node's own keywords, with any value allowed in the place of each of its parts."""
    alone = {key: value for key, value in node.items() if key not in ("description", "title")}
    if not _is_well_formed(node):
        return alone
    for key in node.keys() & _PARTS:
        if key == "oneOf" or node[key] is None:
            del alone[key]
        else:
            alone[key] = [True] if isinstance(node[key], list) else True
    for key in node.keys() & _NAMED_PARTS:
        alone[key] = dict.fromkeys(node[key] or (), True)
    if _target(node, root) is not None:
        del alone["$ref"]
    if _key_names(node, root):
        del alone["propertyNames"]
    return alone


def _is_well_formed(node: Mapping[str, Any]) -> bool:
    """Whether each of its parts is a schema, or several."""
    parts = [node[key] for key in node.keys() & _PARTS]
    for key in node.keys() & _NAMED_PARTS:
        if not isinstance(node[key], Mapping | None):
            return False
        parts += (node[key] or {}).values()
    return all(isinstance(part, Mapping | list | bool | None) for part in parts)


def _target(node: object, root: Mapping[str, Any]) -> Any:
    """What a node's `$ref` points at within the schema, if anything."""
    reference = node.get("$ref") if isinstance(node, Mapping) else None
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _key_names(node: Mapping[str, Any], root: Mapping[str, Any]) -> list[str]:
    """The keys that an object may have, as pydantic gives them for a dict by an enum."""
    names = node.get("propertyNames")
    names = _target(names, root) or names
    listed = names.get("enum") if isinstance(names, Mapping) else None
    if not isinstance(listed, list) or node.keys() & {"properties", "patternProperties"}:
        return []
    # The values' schema is copied for each key, so it must be small.
    if len(listed) * len(str(node.get("additionalProperties"))) > _MOST_COPIED:
        return []
    return [str(name) for name in listed]


def _is_composed(node: object) -> bool:
    """Whether an object's keys may be named in two places, so that neither can close it."""
    if isinstance(node, Mapping):
        mixed = node.keys() & _COMPOSING and node.keys() & {"properties", "required"}
        return bool(mixed or node.keys() & {"allOf", "oneOf"}) or _is_composed(list(node.values()))
    return isinstance(node, list) and any(map(_is_composed, node))


def _narrowed(schema: Any, root: Mapping[str, Any], close: bool) -> Any:
    if isinstance(schema, list):
        return [False if each == _UNDEFINED else _narrowed(each, root, close) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = {key: value for key, value in schema.items() if not _is_idle(key, value)}
    _respell(node)
    for key in node.keys() & _PARTS:
        node[key] = _narrowed(node[key], root, close)
    for key in node.keys() & _NAMED_PARTS:
        if isinstance(node[key], Mapping):
            node[key] = {name: _narrowed(each, root, close) for name, each in node[key].items()}
    if names := _key_names(node, root):
        del node["propertyNames"]
        node["properties"] = dict.fromkeys(names, node.get("additionalProperties", True))
        node["additionalProperties"] = False
    _bound(node)
    if close and _names_all_keys(node):
        node["additionalProperties"] = False
    return node


def _is_idle(key: str, value: object) -> bool:
    """Go's and Java's libraries write null for a keyword that is not set."""
    return (key, value) in _IDLE or (value is None and key != "const")


def _respell(node: dict[str, Any]) -> None:
    if node.get("format") in _ALSO_URI:
        node["format"] = "uri"
    elif "pattern" in node and node.get("format") not in _FORMATS:
        node.pop("format", None)
    match {"required": [], **node}:
        # pydantic leaves a union's tag optional if it has a default, and then the cases overlap.
        case {"discriminator": {"propertyName": str(tag)}, "required": list(required)}:
            node["required"] = [*required, tag]


def _bound(node: dict[str, Any]) -> None:
    """A small model may never end an integer. A bound on other numbers would bar exponents."""
    is_integer = node.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
    for sign, keys in _BOUNDS.items():
        if is_integer and not node.keys() & {*keys, "enum", "const"}:
            node[keys[0]] = sign * LARGEST
        for key in node.keys() & keys:
            if isinstance(node[key], int | float) and sign * node[key] > LARGEST:
                node[key] = sign * LARGEST


def _names_all_keys(node: Mapping[str, Any]) -> bool:
    named, required = node.get("properties"), node.get("required", [])
    if not isinstance(named, Mapping) or not isinstance(required, list):
        return False
    return not node.keys() & _OPEN_TO_MORE and all(str(name) in named for name in required)
