"""Guesses from a small model, whose cache has the same page numbers as the large one's."""

import torch
from torch.nn.functional import pad

from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.sampler import OVERFLOW, Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.batch import Chunk


class Draft:
    """It draws with the large model's noise, so the two often agree even at a high temperature."""

    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self._runner, self._sampler = runner, sampler

    def read(self, chunks: list[Chunk]) -> torch.Tensor:
        last = self._runner.decoder.vocabulary - 1  # the larger model may have padding rows
        known = [c._replace(tokens=[min(token, last) for token in c.tokens]) for c in chunks]
        return self._runner.hidden_states(known)

    def guess(self, wanted: list[tuple[Sequence, int, int]]) -> list[list[int]]:
        """For each sequence, the position up to which it has been read, and a count of guesses."""
        ahead = [sequence.followed_by(()) for sequence, _, _ in wanted]
        for made in range(max(count for _, _, count in wanted)):
            chunks, open_ones = [], []
            for (sequence, read, count), copy in zip(wanted, ahead, strict=True):
                if made < count and len(copy.tokens) == len(sequence.tokens) + made:
                    start = len(copy.tokens) - 1 if made else read
                    chunks.append(Chunk(copy.tokens[start:], start, sequence.pages, sequence.slot))
                    open_ones.append(copy)
            if not chunks:
                break
            ends = torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
            logits = self._runner.logits(self.read(chunks)[ends])
            logits = pad(logits, (0, self._sampler.vocabulary - logits.shape[1]), value=-torch.inf)
            drawn = self._sampler.sample(logits.contiguous(), open_ones)
            for copy, token in zip(open_ones, drawn, strict=True):
                if token != OVERFLOW:
                    copy.tokens.append(token)
        return [c.tokens[len(w[0].tokens) :].tolist() for w, c in zip(wanted, ahead, strict=True)]
