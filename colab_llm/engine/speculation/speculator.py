"""Chooses a step's draft tokens: for which sequences, how many, and from which proposer."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from colab_llm.engine.scheduler import Scheduled, Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.cost_model import AcceptanceRate, Candidate, CostModel
from colab_llm.engine.speculation.ngram import NgramProposer
from colab_llm.engine.step import Forward
from colab_llm.kernels.blocks import MAX_GRAPH_TOKENS, MAX_RECURRENT_DRAFTS

MAX_DRAFTS = 15  # for one sequence
MAX_SPECULATING = 16  # sequences. With more, a step has no idle arithmetic for drafts to use
DORMANT_AFTER = 8  # steps in which no draft was worth making
FIRST_MODEL_RATE = 0.7  # at first, and after a while without a try


class ModelProposer(Protocol):
    """Draft tokens from a network: a smaller model, or the model's own multi-token head."""

    def propose(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many draft tokens for each sequence, whose blocks have been reserved."""

    def observe(self, forward: Forward) -> None:
        """After each step has been recorded, so that its own cache can keep up."""


class _Plan(NamedTuple):
    drafts: int
    ngram: NgramProposer | None  # None for the model proposer's


@dataclass
class _History:
    ngram: NgramProposer
    model_rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(FIRST_MODEL_RATE))


class Speculator:
    def __init__(self, scheduler: Scheduler, proposer: ModelProposer | None) -> None:
        self._scheduler, self._proposer, self._costs = scheduler, proposer, CostModel()
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()
        self._began = 0.0  # the step, if it is one to learn costs from
        self._from_model: dict[Sequence, list[int]] = {}  # this step's
        self._steps_without = 0
        self._max_drafts = MAX_RECURRENT_DRAFTS if scheduler.blocks.is_recurrent else MAX_DRAFTS

    @property
    def has_model(self) -> bool:
        return self._proposer is not None

    @property
    def is_dormant(self) -> bool:
        """No draft has been worth making lately, so little is lost if the next step has none."""
        return self._steps_without >= DORMANT_AFTER

    def plan(self, sequences: list[Sequence]) -> dict[Sequence, _Plan]:
        """As a step begins: how many draft tokens would pay, and their proposer."""
        self._began, self._from_model = 0.0, {}
        if not all(sequence.is_decoding for sequence in sequences):
            return {}
        self._steps_without += 1
        if len(sequences) > MAX_SPECULATING:
            return {}
        self._began, cost = perf_counter(), self._costs.proposer_cost(len(sequences))
        offers = {each: self._offer(each, cost) for each in sequences if not each.job.dola_layers}
        ranked = [(each, sequence) for sequence, (own, _) in offers.items() for each in own]
        ranked.sort(key=lambda pair: -pair[0].chance)
        del ranked[MAX_GRAPH_TOKENS - len(sequences) :]
        if taken := self._costs.worthwhile(len(sequences), [each for each, _ in ranked]):
            self._steps_without = 0
        counts = Counter(sequence for _, sequence in ranked[:taken])
        return {sequence: _Plan(count, offers[sequence][1]) for sequence, count in counts.items()}

    def propose(self, batch: list[Scheduled]) -> dict[Sequence, list[int]]:
        """Draft tokens that have blocks and that a grammar allows. None during a prefill."""
        drafts, from_model = {}, {}
        for sequence, (wanted, ngram) in self.plan([each.sequence for each in batch]).items():
            count = self._scheduler.reserve(sequence, wanted)
            if ngram:
                drafts[sequence] = ngram.propose(count)
            elif count:
                from_model[sequence] = count
        if self._proposer and from_model:
            began = perf_counter()
            self._from_model = self._proposer.propose(from_model)
            proposing = perf_counter() - began
            self._costs.timed_proposer(proposing / max(from_model.values()))
            self._began += proposing
            drafts |= self._from_model
        for sequence, tokens in drafts.items():
            if sequence.matcher:
                drafts[sequence] = tokens[: sequence.matcher.validate_tokens(tokens)]
        return drafts

    def observe(self, forward: Forward) -> None:
        """After the step has been recorded, and before any sequence is removed."""
        if self._began:
            drafts = sum(len(row.drafts) for row in forward.rows)
            self._costs.timed(len(forward.rows), drafts, perf_counter() - self._began)
        if not self._proposer:
            return
        for row in forward.rows:
            if history := self._histories.get(row.sequence):
                rate, drafts_made = history.model_rate, self._from_model.get(row.sequence, [])
                sampled = row.sequence.tokens[row.position + 1 :]
                for draft, token in zip(drafts_made, sampled, strict=False):
                    rate.observe(draft == token)
                if not drafts_made:
                    rate.value += (FIRST_MODEL_RATE - rate.value) / 100
        self._proposer.observe(forward)

    def _offer(
        self, sequence: Sequence, proposer_cost: float
    ) -> tuple[list[Candidate], NgramProposer | None]:
        """A sequence's candidates, from whichever proposer promises more."""
        if sequence not in self._histories:
            self._histories[sequence] = _History(NgramProposer(sequence.tokens))
        history = self._histories[sequence]
        history.ngram.follow(sequence.tokens)
        most = min(self._max_drafts, sequence.job.max_tokens - sequence.generated - 1)
        chances, rate = history.ngram.chances(most), history.model_rate.value
        if self._proposer and rate - proposer_cost > max(chances, default=0):
            return [Candidate(rate**count, count) for count in range(1, most + 1)], None
        return [Candidate(chance) for chance in chances], history.ngram
