"""Leads a toy model out of a JSON value in which it writes the same bytes over and over.

A larger model may mean its repeats (a blank grid, a table's rows), so it is never led.
"""

from collections.abc import Iterator

from llguidance import LLMatcher, LLTokenizer

TOY_WIDTH = 1024  # a hidden size below this: up to about half a billion parameters
WINDOW = 1024  # tokens of the answer that are looked at
_LEAST_BYTES = 96
_AHEAD = 16  # bytes. A comma further on is met in a later step


def repeated(text: bytes) -> bytes:
    """What `text` ends with at least three times and for over _LEAST_BYTES, if anything."""
    start = text.rfind(text[-_LEAST_BYTES:], 0, -1)
    unit = text[start + _LEAST_BYTES :] if start >= 0 else b""
    return unit if text.endswith(unit * 3) else b""


def way_out(unit: bytes, matcher: LLMatcher, tokenizer: LLTokenizer) -> int | None:
    """The next token towards the end of the list, object or string that repeats `unit`."""

    def allowed(text: bytes) -> list[int]:
        tokens = tokenizer.tokenize_bytes(text)
        return tokens if matcher.validate_tokens(tokens) == len(tokens) else []

    def endings() -> Iterator[bytes]:
        for item in (unit[:at] for at, byte in enumerate(unit[:_AHEAD]) if byte == ord(",")):
            if not allowed(item + b"a"):  # or the comma is in a string
                yield from (item + b"]", item + b"}")
        if b'"' not in unit.replace(b'\\"', b"") and not allowed(b"\n"):  # as thinking would be
            yield b'"'

    return next((tokens[0] for tokens in map(allowed, endings()) if tokens), None)
