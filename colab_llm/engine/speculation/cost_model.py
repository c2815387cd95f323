"""How many draft tokens pay for themselves, by acceptance rates and what steps have cost here."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

FIRST_COST = 0.12  # of a draft token, in steps of one sequence, until some have been timed
MARGIN = 1.03  # the least expected gain that is worth the risk
TIMING_WEIGHT, OUTCOME_WEIGHT = 0.25, 0.12  # of the latest, in the moving averages
DECAY = 0.998  # by step: a cost that one slow moment has raised is tried again in time


@dataclass(slots=True)
class AcceptanceRate:
    value: float

    def observe(self, accepted: bool) -> None:
        self.value += OUTCOME_WEIGHT * (accepted - self.value)


class Candidate(NamedTuple):
    """A draft token that a step could verify."""

    chance: float  # that it is accepted
    proposer_steps: int = 0  # to make it and those before it


class CostModel:
    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # seconds of a step with no drafts, by its sequences
        # A draft token's share of such a step, by sequences and drafts: tiles cost in stairs.
        self._costs: dict[int, dict[int, float]] = defaultdict(dict)
        self._proposer_step = 0.0  # seconds

    def proposer_cost(self, sequences: int) -> float:
        """A step of the proposing model as a share of a plain one, which must be timed first."""
        plain = self._plain.get(sequences)
        return self._proposer_step / plain if plain else math.inf

    def worthwhile(self, sequences: int, candidates: Sequence[Candidate]) -> int:
        """How many of them give the most tokens a second. They are in falling order of chance."""
        costs = self._costs[sequences]
        usual = fmean(costs.values()) if costs else FIRST_COST / (1 + FIRST_COST * (sequences - 1))
        gains, expected, proposing = [], 0.0, 0.0
        for count, (chance, proposer_steps) in enumerate(candidates, 1):
            expected += chance
            if proposer_steps:  # one step of the proposer serves all sequences
                proposing = max(proposing, proposer_steps * self.proposer_cost(sequences))
            cost = count * costs.get(count, usual) + proposing
            gains.append((1 + expected / sequences) / (1 + cost))
        return gains.index(max(gains)) + 1 if gains and max(gains) > MARGIN else 0

    def timed_proposer(self, seconds: float) -> None:
        self._proposer_step = _moving_average(self._proposer_step or seconds, seconds)

    def timed(self, sequences: int, drafts: int, seconds: float) -> None:
        """`seconds` leaves out the proposer's."""
        costs = self._costs[sequences]
        if not drafts:
            self._plain[sequences] = _moving_average(self._plain.get(sequences, seconds), seconds)
            costs.update({count: cost * DECAY for count, cost in costs.items()})
            self._proposer_step *= DECAY
        elif sequences in self._plain:
            seen = min(max((seconds / self._plain[sequences] - 1) / drafts, 0), 1 / sequences)
            known = costs.get(drafts, fmean([seen, *costs.values()]))
            costs[drafts] = known + TIMING_WEIGHT * (seen - known)


def _moving_average(known: float, seconds: float) -> float:
    """A step's usual time after one more timing. A stall counts as no more than twice it."""
    return known + TIMING_WEIGHT * (min(seconds, 2 * known) - known)
