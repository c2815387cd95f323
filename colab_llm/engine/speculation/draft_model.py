"""Draft tokens from a small model, whose cache has the same block numbers as the large one's."""

from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad

from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.sampler import OVERFLOW, Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.step import Forward
from colab_llm.kernels.blocks import BLOCK_SIZE, Chunk


class DraftModelProposer:
    """It samples with the large model's noise, so the two often agree at any temperature."""

    def __init__(self, runner: ModelRunner, sampler: Sampler) -> None:
        self._runner, self._sampler = runner, sampler
        self._computed: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # in its own cache
        self._proposed: dict[Sequence, list[int]] = {}

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        ahead = {sequence: sequence.followed_by(()) for sequence in counts}
        for made in range(max(counts.values())):
            chunks, growing = {}, []
            for sequence, copy in ahead.items():
                if made < counts[sequence] and len(copy.tokens) == len(sequence.tokens) + made:
                    known = min(self._computed.get(sequence, 0), sequence.computed)
                    start = len(copy.tokens) - 1 if made else known
                    chunks[sequence] = Chunk(
                        copy.tokens[start:], start, sequence.blocks, sequence.slot
                    )
                    growing.append(copy)
            if not chunks:
                break
            for copy, token in zip(growing, self._next_tokens(chunks, growing), strict=True):
                if token != OVERFLOW:
                    copy.tokens.append(token)
        self._proposed = {s: copy.tokens[len(s.tokens) :].tolist() for s, copy in ahead.items()}
        return self._proposed

    def observe(self, forward: Forward) -> None:
        behind = {}
        for sequence, start, *_ in forward.rows:
            computed = self._computed.get(sequence, 0)
            if not start - start % BLOCK_SIZE <= computed <= start:  # it is new, or was preempted
                computed = start
            if proposed := self._proposed.get(sequence):
                computed = min(sequence.computed, start + self._still_valid(len(proposed)))
            if computed // BLOCK_SIZE < sequence.computed // BLOCK_SIZE:  # it may get shared
                tokens = sequence.tokens[computed : sequence.computed]
                behind[sequence] = Chunk(
                    tokens, computed, sequence.blocks, sequence.slot, sequence.long
                )
                computed = sequence.computed
            self._computed[sequence] = computed
        self._proposed = {}
        if behind:
            self._hidden_states(behind)

    def _still_valid(self, proposed: int) -> int:
        """How many of the tokens that it computed for a proposal need not be computed again."""
        return proposed

    def _hidden_states(self, chunks: dict[Sequence, Chunk]) -> torch.Tensor:
        last = self._runner.model.vocabulary - 1  # the larger model may have padding rows
        known = [
            c._replace(tokens=[min(token, last) for token in c.tokens]) for c in chunks.values()
        ]
        return self._runner.hidden_states(known)

    def _next_tokens(self, chunks: dict[Sequence, Chunk], sequences: list[Sequence]) -> list[int]:
        ends = [end - 1 for end in accumulate(len(chunk.tokens) for chunk in chunks.values())]
        logits = self._runner.logits(self._hidden_states(chunks), ends)
        logits = pad(logits, (0, self._sampler.vocabulary - logits.shape[1]), value=-torch.inf)
        return self._sampler.sample(logits.contiguous(), sequences).read()
