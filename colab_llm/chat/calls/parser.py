"""Splits an answer into text and tool calls while it streams.

A piece that was sent cannot be taken back. So a call's last `}` waits until the call has ended
properly, and a malformed call gets MALFORMED in its place, which no JSON parser accepts.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from colab_llm.chat.calls import tagged, values
from colab_llm.chat.calls.cursor import Cursor, MalformedCallError, Waits
from colab_llm.chat.calls.styles import LLAMA, CallStyle
from colab_llm.generation import Tool

# Without the comma, a parser of partial JSON would stop there and keep what came before.
MALFORMED = ", <malformed call> "
_NAME = re.compile(r"[^\n{}()\[\]<>\"]*")
_IDENTIFIER = re.compile(r"[\w.:/-]+")
_SEPARATORS = re.compile(r"[\s,;]*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"', '"args"')
_FENCE = "```"
_MOST_DRAFTS = 16  # places in some thinking that are tried as the start of its calls


class ArgumentsPiece(NamedTuple):
    """Of a call's arguments. A name opens the next call."""

    arguments: str
    name: str | None = None


class CallParser:
    """What looks like a call is held back until its name is known, and is text if it has none."""

    def __init__(self, styles: Sequence[CallStyle], tools: Sequence[Tool], parallel: bool) -> None:
        """Where two styles have one opener, the first that fits is taken."""
        self.calls = 0
        self.done = False  # the one call that is allowed is complete
        self.openers = tuple({*(s.wrapper[0].strip() or s.opener for s in styles)} - {""})
        self._styles, self._tools, self._parallel = styles, tools, parallel
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._cursor = Cursor()
        self._space = ""  # after the text so far: dropped if a call follows
        self._cut = False
        self._is_open = False  # a call has begun, and lacks its last brace
        self._found: list[str | ArgumentsPiece] = []
        self._steps = self._answer()

    def feed(self, piece: str, last: bool = False, cut: bool = False) -> list[str | ArgumentsPiece]:
        """With `cut` the answer ends here unfinished, so an open call is not made to look whole."""
        self._cursor.text += piece
        next(self._steps, None)
        if last:
            self._cursor.ended, self._cut = True, cut
            next(self._steps, None)
        found, self._found = self._found, []
        return found

    def start_of_final_calls(self, text: str) -> int:
        """Where the calls of offered tools begin that `text` ends with; else its length."""
        places = [m.start() for m in re.finditer("|".join(map(re.escape, self.openers)), text)]
        for place in places[-_MOST_DRAFTS:] if self.openers else ():
            parts = CallParser(self._styles, self._tools, True).feed(text[place:], last=True)
            if parts and all(
                isinstance(p, ArgumentsPiece) and p.name in self._schemas for p in parts
            ):
                return place
        return len(text)

    def _answer(self) -> Waits[None]:
        cursor = self._cursor
        if self._styles[0].family == "json":
            yield from self._bare_calls()
        wrappers = {tag.strip() for style in self._styles for tag in style.wrapper}
        markers = [*(style.opener for style in self._styles), *wrappers, _FENCE]
        while not self.done and (marker := (yield from cursor.until(markers, self._say))):
            if marker in wrappers:
                cursor.read(len(marker))
                yield from cursor.skip_space()
            elif marker == _FENCE:
                if not (yield from self._fenced_calls()):
                    self._say(cursor.read(len(marker)))
            elif not (yield from self._tagged_calls(marker)):
                if self._cut:  # the start of a call is not text
                    return
                self._say(cursor.read(len(marker)))
        if self._space and not self.calls:
            self._found.append(self._space)

    def _bare_calls(self) -> Waits[None]:
        """Llama's have no tag, and small models of other families forget theirs."""
        while not self.done and (yield from self._attempt(self._bare_call(), LLAMA)):
            pass

    def _bare_call(self) -> Waits[None]:
        yield from self._cursor.run(_SEPARATORS) if self.calls else self._cursor.skip_space()
        yield from self._json_call("", offered_only=True)
        yield from self._end_untagged_call(self._styles[0])
        yield from self._cursor.take(self._styles[0].closer)
        yield from self._cursor.skip_space()

    def _tagged_calls(self, opener: str) -> Waits[bool]:
        for style in self._styles:
            if style.opener == opener and (yield from self._attempt(self._calls(style), style)):
                return True
        return False

    def _attempt(self, steps: Waits[None], style: CallStyle) -> Waits[bool]:
        """Whether `steps` read a call. If not, the cursor is back where it was."""
        cursor, before = self._cursor, self.calls
        cursor.mark()
        try:
            yield from steps
        except MalformedCallError:
            if self.calls == before:
                cursor.rewind()
                return False
            if self._is_open:  # the rest is passed on as it is, for whoever looks for the cause
                self._argue(MALFORMED)
                if (yield from cursor.until([style.closer], self._argue)):
                    cursor.read(len(style.closer))
                self._is_open, self.done = False, not (self._parallel or self._cut)
        cursor.commit()
        return True

    def _calls(self, style: CallStyle) -> Waits[None]:
        """From an opener to its closer."""
        cursor = self._cursor
        if style.read_whole:
            pieces: list[str] = []
            yield from cursor.until([], pieces.append)
            calls = [] if self._cut else style.read_whole("".join(pieces), self._tools)
            if not calls:
                raise MalformedCallError
            self._add_whole([ArgumentsPiece(call.arguments, call.name) for call in calls])
            return
        cursor.read(len(style.opener))
        if not style.brackets:
            yield from self._call(style)
            yield from self._end_call(style)
            return
        opening, closing = style.brackets
        yield from cursor.expect(opening)
        while True:
            yield from self._call(style)
            separator = yield from cursor.run(_SEPARATORS)
            if not cursor.text or (yield from cursor.peek(closing, style.closer)):
                yield from cursor.take(closing)
                yield from self._end_call(style)
                return
            if not separator:
                raise MalformedCallError
            self._complete()
            if self.done:
                return

    def _call(self, style: CallStyle) -> Waits[None]:
        """All but its last brace."""
        if style.family == "json":
            return self._json_call(style.closer)
        return self._python_call() if style.family == "python" else self._named_call(style)

    def _end_call(self, style: CallStyle) -> Waits[None]:
        return self._end_tagged_call(style) if style.closer else self._end_untagged_call(style)

    def _end_tagged_call(self, style: CallStyle) -> Waits[None]:
        cursor = self._cursor
        yield from cursor.run(_SPARE_BRACES)
        closed = yield from cursor.take(style.closer)
        if not closed and cursor.text and not (yield from cursor.peek(style.opener)):
            raise MalformedCallError
        self._complete()
        yield from cursor.skip_space()

    def _end_untagged_call(self, style: CallStyle) -> Waits[None]:
        """Text that goes on in the same line may be the rest of a value."""
        cursor = self._cursor
        space = yield from cursor.run(_SPARE_BRACES)
        followers = (";", ",", "{", style.opener, style.closer)
        if cursor.text and "\n" not in space and not (yield from cursor.peek(*followers)):
            raise MalformedCallError
        self._complete()

    def _json_call(self, end_tag: str, offered_only: bool = False) -> Waits[None]:
        """`{"name": ..., "arguments": ...}`, with its keys in any order."""
        cursor = self._cursor
        members: dict[str, str] = {}  # as JSON
        yield from cursor.expect("{")
        while True:
            yield from cursor.skip_space()
            if self._is_open and not cursor.text:  # only the outer brace is missing
                break
            if not (yield from values.has_member(cursor, "}", not members, end_tag)):
                break
            key = yield from values.read_key(cursor)
            key = '"arguments"' if key in _ARGUMENT_KEYS else key
            if key in members or key not in ('"name"', '"arguments"', '"type"', '"id"'):
                raise MalformedCallError
            yield from cursor.skip_space()
            pieces: list[str] = []
            if key == '"arguments"' and '"name"' in members and (yield from cursor.take("{")):
                self._open(self._name(members, offered_only))
                yield from values.read_members(cursor, self._argue, end_tag)
            else:
                yield from values.read_value(cursor, pieces.append, end_tag)
            members[key] = "".join(pieces)
            if key == '"name"':
                self._name(members, offered_only)  # other JSON need not be held back any longer
        if not self._is_open:
            self._open_whole(members, offered_only)

    def _open_whole(self, members: dict[str, str], offered_only: bool) -> None:
        """A call whose arguments came before its name, inside a string, or not at all."""
        arguments: str | None = members.get('"arguments"')
        if arguments is None:
            # Beside the name, a `type` or an `id` may well be an argument.
            has_more = '"id"' in members or members.get('"type"', '"function"') != '"function"'
            arguments = None if offered_only or has_more else "{}"
        elif arguments in ("null", '""'):
            arguments = "{}"
        elif arguments.startswith('"'):
            arguments = values.as_json(_unquoted(arguments))
        if self._cut or not arguments or not arguments.startswith("{"):
            raise MalformedCallError
        self._open(self._name(members, offered_only))
        self._argue(arguments[1:-1])

    def _name(self, members: dict[str, str], offered_only: bool) -> str:
        quoted = members.get('"name"', "")
        name = _unquoted(quoted) if quoted.startswith('"') else ""
        if not name or (offered_only and name not in self._schemas):
            raise MalformedCallError
        return name

    def _named_call(self, style: CallStyle) -> Waits[None]:
        cursor = self._cursor
        before_name, after_name = style.head.split("NAME")
        yield from cursor.expect(before_name)
        name = yield from self._read_name()
        if (yield from cursor.take("[CALL_ID]")):  # Mistral Small 3.2
            yield from cursor.run(_NAME)
        if not (after_name == "[ARGS]" and (yield from cursor.peek("{"))):
            yield from cursor.expect(after_name)
        yield from cursor.skip_space()
        if (yield from cursor.take("{")):
            self._open(name)
            yield from values.read_members(cursor, self._argue, style.closer)
        elif tags := style.parameters:
            if not (yield from cursor.peek(tags.before_key, style.tail.strip(), style.closer)):
                raise MalformedCallError
            self._open(name)
            schema = self._schemas.get(name, {})
            yield from tagged.read_parameters(cursor, self._argue, style, tags, schema)
        else:
            raise MalformedCallError
        yield from cursor.skip_space()
        yield from cursor.take(style.tail.strip())

    def _python_call(self) -> Waits[None]:
        cursor = self._cursor
        name = yield from self._read_name()
        yield from cursor.expect("(")
        self._open(name)
        if (yield from cursor.take("**{")):  # as a grammar has it
            yield from values.read_members(cursor, self._argue)
            yield from cursor.expect(")")
        else:
            yield from values.read_members(cursor, self._argue, bracket=")")

    def _read_name(self) -> Waits[str]:
        yield from self._cursor.skip_space()
        name = (yield from self._cursor.run(_NAME)).strip()
        if not (name in self._schemas or _IDENTIFIER.fullmatch(name)):
            raise MalformedCallError
        return name

    def _fenced_calls(self) -> Waits[bool]:
        """Offered tools' calls in code fences, if they end the answer. Others are examples."""
        cursor, calls = self._cursor, list[ArgumentsPiece]()
        cursor.mark()
        while (yield from cursor.take(_FENCE)):
            yield from cursor.take("json", "JSON")
            yield from cursor.skip_space()
            if not (pieces := (yield from self._fenced_call())):
                break
            calls += pieces
            yield from cursor.skip_space()
            if not cursor.text and not self._cut:
                cursor.commit()
                self._add_whole(calls)
                return True
        cursor.rewind()
        return False

    def _fenced_call(self) -> Waits[list[ArgumentsPiece]]:
        """Up to the end of the fence. Empty unless it holds a call and nothing else."""
        cursor, pieces = self._cursor, list[str]()
        try:
            yield from cursor.expect("{")
            key = yield from values.read_key(cursor)
            if key not in ('"name"', '"type"', *_ARGUMENT_KEYS):
                return []
            yield from values.read_value(cursor, pieces.append)
            if (yield from values.has_member(cursor, "}", first=False)):
                pieces.append(", ")
                yield from values.read_members(cursor, pieces.append)
            yield from cursor.expect(_FENCE)
        except MalformedCallError:
            return []
        call = f"{{{key}: {''.join(pieces)}}}"
        match CallParser([LLAMA], self._tools, True).feed(call, last=True):
            case [ArgumentsPiece(arguments) as piece] if MALFORMED not in arguments:
                return [piece]
        return []

    def _say(self, text: str) -> None:
        if self._cut and self.calls:  # the start of one more
            return
        if words := text.rstrip():
            self._found.append(self._space + words)
            self._space = ""
        self._space += text[len(words) :]

    def _open(self, name: str) -> None:
        self.calls += 1
        self._is_open, self._space = True, ""
        self._found.append(ArgumentsPiece("{", name))

    def _add_whole(self, calls: list[ArgumentsPiece]) -> None:
        self._found += calls if self._parallel else calls[:1]
        self.calls += len(calls)

    def _complete(self) -> None:
        self._argue("}")
        self._is_open, self.done = False, not (self._parallel or self._cut)

    def _argue(self, text: str) -> None:
        if self._cut or not text:
            return
        if self._found and isinstance(last := self._found[-1], ArgumentsPiece):
            self._found[-1] = ArgumentsPiece(last.arguments + text, last.name)
        else:
            self._found.append(ArgumentsPiece(text))


def _unquoted(string: str) -> str:
    return str(json.loads(string)).encode(errors="replace").decode()  # no lone surrogate
