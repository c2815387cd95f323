"""Continuous batching: which tokens of which sequences the next step computes. No tensors.

Callers take turns at prefill, and one with fewer sequences running may take the place of another's.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from colab_llm.engine.block_manager import PagePool
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.blocks import FLAT_TOKENS, PAGE, pages_for

CROWD = 8  # a caller with more sequences than this slows a step down for the others
CONTEXT_PER_TOKEN = 128  # attending to this many cached tokens costs about what a new one does


class Work(NamedTuple):
    sequence: Sequence
    length: int  # how many of its next tokens to compute


@dataclass
class _Line:
    """One caller's sequences."""

    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    running: dict[int, Sequence] = field(default_factory=dict)  # oldest first
    last_turn: int = 0


class Scheduler:
    """Every sequence must fit the pool alone. The oldest is then sure to finish."""

    def __init__(
        self,
        pages: int,
        chunk: int,
        most_running: int = FLAT_TOKENS,
        rewinds: bool = True,
        long_after: int | None = None,
    ) -> None:
        """`rewinds`: the pages hold all of the model's state, so any prefix can be taken up.

        A sequence that grows past `long_after` tokens is computed again, as longrope needs.
        """
        self._long_after = long_after or sys.maxsize
        self.pool = PagePool(pages)
        self.chunk, self.rewinds = chunk, rewinds
        self.running: dict[int, Sequence] = {}  # oldest first
        self._sequences: dict[int, Sequence] = {}
        self._lines: dict[str, _Line] = {}
        self._slots = list(reversed(range(most_running)))  # the free ones
        self._turns = count(1)
        self._crowds_sat_out = False
        self.preemptions = 0

    @property
    def load(self) -> int:
        """How many sequences are running or waiting."""
        return len(self._sequences)

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self._sequences[sequence.id] = sequence
        if self._outgrew(sequence):
            sequence.turn_long()
        waiting = self._lines.setdefault(sequence.job.caller, _Line()).waiting
        waiting[sequence.id] = sequence
        waiting.move_to_end(sequence.id, last=not first)

    def remove(self, number: int) -> None:
        """A job may finish while its cancellation is on the way, so an unknown one is no error."""
        if sequence := self._sequences.pop(number, None):
            line = self._lines[sequence.job.caller]
            if not line.waiting.pop(number, None):
                self._stop(sequence)
            if not (line.waiting or line.running):
                del self._lines[sequence.job.caller]

    def schedule(self) -> list[Work]:
        """A token for each decoding sequence, then up to one chunk of prompt tokens."""
        self._make_room()
        prompts = {w.sequence.id: w for w in self._prompts() if w.length}
        prompts = {number: work for number, work in prompts.items() if number in self.running}
        batch = [Work(s, 1) for n, s in self.running.items() if s.pending == 1 and n not in prompts]
        batch += prompts.values()
        # A crowd waits while another caller's prompt is read, but never for two steps running.
        self._crowds_sat_out = not self._crowds_sat_out and any(
            not self._in_crowd(work) for work in prompts.values()
        )
        return [w for w in batch if not self._in_crowd(w)] if self._crowds_sat_out else batch

    def reserve(self, sequence: Sequence, more: int) -> int:
        """Pages for up to `more` tokens past the sequence's last, if free. Returns how many fit."""
        if not sequence.long:
            more = min(more, self._long_after - len(sequence.tokens))
        missing = pages_for(len(sequence.tokens) + more) - len(sequence.pages)
        if missing > 0:
            sequence.pages.extend(self.pool.take(missing) or ())
        return min(more, len(sequence.pages) * PAGE - len(sequence.tokens))

    def advance(self, work: Work) -> None:
        """Record that `work` has been computed."""
        sequence, before = work.sequence, work.sequence.computed
        sequence.computed += work.length
        if self.rewinds:
            for index in range(before // PAGE, sequence.computed // PAGE):
                self.pool.publish(sequence.pages[index], sequence.page_name(index))

    def _outgrew(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self._long_after and not sequence.long

    def _in_crowd(self, work: Work) -> bool:
        line = self._lines[work.sequence.job.caller]
        return len(line.running) + len(line.waiting) > CROWD

    def _prompts(self) -> Iterator[Work]:
        budget, admits_below = self.chunk, len(self.running) + 1
        for line in sorted(self._lines.values(), key=lambda line: line.last_turn):
            begun = deque(s for s in line.running.values() if s.pending > 1)
            if not (budget and (begun or line.waiting)):
                continue
            share = min(budget, self._allowance(line))
            admits = len(line.running) < admits_below
            if admits and begun and begun[0].pending > share:
                begun.extendleft(list(self._overtakers(line, share // 2)))
            while share and (begun or (admits and line.waiting)):
                sequence = begun.popleft() if begun else next(iter(line.waiting.values()))
                if sequence.id in line.waiting and not self._admit_fairly(sequence):
                    admits_below = len(line.running)  # what comes free is kept for it
                    break
                length = min(sequence.pending, share)
                share, budget, line.last_turn = share - length, budget - length, next(self._turns)
                yield Work(sequence, length)

    def _allowance(self, line: _Line) -> int:
        """A caller's own decoding comes out of its chunk, so that no step is much longer."""
        contexts = [s.computed for s in line.running.values() if s.decodes]
        cost = len(contexts) + sum(contexts) // CONTEXT_PER_TOKEN
        return max(self.chunk // 4, self.chunk - cost)

    def _overtakers(self, line: _Line, room: int) -> Iterator[Sequence]:
        """Short prompts need not wait out a long one."""
        for sequence in list(islice(line.waiting.values(), len(self._slots))):
            if self._admit(sequence, most_pending=room):
                room -= sequence.pending
                yield sequence

    def _admit_fairly(self, sequence: Sequence) -> bool:
        own = self._lines[sequence.job.caller].running
        while not self._admit(sequence, len(sequence.tokens)):
            if max(len(line.running) for line in self._lines.values()) < len(own) + 2:
                return False
            self._preempt()
        return True

    def _admit(self, sequence: Sequence, most_pending: int) -> bool:
        if not self._slots:
            return False
        skippable = sequence.skippable // PAGE if self.rewinds else 0
        shared = self.pool.find(map(sequence.page_name, range(skippable)))
        if len(sequence.tokens) - len(shared) * PAGE > most_pending:
            return False
        pages = self.pool.take(pages_for(len(sequence.tokens)) - len(shared), shared)
        if pages is None:
            return False
        sequence.pages.extend(pages)
        sequence.slot, sequence.computed = self._slots.pop(), len(shared) * PAGE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        line = self._lines[sequence.job.caller]
        self.running[sequence.id] = line.running[sequence.id] = line.waiting.pop(sequence.id)
        return True

    def _make_room(self) -> None:
        """Give a page to each sequence that has filled its last."""
        for number, sequence in list(self.running.items()):
            if number in self.running and self._outgrew(sequence):
                self._send_back(sequence)
            while number in self.running and len(sequence.tokens) > len(sequence.pages) * PAGE:
                if page := self.pool.take(1):
                    sequence.pages.extend(page)
                else:
                    self._preempt()

    def _preempt(self) -> None:
        """The newest sequence of the caller with the most goes back to the head of its line."""
        sequence = max(
            reversed(self.running.values()), key=lambda s: len(self._lines[s.job.caller].running)
        )
        self._send_back(sequence)
        self.preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.add(sequence, first=True)

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence.id], self._lines[sequence.job.caller].running[sequence.id]
        self._slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        del sequence.pages[:]
