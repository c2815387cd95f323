"""Draft tokens from the model's own multi-token head, which reads the model's hidden states."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.draft_model import DraftModelProposer
from colab_llm.engine.step import Forward, Row
from colab_llm.kernels.blocks import BLOCK_SIZE, Chunk
from colab_llm.kernels.transfer import send
from colab_llm.model.multi_token import MultiTokenHead

KEPT_STATES = 2 * BLOCK_SIZE  # of a sequence: the head is never further behind than this


class MultiTokenProposer(DraftModelProposer):
    def __init__(self, runner: ModelRunner, sampler: Sampler, slots: int) -> None:
        super().__init__(runner, sampler)
        assert isinstance(runner.model, MultiTokenHead)
        self._earlier = runner.model.earlier
        # A row of zeros, then each slot's latest by position, then those of the step at hand.
        self._step_start = 1 + slots * KEPT_STATES
        self._states = self._earlier.new_zeros(
            self._step_start + len(self._earlier), self._earlier.shape[1]
        )
        self._in_step: dict[Sequence, Row] = {}
        self._known: WeakKeyDictionary[Sequence, range] = WeakKeyDictionary()  # their positions
        self._own_rows: dict[Sequence, int] = {}  # of the head's latest output, while it proposes

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        try:
            return super().propose(counts)
        finally:
            self._own_rows = {}

    def observe(self, forward: Forward) -> None:
        self._states[self._step_start :][: len(forward.hidden)] = forward.hidden
        self._in_step, moves = {row.sequence: row for row in forward.rows}, []
        for sequence, row in self._in_step.items():
            known = self._known.get(sequence, range(0))
            first = known.start if known and known.stop == row.position else row.position
            self._known[sequence] = range(first, sequence.computed)
            for position in range(
                max(row.position, sequence.computed - KEPT_STATES), sequence.computed
            ):
                moves.append((self._kept_row(sequence, position), self._row(sequence, position)))
        super().observe(forward)
        targets, sources = send(moves, np.int64, self._states.device).T
        self._states[targets], self._in_step = self._states[sources], {}

    def _still_valid(self, proposed: int) -> int:
        """Later drafts were fed the head's own states, and are computed again on the model's."""
        return 1

    def _hidden_states(self, chunks: dict[Sequence, Chunk]) -> Tensor:
        rows = [
            self._own_rows.get(sequence) or self._row(sequence, chunk.position + ahead - 1)
            for sequence, chunk in chunks.items()
            for ahead in range(len(chunk.tokens))
        ]
        index = send(rows, np.int64, self._states.device)
        torch.index_select(self._states, 0, index, out=self._earlier[: len(rows)])
        hidden = super()._hidden_states(chunks)
        if not self._in_step:  # it is proposing, and its next step goes on from this one
            self._states[self._step_start :][: len(hidden)] = hidden
            ends = np.cumsum([len(chunk.tokens) for chunk in chunks.values()]) - 1
            self._own_rows = dict(zip(chunks, (self._step_start + ends).tolist(), strict=True))
        return hidden

    def _row(self, sequence: Sequence, position: int) -> int:
        """Zeros stand in for the state before its first token, or before a cached prefix's end."""
        if position not in self._known.get(sequence, ()):
            return 0
        row = self._in_step.get(sequence)
        if row and position >= row.position:
            return self._step_start + row.first + position - row.position
        return self._kept_row(sequence, position)

    def _kept_row(self, sequence: Sequence, position: int) -> int:
        return 1 + sequence.slot * KEPT_STATES + position % KEPT_STATES
