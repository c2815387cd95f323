"""A step after its forward pass: whose tokens lie where in the hidden states."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from colab_llm.engine.scheduler import Scheduled
from colab_llm.engine.sequence import Sequence


class Row(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    position: int  # of its first token, in the sequence
    first: int  # the row of that token in the hidden states
    length: int  # without the draft tokens, which follow
    reaches_end: bool  # it includes the sequence's last token, so it predicts the next one
    drafts: list[int]

    @classmethod
    def of(cls, scheduled: Scheduled, first: int, drafts: list[int]) -> "Row":
        sequence, length = scheduled
        return cls(sequence, sequence.computed, first, length, length == sequence.pending, drafts)

    @property
    def last(self) -> int:
        return self.first + self.length - 1


@dataclass
class Forward:
    rows: list[Row]
    hidden: Tensor  # [T, hidden size], valid until the next forward pass
