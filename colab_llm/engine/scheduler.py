"""Continuous batching: which tokens of which sequences the next step computes. No tensors.

Prefill is round-robin across API keys. When slots or KV blocks run out, the busiest key's newest
sequence is preempted. A sequence that cannot be admitted holds nobody up: later ones are
backfilled past it, and are preempted for it as soon as that makes enough room.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from colab_llm.engine.block_manager import BlockManager
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.blocks import BLOCK_SIZE, MAX_SEQUENCES, Chunk

HEAVY_USER = 8  # a key with more sequences than this slows a step down for the others
CONTEXT_PER_TOKEN = 128  # attending to this many cached tokens costs about what a new one does


class Scheduled(NamedTuple):
    sequence: Sequence
    length: int  # how many of its next tokens to compute


@dataclass
class _KeyQueue:
    """One key's sequences."""

    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    running: dict[int, Sequence] = field(default_factory=dict)  # oldest first
    last_turn: int = 0

    @property
    def is_heavy(self) -> bool:
        return len(self.running) + len(self.waiting) > HEAVY_USER


class Scheduler:
    """Every sequence must fit the pool alone. The oldest is then sure to finish."""

    def __init__(
        self,
        blocks: BlockManager,
        chunk: int,
        max_running: int = MAX_SEQUENCES,
        long_after: int | None = None,
    ) -> None:
        """A sequence that grows past `long_after` tokens is computed again, as longrope needs."""
        self.blocks, self.pool, self.chunk = blocks, blocks.pool, chunk
        self._max_running, self._long_after = max_running, long_after or sys.maxsize
        self.running: dict[int, Sequence] = {}  # oldest first
        self.preemptions = 0
        self._sequences: dict[int, Sequence] = {}
        self._queues: dict[str, _KeyQueue] = {}
        self._clock = count(1)
        self._admitted_at: dict[int, int] = {}  # of running sequences
        self._blocked_at: dict[int, int] = {}  # of waiting ones: when each first did not fit
        self._deferred_last_step = False

    @property
    def load(self) -> int:
        """How many sequences are running or waiting."""
        return len(self._sequences)

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self._sequences[sequence.id] = sequence
        waiting = self._queues.setdefault(sequence.job.caller, _KeyQueue()).waiting
        waiting[sequence.id] = sequence
        waiting.move_to_end(sequence.id, last=not first)

    def remove(self, number: int) -> None:
        """A job may finish while its cancellation is on the way, so an unknown one is no error."""
        if sequence := self._sequences.pop(number, None):
            queue = self._queue_of(sequence)
            self._blocked_at.pop(number, None)
            if not queue.waiting.pop(number, None):
                self._stop(sequence)
            if not (queue.waiting or queue.running):
                del self._queues[sequence.job.caller]

    def schedule(self) -> list[Scheduled]:
        """A token for each decoding sequence, then up to one chunk of prefill."""
        self._grow_block_tables()
        prefills = {each.sequence.id: each for each in self._prefills() if each.length}
        prefills = {number: each for number, each in prefills.items() if number in self.running}
        decodes = [s for n, s in self.running.items() if s.pending == 1 and n not in prefills]
        batch = [*(Scheduled(sequence, 1) for sequence in decodes), *prefills.values()]
        light_user_is_prefilling = not all(map(self._is_heavy, prefills.values()))
        defer_heavy_users = light_user_is_prefilling and not self._deferred_last_step
        self._deferred_last_step = defer_heavy_users
        return [each for each in batch if not self._is_heavy(each)] if defer_heavy_users else batch

    def reserve(self, sequence: Sequence, more: int) -> int:
        """Blocks for up to `more` tokens past the sequence's last, if free. Returns how many."""
        if not sequence.long:
            more = min(more, self._long_after - len(sequence.tokens))
        return self.blocks.grow(sequence, len(sequence.tokens) + more) - len(sequence.tokens)

    def launch(self, sequence: Sequence, start: int, end: int, drafts: list[int]) -> Chunk:
        """The chunk of some scheduled tokens, which must now be computed."""
        self.blocks.before_forward(sequence, start)
        chunk = sequence.chunk(start, end, drafts)
        sequence.committed = end
        return chunk

    def advance(self, scheduled: Scheduled) -> None:
        """Record that the tokens have been computed."""
        sequence, since = scheduled.sequence, scheduled.sequence.computed
        sequence.computed += scheduled.length
        self.blocks.commit(sequence, since)

    @property
    def _vacancies(self) -> int:
        return self._max_running - len(self.running)

    def _queue_of(self, sequence: Sequence) -> _KeyQueue:
        return self._queues[sequence.job.caller]

    def _is_heavy(self, scheduled: Scheduled) -> bool:
        return self._queue_of(scheduled.sequence).is_heavy

    def _outgrew(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self._long_after and not sequence.long

    def _prefills(self) -> Iterator[Scheduled]:
        budget = self.chunk
        for queue in sorted(self._queues.values(), key=lambda queue: queue.last_turn):
            begun = deque(each for each in queue.running.values() if each.pending > 1)
            if not (budget and (begun or queue.waiting)):
                continue
            share = min(budget, self._allowance(queue))
            if begun and begun[0].pending > share:
                begun.extendleft(list(self._admit_short(queue, share // 2)))
            may_admit = True
            while share and (begun or (may_admit and queue.waiting)):
                sequence = begun.popleft() if begun else next(iter(queue.waiting.values()))
                if sequence.id in queue.waiting and not (may_admit and self._force_in(sequence)):
                    may_admit = False
                    begun.extend(self._admit_short(queue, share))
                    continue
                length = self._room_for(sequence, min(sequence.pending, share))
                spent = min(length, share)  # an image that cannot be split may be longer
                share, budget, queue.last_turn = share - spent, budget - spent, next(self._clock)
                yield Scheduled(sequence, length)

    def _allowance(self, queue: _KeyQueue) -> int:
        """A key's own decoding comes out of its chunk, so that no step is much longer."""
        contexts = [each.computed for each in queue.running.values() if each.is_decoding]
        cost = len(contexts) + sum(contexts) // CONTEXT_PER_TOKEN
        return max(self.chunk // 4, self.chunk - cost)

    def _admit_short(self, queue: _KeyQueue, room: int) -> Iterator[Sequence]:
        """Short prompts need not wait out a long one of the same key."""
        for sequence in list(islice(queue.waiting.values(), self._vacancies)):
            if self._admit(sequence, max_pending=room):
                room -= sequence.pending
                yield sequence

    def _force_in(self, sequence: Sequence) -> bool:
        """Admit it, preempting busier keys and whatever was backfilled past it."""
        own = self._queue_of(sequence).running
        while not self._admit(sequence, len(sequence.tokens)):
            if max(len(queue.running) for queue in self._queues.values()) >= len(own) + 2:
                self._preempt(self._victim())
            elif backfilled := self._backfilled_that_make_room(sequence):
                self._preempt(backfilled[-1])
            else:
                self._blocked_at.setdefault(sequence.id, next(self._clock))
                return False
        return True

    def _backfilled_that_make_room(self, sequence: Sequence) -> list[Sequence]:
        """Those admitted while it was blocked, or none if it would not fit even without them."""
        since = self._blocked_at.get(sequence.id, sys.maxsize)
        later = [each for number, each in self.running.items() if self._admitted_at[number] > since]
        if not (later and self._vacancies):  # slots are shared out by key alone
            return []
        earlier = [each for each in self.running.values() if each not in later]
        return later if self.blocks.would_fit(sequence, self.chunk, beside=earlier) else []

    def _admit(self, sequence: Sequence, max_pending: int) -> bool:
        if not self._vacancies:
            return False
        if self._outgrew(sequence):
            sequence.turn_long()
        prefix = self.blocks.cached_prefix(sequence)
        pending = len(sequence.tokens) - len(prefix.blocks) * BLOCK_SIZE
        if pending > max_pending or not self.blocks.admit(sequence, prefix, self.chunk):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        queue, number = self._queue_of(sequence), sequence.id
        self.running[number] = queue.running[number] = queue.waiting.pop(number)
        self._admitted_at[number] = next(self._clock)
        self._blocked_at.pop(number, None)
        return True

    def _grow_block_tables(self) -> None:
        """Give a block to each sequence that has filled its last."""
        for number, sequence in list(self.running.items()):
            if number in self.running and self._outgrew(sequence):
                self._requeue(sequence)
            while number in self.running and not self._room_for(sequence, 1):
                self._preempt(self._victim())

    def _room_for(self, sequence: Sequence, length: int) -> int:
        """How many of its next tokens a step can compute."""
        start = sequence.computed
        end = min([start + length, *(at for at in sequence.snapshot_at if at > start)])
        end = sequence.unsplit_end(end)
        room = self.blocks.grow(sequence, end)
        return whole - start if (whole := sequence.unsplit_end(room)) <= room else 0

    def _victim(self) -> Sequence:
        """The newest sequence of the key with the most."""
        return max(reversed(self.running.values()), key=lambda s: len(self._queue_of(s).running))

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.add(sequence, first=True)

    def _stop(self, sequence: Sequence) -> None:
        number = sequence.id
        del self.running[number], self._queue_of(sequence).running[number]
        del self._admitted_at[number]
        self.blocks.release(sequence)
