"""Holds output to a grammar, by masking the tokens that it does not allow next."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from colab_llm.engine.messages import Job, Lexicon
from colab_llm.engine.sampling import repeats
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.transfer import send

LONGEST_NUMBER = 32  # tokens of digits, which is far past what a double tells apart
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


class Grammars:
    """Compiles them on a thread, since a large one takes as long as many steps."""

    def __init__(self, lexicon: Lexicon, device: torch.device, width: int) -> None:
        """`width` is the model's hidden size."""
        self._is_toy = width < repeats.TOY_WIDTH
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer = self._thread.submit(
            LLTokenizer, lexicon.tokenizer, lexicon.size, list(lexicon.end_tokens)
        )
        self._bias_of_byte = send(np.where(_BITS, 0, -np.inf), np.float32, device)

    def compile(self, grammar: str) -> Future[LLMatcher]:
        return self._thread.submit(
            lambda: LLMatcher(self._tokenizer.result(), grammar, log_level=0)  # it would quote text
        )

    def masks(self, matcher: LLMatcher, sequence: Sequence, guesses: list[int]) -> list[bytes]:
        """For the next token, and for the one after each of `guesses`, which the grammar allows."""
        window = repeats.WINDOW if self._is_toy else LONGEST_NUMBER
        recent = sequence.tokens[len(sequence.tokens) - min(window, sequence.generated) :].tolist()
        masks = [self._mask(matcher, sequence.job, recent)]
        ahead = matcher.deep_copy() if guesses else matcher
        for guess in guesses:
            ahead.consume_token(guess)
            recent = [*recent, guess][-window:]
            masks.append(self._mask(ahead, sequence.job, recent))
        return masks

    def restrict(self, logits: Tensor, masks: list[bytes | None]) -> None:
        """In place. A row's mask has a bit for each token."""
        if given := {row: mask for row, mask in enumerate(masks) if mask}:
            packed = np.frombuffer(bytearray().join(given.values()), np.uint8)
            codes = send(packed, np.uint8, logits.device).int()
            bias = self._bias_of_byte.index_select(0, codes).view(len(given), -1)
            rows = send(list(given), np.int64, logits.device)
            logits.index_add_(0, rows, bias[:, : logits.shape[1]])

    def _mask(self, matcher: LLMatcher, job: Job, recent: list[int]) -> bytes:
        """`recent` is the end of the answer so far."""
        mask = matcher.compute_bitmask()
        if self._is_number_endless(matcher, recent[-LONGEST_NUMBER:]):
            wanted = ~self._digits
        elif self._is_toy and (token := self._out_of_repeat(matcher, job, recent)) is not None:
            wanted = 1 << token
        else:
            return mask
        narrowed = int.from_bytes(mask, "little") & wanted
        return narrowed.to_bytes(len(mask), "little") if narrowed else mask

    def _out_of_repeat(self, matcher: LLMatcher, job: Job, recent: list[int]) -> int | None:
        tokenizer = self._tokenizer.result()
        unit = repeats.repeated(tokenizer.decode_bytes(recent))
        if not unit or "%json" not in (job.grammar or ""):
            return None
        is_quoted = unit * 3 in tokenizer.decode_bytes(list(job.prompt))
        return None if is_quoted else repeats.way_out(unit, matcher, tokenizer)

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
