"""A job's progress through the engine."""

import copy
from array import array
from collections.abc import Collection, Iterable
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Self

from colab_llm.engine.messages import Job
from colab_llm.kernels.blocks import BLOCK_SIZE, Chunk, EncodedImage

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Sequence:
    def __init__(self, job: Job, matcher: "LLMatcher | None" = None) -> None:
        self.job, self.matcher = job, matcher
        self.id = job.id  # a beam has one of its own
        self.blocks = array("i")  # its block table
        self.window_blocks = array("i")  # that of layers with a sliding window, if they differ
        self.window_freed = 0  # leading entries of that table that have left the window
        self.slot = 0  # its place among the running, for models that keep state outside the blocks
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.committed = 0  # tokens that its recurrent state has taken in
        self.snapshot_at: set[int] = set()  # where its prefill stops, for that state to be kept
        self.rolling_snapshot = b""  # the hash of the latest that it kept in passing
        self.scored = 0  # prompt positions whose prediction of the next token has been reported
        self.cached_tokens: int | None = None  # found in the prefix cache at first admission
        self.long = False  # past the length at which longrope turns every position another way
        self.resampled = False  # top-p has once needed a second look, at the whole vocabulary
        self._hashes: list[bytes] = []

    @cached_property
    def tokens(self) -> "array[int]":
        """Made on first use, so that the waiting choices of a request share one prompt."""
        return array("i", self.job.prompt)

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
    def is_decoding(self) -> bool:
        """It has begun its answer, and needs only its last token computed to go on."""
        return self.pending == 1 and self.generated > 0 and self.job.beams == 1

    def chunk(self, start: int, end: int, drafts: Collection[int] = ()) -> Chunk:
        tokens, lag = self.tokens[start:end] + array("i", drafts), start - self.committed
        common = self.blocks, self.slot, self.long, self.window_blocks
        chunk = Chunk(tokens, start, *common, lag, len(drafts), adapter=self.job.adapter)
        if not (images := self.job.encoded):
            return chunk
        shift = next((each.rope_shift for each in reversed(images) if each.end <= start), 0)
        return chunk._replace(rope_shift=shift, images=self._images_in(start, end))

    def unsplit_end(self, end: int) -> int:
        """`end` for its next chunk, moved out of any image whose tokens attend both ways."""
        for image in self.job.encoded:
            if image.both_ways and image.start < end < image.end:
                return image.start if image.start > self.computed else image.end
        return end

    def _images_in(self, start: int, end: int) -> list[EncodedImage]:
        return [each for each in self.job.encoded if each.start < end and start < each.end]

    def turn_long(self) -> None:
        self.long, self._hashes = True, []

    def followed_by(self, tokens: Iterable[int]) -> Self:
        """A longer copy, which holds no blocks."""
        longer = copy.copy(self)
        longer.tokens, longer._hashes = self.tokens + array("i", tokens), self._hashes[:]
        longer.blocks, longer.window_blocks, longer.computed = array("i"), array("i"), 0
        return longer

    def block_hash(self, index: int) -> bytes:
        """A hash of all that a full block's keys and values depend on."""
        while (known := len(self._hashes)) <= index:
            tokens = self.tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE].tobytes()
            parent = self._hashes[-1] if known else b""
            extra = repr(self._extra_keys(known)).encode()
            self._hashes.append(blake2b(parent + tokens + extra, digest_size=16).digest())
        return self._hashes[index]

    def _extra_keys(self, index: int) -> tuple[object, ...]:
        """What sets a block apart beside its tokens and the blocks before it.

        The caller is among them, or a quick answer would show what someone else had asked.
        """
        images = self._images_in(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE)
        digests = tuple(each.digest for each in images)
        return digests if index else (self.job.caller, self.job.adapter, self.long, *digests)
