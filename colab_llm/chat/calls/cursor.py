"""Lets a parser read a stream as if it were whole: each read yields until its text has come."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from colab_llm.chat.stops import start_of_partial

_T = TypeVar("_T")
Waits = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedCallError(Exception):
    """The text breaks a call's syntax in a way that leaves its meaning in doubt."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text  # not read yet
        self.ended = ended
        self._marks: list[int] = []
        self._kept: list[str] = []  # what was read since the first mark

    def mark(self) -> None:
        """Remember this place until the matching `rewind` or `commit`. Marks nest."""
        self._marks.append(len(self._kept))

    def commit(self) -> None:
        self._marks.pop()
        if not self._marks:
            self._kept.clear()

    def rewind(self) -> None:
        start = self._marks.pop()
        self.text = "".join(self._kept[start:]) + self.text
        del self._kept[start:]

    def read(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        if self._marks:
            self._kept.append(piece)
        return piece

    def peek(self, *options: str) -> Waits[str | None]:
        """The option that comes next, if one does. None of them may begin another."""
        options = tuple(filter(None, options))
        while True:
            for option in options:
                if self.text.startswith(option):
                    return option
            if self.ended or not any(option.startswith(self.text) for option in options):
                return None
            yield

    def take(self, *options: str) -> Waits[str | None]:
        option = yield from self.peek(*options)
        return option and self.read(len(option))

    def expect(self, phrase: str) -> Waits[None]:
        """Reads `phrase`, however it is spaced. Raises MalformedCallError."""
        for word in phrase.split():
            yield from self.skip_space()
            if not (yield from self.take(word)):
                raise MalformedCallError

    def run(self, characters: re.Pattern[str]) -> Waits[str]:
        """The longest run of a pattern like `[abc]*`. Then `text` is empty only at the end."""
        pieces = []
        while True:
            match = characters.match(self.text)
            pieces.append(self.read(match.end() if match else 0))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def skip_space(self) -> Waits[str]:
        return self.run(_SPACE)

    def until(self, markers: Sequence[str], sink: Sink) -> Waits[str | None]:
        """Pass text on up to the first marker, which is left unread. None at the end."""
        markers = [marker for marker in markers if marker]
        while True:
            found = [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]
            unsure = len(self.text) if self.ended else start_of_partial(self.text, markers)
            at, marker = min(found, default=(len(self.text) + 1, None))
            if min(at, unsure):
                sink(self.read(min(at, unsure)))
            if at <= unsure:
                return marker
            if self.ended:
                return None
            yield
