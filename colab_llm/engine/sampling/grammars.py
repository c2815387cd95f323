"""Holds output to a grammar, by masking the tokens that it does not allow next."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from colab_llm.engine.messages import GrammarVocabulary, Job
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.step import Row
from colab_llm.kernels.transfer import send

LONGEST_NUMBER = 32  # tokens of digits, which is far past what a double tells apart
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


class Grammars:
    """Compiles on a thread, since a large one takes as long as many steps. Keys take turns."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer: Future[LLTokenizer] = Future()
        self._bias_of_byte = send(np.where(_BITS, 0, -np.inf), np.float32, device)
        self._waiting: OrderedDict[str, deque[list[Job]]] = OrderedDict()  # requests, by key
        self._current: tuple[list[Job], Future[LLMatcher]] | None = None
        self._wanted: set[int] = set()  # the jobs of both that have not been cancelled

    @property
    def compiling(self) -> bool:
        return bool(self._wanted)

    def use(self, vocabulary: GrammarVocabulary) -> None:
        self._tokenizer = self._thread.submit(
            LLTokenizer, vocabulary.tokenizer, vocabulary.size, list(vocabulary.end_tokens)
        )

    def compile_for(self, choices: list[Job]) -> None:
        """The choices of one request share one compilation."""
        self._waiting.setdefault(choices[0].caller, deque()).append(choices)
        self._wanted.update(job.id for job in choices)

    def cancel(self, job: int) -> None:
        self._wanted.discard(job)

    def compiled(self, wait: bool) -> Iterator[tuple[Job, LLMatcher | None]]:
        """Jobs whose compilation has ended, each with its own matcher, or None if it failed."""
        self._start_next()
        if not self._current:
            return
        choices, compilation = self._current
        if not futures.wait([compilation], timeout=0.005 if wait else 0).done:
            return
        self._current = None
        if (key := choices[0].caller) in self._waiting:
            self._waiting.move_to_end(key)
        self._start_next()
        failed = compilation.exception() or compilation.result().is_error()
        for job in choices:
            if job.id in self._wanted:
                self._wanted.remove(job.id)
                yield job, None if failed else compilation.result().deep_copy()

    def restrict(self, logits: Tensor, rows: list[Row]) -> None:
        """In place. On a GPU the masks are worked out while the step is still running."""
        masks, place = dict[int, bytes](), 0
        for row in rows:
            if row.sequence.matcher:
                own = self._masks(row.sequence.matcher, row.sequence, row.drafts)
                masks.update(enumerate(own, place))
            place += len(row.drafts) + 1
        if masks:
            packed = np.frombuffer(bytearray().join(masks.values()), np.uint8)  # a bit a token
            codes = send(packed, np.uint8, logits.device).int()
            bias = self._bias_of_byte.index_select(0, codes).view(len(masks), -1)
            places = send(list(masks), np.int64, logits.device)
            logits.index_add_(0, places, bias[:, : logits.shape[1]])

    def _start_next(self) -> None:
        while self._waiting and not self._current:
            key, requests = next(iter(self._waiting.items()))
            choices = requests.popleft()
            if not requests:
                del self._waiting[key]
            if not self._wanted.isdisjoint(job.id for job in choices):
                self._current = choices, self._thread.submit(self._compile, str(choices[0].grammar))

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer.result(), grammar, log_level=0)  # a log would quote text

    def _masks(self, matcher: LLMatcher, sequence: Sequence, drafts: list[int]) -> list[bytes]:
        """For the next token, and for the one after each draft token, which the grammar allows."""
        start = len(sequence.tokens) - min(LONGEST_NUMBER, sequence.generated)
        recent = sequence.tokens[start:].tolist()
        masks = [self._mask(matcher, recent)]
        ahead = matcher.deep_copy() if drafts else matcher
        for draft in drafts:
            ahead.consume_token(draft)
            recent = [*recent, draft][-LONGEST_NUMBER:]
            masks.append(self._mask(ahead, recent))
        return masks

    def _mask(self, matcher: LLMatcher, recent: list[int]) -> bytes:
        """`recent` is the end of the answer so far."""
        mask = matcher.compute_bitmask()
        if not self._is_number_endless(matcher, recent):
            return mask
        narrowed = int.from_bytes(mask, "little") & ~self._digits
        return narrowed.to_bytes(len(mask), "little") if narrowed else mask

    def _is_number_endless(self, matcher: LLMatcher, recent: list[int]) -> bool:
        """A small model can write a fraction's digits for ever, and no schema can bound them."""
        tokenizer = self._tokenizer.result()
        if len(recent) < LONGEST_NUMBER or not tokenizer.decode_bytes(recent).isdigit():
            return False
        *ends, letter = (matcher.validate_tokens(tokenizer.tokenize_str(c)[-1:]) for c in ",}]a")
        return any(ends) and not letter  # unless the grammar needs more digits, or it is a string

    @cached_property
    def _digits(self) -> int:
        """The mask of the tokens that are all digits."""
        tokenizer = self._tokenizer.result()
        digits = (t for t in range(tokenizer.vocab_size) if tokenizer.decode_bytes([t]).isdigit())
        return sum(1 << token for token in digits)
