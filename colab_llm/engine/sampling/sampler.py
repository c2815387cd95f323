"""Chooses each sequence's next token, for the whole batch at once and by its own settings.

A draw is the argmax of logits plus Gumbel noise. The noise is a window into one fixed table, at an
offset hashed from the seed, the choice's index and the position, so it depends on nothing else.
"""

from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from colab_llm.engine.sampling import filters
from colab_llm.engine.sampling.penalties import penalize
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import Sampling
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.transfer import fetch, send

OFFSETS = 1 << 22
CANDIDATES = 256  # top-p looks at this many first, and at the rest only if they fall short
FILTERED_LOGITS = 1 << 21  # at a time, since a filter over whole rows takes 50 bytes for each
GREEDY_BELOW = 1e-4
OVERFLOW = -1  # in place of a token, where the logits are not finite
_TOO_FEW = -2


class Draw(NamedTuple):
    tokens: Tensor  # on the device, and right unless `read` marks a sequence as `resampled`
    read: Callable[[], list[int]]  # waits for them


class _Rows(NamedTuple):
    """Logits, and the settings of their rows as columns [rows, 1]."""

    logits: Tensor
    options: list[Sampling]
    offsets: Tensor  # [rows], into the noise
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    typical: Tensor

    @classmethod
    def of(cls, logits: Tensor, sequences: list[Sequence]) -> "_Rows":
        options, most = [sequence.job.sampling for sequence in sequences], logits.shape[1]
        table = [(o.temperature, o.top_k or most, o.top_p, o.min_p, o.typical) for o in options]
        offsets = send([_offset(sequence) for sequence in sequences], np.int64, logits.device)
        return cls(logits, options, offsets, *send(table, np.float32, logits.device).T[..., None])


class Sampler:
    def __init__(
        self, vocabulary: int, device: torch.device, kernels: KernelBackend = EXACT
    ) -> None:
        self.vocabulary, self._kernels = vocabulary, kernels
        noise = np.random.RandomState(0).gumbel(size=OFFSETS + vocabulary)  # a frozen stream
        self._noise = send(noise, np.float32, device)
        kernels.draw(self._noise[None, :vocabulary], [0], [0], self._noise)  # so that it compiles

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> Draw:
        """`logits` is float32 [sequences, vocabulary], and is overwritten."""
        penalize(logits, sequences)
        options = [sequence.job.sampling for sequence in sequences]
        drawn = [row for row, each in enumerate(options) if each.temperature >= GREEDY_BELOW]
        filtered = [row for row in drawn if _is_filtered(options[row])]
        narrow = [row for row in filtered if _is_narrow(options[row])]
        temperatures, offsets = [0.0] * len(options), [0] * len(options)
        for row in set(drawn).difference(filtered):
            temperatures[row], offsets[row] = options[row].temperature, _offset(sequences[row])
        tokens = self._kernels.draw(logits, temperatures, offsets, self._noise)

        def redraw(rows: list[int], draw: Callable[[_Rows], Tensor]) -> None:
            index = send(rows, np.int64, logits.device)
            own = logits if len(rows) == len(logits) else logits[index]
            found = draw(_Rows.of(own, [sequences[row] for row in rows]))
            tokens[index] = found.where(tokens[index] != OVERFLOW, OVERFLOW)

        def redraw_filtered(rows: list[int]) -> None:
            at_once = max(1, FILTERED_LOGITS // logits.shape[1])
            for start in range(0, len(rows), at_once):
                redraw(rows[start : start + at_once], self._among_all)

        if narrow:
            redraw(narrow, self._among_the_best)
        redraw_filtered([row for row in filtered if row not in narrow])
        fetched = fetch(tokens)

        def read() -> list[int]:
            found = fetched()
            short = [row for row, token in enumerate(found) if token == _TOO_FEW]
            for row in short:
                sequences[row].resampled = True
            redraw_filtered(short)
            return tokens.tolist() if short else found

        return Draw(tokens, read)

    def _among_all(self, rows: _Rows) -> Tensor:
        """Filters apply in transformers' order: temperature, top-k, top-p, min-p, typical."""
        kept = rows.logits / rows.temperature
        if any(o.top_k for o in rows.options):
            kept = filters.top_k(kept, rows.top_k)
        if any(o.top_p < 1 for o in rows.options):
            kept = filters.top_p(kept, rows.top_p)
        if any(o.min_p for o in rows.options):
            kept = filters.min_p(kept, rows.min_p)
        if any(0 < o.typical < 1 for o in rows.options):
            kept = filters.typical(kept, rows.typical)
        return torch.max(kept + self._noise.unfold(0, kept.shape[1], 1)[rows.offsets], 1).indices

    def _among_the_best(self, rows: _Rows) -> Tensor:
        """The same draw from a few candidates in order, or _TOO_FEW where top-p needs more."""
        width = min(max(o.top_k or CANDIDATES for o in rows.options), self.vocabulary)
        values, ids = rows.logits.topk(width)
        ranks = torch.arange(width, device=values.device)
        values = (values / rows.temperature).masked_fill(ranks >= rows.top_k, -torch.inf)
        total, enough = values.logsumexp(1, keepdim=True), None
        if not all(o.top_k for o in rows.options):
            whole = (rows.logits / rows.temperature).logsumexp(1, keepdim=True)
            enough = (rows.top_k <= width) | ((total - whole).exp() >= rows.top_p)
            total = total.where(rows.top_k <= width, whole)
        if any(o.top_p < 1 for o in rows.options):
            values = values.masked_fill(_past((values - total).exp(), rows.top_p), -torch.inf)
        if any(o.min_p for o in rows.options):
            values = filters.min_p(values, rows.min_p)
        if any(0 < o.typical < 1 for o in rows.options):
            values = filters.typical(values, rows.typical)
        best = (values + self._noise[rows.offsets[:, None] + ids]).argmax(1, keepdim=True)
        tokens = ids.gather(1, best)
        return (tokens if enough is None else tokens.where(enough, _TOO_FEW))[:, 0]


def _offset(sequence: Sequence) -> int:
    draw = f"{sequence.job.sampling.seed} {sequence.job.choice} {len(sequence.tokens)}"
    return int.from_bytes(blake2b(draw.encode(), digest_size=8).digest()) % OFFSETS


def _is_narrow(sampling: Sampling) -> bool:
    return sampling.top_k <= CANDIDATES if sampling.top_k else sampling.top_p < 1


def _is_filtered(sampling: Sampling) -> bool:
    return bool(sampling.top_k or sampling.min_p) or sampling.top_p < 1 or 0 < sampling.typical < 1


def _past(probabilities: Tensor, mass: Tensor) -> Tensor:
    """The entries after those that first reach `mass`. The first is always kept, and all at 1."""
    past = (probabilities.cumsum(1) - probabilities >= mass) & (mass < 1)
    past[:, 0] = False
    return past
