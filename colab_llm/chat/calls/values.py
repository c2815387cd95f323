"""Rewrites a call's arguments as strict JSON while they stream.

Only what has one reading is repaired: Gemma's quotes, bare keys, Python's quotes and literals, raw
line breaks, a trailing comma, and brackets left open at the call's closing tag. Anything else
raises MalformedCallError, since an agent would run a call whose arguments were guessed.
"""

import json
import re

from colab_llm.chat.calls.cursor import Cursor, MalformedCallError, Sink, Waits

GEMMA_QUOTE = '<|"|>'
QUOTES = ('"', "'", GEMMA_QUOTE)
_BRACKETS = {"{": "}", "[": "]"}
_BARE_KEY = re.compile(r"[^:=,{}\[\]()<\"'\n]*")
_BARE_VALUE = re.compile(r"[\w.+-]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal(text: str) -> str | None:
    """An unquoted number, boolean or null as JSON."""
    text = _FROM_PYTHON.get(text, text)
    return text if _LITERAL.fullmatch(text) else None


def as_json(text: str) -> str | None:
    """None unless all of `text` is one value."""
    cursor, pieces = Cursor(text, ended=True), list[str]()
    try:
        next(read_value(cursor, pieces.append), None)
    except MalformedCallError:
        return None
    return None if cursor.text.strip() else "".join(pieces)


def read_members(cursor: Cursor, sink: Sink, end_tag: str = "", bracket: str = "}") -> Waits[None]:
    """What follows an opening bracket: an object's members, or with `)` keyword arguments.

    The closing bracket is read, but not written.
    """
    first = True
    while (yield from has_member(cursor, bracket, first, end_tag)):
        key = yield from read_key(cursor, "=" if bracket == ")" else ":")
        sink(f"{key}: " if first else f", {key}: ")
        yield from read_value(cursor, sink, end_tag)
        first = False


def read_value(cursor: Cursor, sink: Sink, end_tag: str = "") -> Waits[None]:
    """Without recursion, as a model may open brackets without end."""
    closers: list[str] = []
    while True:
        yield from cursor.skip_space()
        if opener := (yield from cursor.take(*_BRACKETS)):
            sink(opener)
            closers.append(_BRACKETS[opener])
        elif (yield from cursor.peek(*QUOTES)):
            yield from read_string(cursor, sink)
        elif bare := literal((yield from cursor.run(_BARE_VALUE))):
            sink(bare)
        else:
            raise MalformedCallError
        first = bool(opener)
        while closers and not (yield from has_member(cursor, closers[-1], first, end_tag)):
            sink(closers.pop())
            first = False
        if not closers:
            return
        sink("" if first else ", ")
        if closers[-1] == "}":
            key = yield from read_key(cursor)
            sink(f"{key}: ")


def has_member(cursor: Cursor, bracket: str, first: bool, end_tag: str = "") -> Waits[bool]:
    """Whether the open object or list goes on. If not, its closing `bracket` is read."""
    yield from cursor.skip_space()
    separated = first or (yield from cursor.take(","))
    yield from cursor.skip_space()
    if (yield from cursor.take(bracket)) or (yield from cursor.peek(end_tag)):
        return False
    if not (separated and cursor.text):
        raise MalformedCallError
    return True


def read_key(cursor: Cursor, separator: str = ":") -> Waits[str]:
    """As a JSON string. The separator after it is read too."""
    pieces: list[str] = []
    if (yield from cursor.peek(*QUOTES)):
        yield from read_string(cursor, pieces.append)
    elif bare := (yield from cursor.run(_BARE_KEY)).strip():
        pieces = [f'"{escaped(bare)}"']
    else:
        raise MalformedCallError
    yield from cursor.expect(separator)
    return "".join(pieces)


def read_string(cursor: Cursor, sink: Sink) -> Waits[None]:
    r"""A backslash that escapes nothing is kept, as in the regex `\d+`.

    That is in doubt beside one that does: `C:\dir\new` may or may not hold a line break.
    """
    if not (quote := (yield from cursor.take(*QUOTES))):
        raise MalformedCallError
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    has_escape = has_stray = in_doubt = False
    sink('"')
    while not in_doubt and (yield from cursor.until(markers, lambda t: sink(escaped(t)))) == "\\":
        cursor.read(1)
        if quote == '"' and (yield from cursor.peek("'")):  # escaped for the JSON, or for its code?
            in_doubt = True
        elif mark := (yield from cursor.take('"', "'")):
            sink(escaped(mark))
        else:
            escape, is_stray = yield from _read_escape(cursor, python=quote == "'")
            sink(escape)
            has_stray |= is_stray
            has_escape |= not is_stray
            in_doubt = has_escape and has_stray
    sink('"')
    if in_doubt or not (yield from cursor.take(quote)):
        raise MalformedCallError


def _read_escape(cursor: Cursor, python: bool) -> Waits[tuple[str, bool]]:
    """What follows a backslash, as JSON, and whether the backslash escapes nothing."""
    if letter := (yield from cursor.take(*"\\/bfnrt")):
        return f"\\{letter}", False
    letter = (yield from cursor.take("u", "x" if python else "")) or ""
    digits = (yield from cursor.run(_HEX)) if letter else ""
    if letter == "u" and len(digits) >= 4:
        return f"\\u{digits}", False
    if letter == "x" and len(digits) >= 2:
        return f"\\u00{digits}", False
    return f"\\\\{letter}{digits}", True
