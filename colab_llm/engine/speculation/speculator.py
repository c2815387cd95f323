"""Chooses a step's guesses: for which sequences, how many, and from which source."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from weakref import WeakKeyDictionary

from colab_llm.engine.scheduler import Scheduler, Work
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.acceptance import Odds
from colab_llm.engine.speculation.cost_model import Guess, Pace
from colab_llm.engine.speculation.draft_model import Draft
from colab_llm.engine.speculation.ngram import Lookup
from colab_llm.kernels.blocks import FLAT_TOKENS, PAGE

MOST_GUESSES = 15  # for one sequence
MOST_SEQUENCES = 16  # with more, a step has no idle arithmetic for guesses to use
CALM_STEPS = 8
DRAFT_CHANCE = 0.7  # at first, and after a while without a try


@dataclass
class _Trail:
    lookup: Lookup | None = None
    draft_odds: Odds = field(default_factory=lambda: Odds(DRAFT_CHANCE))
    drafted: list[int] = field(default_factory=list)  # this step's guesses, if the draft made them
    read: int = 0  # tokens in the draft model's cache


class Guesser:
    def __init__(self, scheduler: Scheduler, draft: Draft | None) -> None:
        self._scheduler, self._draft, self._pace = scheduler, draft, Pace()
        self._trails: WeakKeyDictionary[Sequence, _Trail] = WeakKeyDictionary()
        self._began = 0.0  # the step, if it is one to learn costs from
        self._guessed = 0  # in that step
        self._calm_steps = 0

    @property
    def calm(self) -> bool:
        """No guess has been worth making lately, so little is lost if the next step has none."""
        return self._calm_steps >= CALM_STEPS

    def consider(self, batch: list[Work]) -> dict[Sequence, tuple[int, Lookup | None]]:
        """As a step begins: how many guesses would pay, and their source."""
        self._began, self._guessed = 0.0, 0
        if not all(work.sequence.decodes for work in batch):
            return {}
        self._calm_steps += 1
        if len(batch) > MOST_SEQUENCES:
            return {}
        self._began = perf_counter()
        sequences = [w.sequence for w in batch if not w.sequence.job.dola_layers]
        draft_cost = self._pace.draft_cost(len(batch))
        offers = {sequence: self._offer(sequence, draft_cost) for sequence in sequences}
        ranked = [(guess, s) for s, (guesses, _) in offers.items() for guess in guesses]
        ranked = sorted(ranked, key=lambda each: -each[0].chance)[: FLAT_TOKENS - len(batch)]
        if taken := self._pace.worthwhile(len(batch), [guess for guess, _ in ranked]):
            self._calm_steps = 0
        wanted = Counter(sequence for _, sequence in ranked[:taken])
        return {sequence: (count, offers[sequence][1]) for sequence, count in wanted.items()}

    def propose(self, batch: list[Work]) -> dict[Sequence, list[int]]:
        """Guesses that have pages and that a grammar allows. None while a prompt is being read."""
        guesses, for_draft = {}, []
        for sequence, (wanted, lookup) in self.consider(batch).items():
            count = self._scheduler.reserve(sequence, wanted)
            if lookup:
                guesses[sequence] = lookup.guesses(count)
            elif count:
                for_draft.append((sequence, self._trails[sequence].read, count))
        if self._draft and for_draft:
            began = perf_counter()
            for (sequence, _, _), made in zip(for_draft, self._draft.guess(for_draft), strict=True):
                guesses[sequence] = self._trails[sequence].drafted = made
            drafting = perf_counter() - began
            self._pace.timed_draft(drafting / max(count for _, _, count in for_draft))
            self._began += drafting
        for sequence, tokens in guesses.items():
            if sequence.matcher:
                guesses[sequence] = tokens[: sequence.matcher.validate_tokens(tokens)]
        self._guessed = sum(map(len, guesses.values()))
        return guesses

    def review(self, starts: dict[Sequence, int]) -> None:
        """After the step, whose chunks began at `starts`, and before any sequence is removed."""
        if self._began:
            self._pace.timed(len(starts), self._guessed, perf_counter() - self._began)
        if self._draft:
            unread = []
            for sequence, start in starts.items():
                trail = self._review_draft(sequence, start)
                if trail.read // PAGE < sequence.computed // PAGE:  # a full page may get shared
                    unread.append(sequence.chunk(trail.read, sequence.computed))
                    trail.read = sequence.computed
            if unread:
                self._draft.read(unread)

    def _review_draft(self, sequence: Sequence, start: int) -> _Trail:
        trail = self._trails.setdefault(sequence, _Trail())
        if not start - start % PAGE <= trail.read <= start:  # it is new here, or was preempted
            trail.read = start
        for guess, token in zip(trail.drafted, sequence.tokens[start + 1 :], strict=False):
            trail.draft_odds.learn(guess == token)
        if trail.drafted:
            trail.read, trail.drafted = min(sequence.computed, start + len(trail.drafted)), []
        else:
            trail.draft_odds.chance += (DRAFT_CHANCE - trail.draft_odds.chance) / 100
        return trail

    def _offer(self, sequence: Sequence, draft_cost: float) -> tuple[list[Guess], Lookup | None]:
        """A sequence's guesses, and their lookup, or None for the draft's."""
        trail = self._trails.setdefault(sequence, _Trail())
        trail.lookup = trail.lookup or Lookup(sequence.tokens)
        trail.lookup.follow(sequence.tokens)
        most = min(MOST_GUESSES, sequence.job.max_tokens - sequence.generated - 1)
        chances, rival = trail.lookup.chances(most), trail.draft_odds.chance
        if self._draft and rival - draft_cost > max(chances, default=0):
            trail.read = min(trail.read, sequence.computed)
            return [Guess(rival**count, count) for count in range(1, most + 1)], None
        return [Guess(chance) for chance in chances], trail.lookup
