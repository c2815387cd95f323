"""How many guesses pay for themselves, by what steps have cost on this device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

FIRST_COST = 0.12  # of a guess, in steps of one sequence, until some have been timed
MARGIN = 1.03  # the least expected gain that is worth the risk
WEIGHT = 0.25  # of the latest timing
FORGIVING = 0.998  # by step: a cost that one slow moment has raised is tried again in time


class Guess(NamedTuple):
    chance: float  # that it is kept
    draft_steps: int = 0  # to make it and those before it


class Pace:
    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # seconds of a step with no guess, by its sequences
        # A guess's share of such a step, by sequences and guesses: tensor cores cost in stairs.
        self._costs: dict[int, dict[int, float]] = defaultdict(dict)
        self._draft_step = 0.0  # seconds

    def draft_cost(self, sequences: int) -> float:
        """A step of the draft model as a share of a plain one, which must be timed first."""
        return self._draft_step / self._plain[sequences] if sequences in self._plain else math.inf

    def worthwhile(self, sequences: int, guesses: Sequence[Guess]) -> int:
        """How many guesses give the most tokens a second. They are in falling order of chance."""
        costs = self._costs[sequences]
        usual = fmean(costs.values()) if costs else FIRST_COST / (1 + FIRST_COST * (sequences - 1))
        gains, expected, drafting = [], 0.0, 0.0
        for count, (chance, draft_steps) in enumerate(guesses, 1):
            expected += chance
            if draft_steps:  # one step of the draft serves all sequences
                drafting = max(drafting, draft_steps * self.draft_cost(sequences))
            cost = count * costs.get(count, usual) + drafting
            gains.append((1 + expected / sequences) / (1 + cost))
        return gains.index(max(gains)) + 1 if gains and max(gains) > MARGIN else 0

    def timed_draft(self, seconds: float) -> None:
        self._draft_step = _moved(self._draft_step or seconds, seconds)

    def timed(self, sequences: int, guesses: int, seconds: float) -> None:
        """`seconds` leaves out the draft model's."""
        costs = self._costs[sequences]
        if not guesses:
            self._plain[sequences] = _moved(self._plain.get(sequences, seconds), seconds)
            costs.update({count: cost * FORGIVING for count, cost in costs.items()})
            self._draft_step *= FORGIVING
        elif sequences in self._plain:
            seen = min(max((seconds / self._plain[sequences] - 1) / guesses, 0), 1 / sequences)
            known = costs.get(guesses, fmean([seen, *costs.values()]))
            costs[guesses] = known + WEIGHT * (seen - known)


def _moved(known: float, seconds: float) -> float:
    """A step's usual time after one more timing. A stall counts as no more than twice it."""
    return known + WEIGHT * (min(seconds, 2 * known) - known)
