"""A job's progress through the engine."""

import copy
from array import array
from collections.abc import Iterable
from hashlib import blake2b
from typing import Self

from llguidance import LLMatcher

from colab_llm.engine.messages import Job
from colab_llm.kernels.batch import Chunk
from colab_llm.kernels.blocks import PAGE


class Sequence:
    def __init__(self, job: Job, matcher: LLMatcher | None = None) -> None:
        self.job, self.matcher = job, matcher
        self.id = job.id  # a beam has one of its own
        self.tokens = array("i", job.prompt)
        self.pages = array("i")
        self.slot = 0  # its place among the running, for models that keep state outside the pages
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.scored = 0  # prompt positions whose prediction of the next token has been reported
        self.cached_tokens: int | None = None  # found in the prefix cache at first admission
        self.long = False  # past the length at which longrope turns every position another way
        self.redrawn = False  # top-p has once needed a second look, at the whole vocabulary
        self._names: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def unscored(self) -> int:
        return len(self.job.prompt) - 1 - self.scored if self.job.score_prompt else 0

    @property
    def skippable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        return self.scored if self.unscored else len(self.tokens) - 1

    @property
    def decodes(self) -> bool:
        """It has begun its answer, and needs only its last token computed to go on."""
        return self.pending == 1 and self.generated > 0 and self.job.beams == 1

    def chunk(self, start: int, end: int, guesses: Iterable[int] = ()) -> Chunk:
        tokens = self.tokens[start:end] + array("i", guesses)
        return Chunk(tokens, start, self.pages, self.slot, self.long)

    def turn_long(self) -> None:
        self.long, self._names = True, []

    def followed_by(self, tokens: Iterable[int]) -> Self:
        """A longer copy, which holds no pages."""
        longer = copy.copy(self)
        longer.tokens, longer._names = self.tokens + array("i", tokens), self._names[:]
        longer.pages, longer.computed = array("i"), 0
        return longer

    def page_name(self, index: int) -> bytes:
        """A hash of all tokens up to the end of a full page.

        It starts from the caller, or a quick answer would show what someone else had asked.
        """
        while (known := len(self._names)) <= index:
            tokens = self.tokens[known * PAGE : (known + 1) * PAGE].tobytes()
            kind = b"long" if self.long else b"short"
            parent = self._names[-1] if known else _digest(self.job.caller.encode(), kind)
            self._names.append(_digest(parent + tokens))
        return self._names[index]


def _digest(content: bytes, kind: bytes = b"") -> bytes:
    return blake2b(content, digest_size=16, person=kind).digest()
