"""Arguments written between tags with no quotes or escapes, as by Qwen3.5 and GLM.

Only the tool's schema tells a string from a number there, and only what follows a closing tag tells
whether it ends the value or is part of it.
"""

import re
from collections.abc import Mapping
from typing import Any

from colab_llm.chat.calls import values
from colab_llm.chat.calls.cursor import Cursor, MalformedCallError, Sink, Waits
from colab_llm.chat.calls.styles import CallStyle, ParameterTags

_KEY = re.compile(r'[^<>"\n]*')
_CDATA = ("<![CDATA[", "]]>")


def read_parameters(
    cursor: Cursor, sink: Sink, style: CallStyle, tags: ParameterTags, schema: Mapping[str, Any]
) -> Waits[None]:
    """Writes them as the members of a JSON object."""
    seen: set[str] = set()
    while (yield from cursor.take(tags.before_key)):
        key, stated_types = yield from _read_key(cursor, tags)
        if key in seen:
            raise MalformedCallError
        sink(f'{", " if seen else ""}"{values.escaped(key)}": ')
        seen.add(key)
        types = stated_types or _types(schema, _member(_member(schema, "properties"), key))
        if types == {"string"}:
            sink('"')
            is_whole = yield from _read_text(cursor, lambda t: sink(values.escaped(t)), style, tags)
            sink('"')
        else:
            pieces: list[str] = []
            is_whole = yield from _read_text(cursor, pieces.append, style, tags)
            sink(_typed("".join(pieces), types))
        if not is_whole:
            raise MalformedCallError


def _read_key(cursor: Cursor, tags: ParameterTags) -> Waits[tuple[str, set[str]]]:
    """With the value's types, if its tag states them, as DeepSeek's does."""
    is_attribute = tags.after_key.startswith('"')
    if is_attribute:
        yield from cursor.expect('name="')
    key, types = (yield from cursor.run(_KEY)).strip(), set[str]()
    if is_attribute and (yield from cursor.take('" string="')):
        is_string = (yield from cursor.run(_KEY)) == "true"
        types = {"string"} if is_string else {"object", "array", "number", "boolean", "null"}
    yield from cursor.expect(tags.after_key)
    if tags.padded:
        yield from cursor.take("\n")
    return key, types


def _read_text(cursor: Cursor, sink: Sink, style: CallStyle, tags: ParameterTags) -> Waits[bool]:
    """A value, with its closing tag and the space after that. False if its end is in doubt."""
    if tags.cdata and (yield from cursor.take(_CDATA[0])):
        end = yield from cursor.until([_CDATA[1] + tags.after_value], sink)
        cursor.read(len(end or ""))
        yield from cursor.skip_space()
        return end is not None
    call_end = style.tail.strip() or style.closer
    ends = [tags.after_value, call_end]
    ends += [f"\n{end}" for end in ends if tags.padded]
    # Either a closing tag is missing before another key, or the value quotes a call.
    key_opener = tags.before_key + (' name="' if tags.after_key.startswith('"') else "")
    while (end := (yield from cursor.until([*ends, key_opener], sink))) in ends:
        cursor.mark()
        cursor.read(len(end))
        yield from cursor.skip_space()
        if end.strip() == tags.after_value:
            if not cursor.text or (yield from cursor.peek(key_opener, call_end, style.closer)):
                cursor.commit()
                return True
        elif call_end != style.closer and (yield from cursor.peek(style.closer)):
            cursor.rewind()  # the last value's own closing tag was left out
            return True
        cursor.rewind()
        sink(cursor.read(len(end)))
    return False


def _typed(text: str, types: set[str]) -> str:
    """As JSON. What is not plainly of another type stays a string, whole."""
    stripped = text.strip()
    kind = {"{": "object", "[": "array"}.get(stripped[:1])
    if kind:
        found = values.as_json(stripped)
    else:
        found = values.literal(stripped)
        kind = {"true": "boolean", "false": "boolean", "null": "null"}.get(found or "", "number")
    if found and (kind in types or "string" not in types):
        return found
    return f'"{values.escaped(text)}"'


def _types(root: Mapping[str, Any], schema: object, depth: int = 0) -> set[str]:
    """The JSON types that `schema` allows, as far as it plainly says."""
    if not isinstance(schema, Mapping) or depth > 3:
        return set()
    types = {t.replace("integer", "number") for t in _all(schema, "type") if isinstance(t, str)}
    if any(isinstance(each, str) for each in _all(schema, "enum", "const")):
        types.add("string")
    others = _all(schema, "anyOf", "oneOf", "allOf")
    if isinstance(reference := schema.get("$ref"), str):
        *_, group, name = ["", *reference.split("/")]
        others = [_member(_member(root, group), name)]
    return types.union(*(_types(root, other, depth + 1) for other in others[:16]))


def _all(schema: Mapping[str, Any], *keys: str) -> list[object]:
    given = [schema[key] for key in keys if key in schema]
    return [item for each in given for item in (each if isinstance(each, list) else [each])]


def _member(schema: object, key: str) -> object:
    return schema.get(key) if isinstance(schema, Mapping) else None
