"""The scheduler against a model of the cache, in which a slot holds the prefix that wrote it."""

import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from colab_llm.engine.block_manager import BlockManager
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.blocks import CacheSize
from tests.local_engine import job

BLOCKS, CHUNK, MOST = 9, 24, 4


def scheduler_of(blocks, *rest, **options):
    return Scheduler(BlockManager(CacheSize(blocks, slots=64)), *rest, **options)


def test_a_long_prompt_comes_in_chunks_between_the_others_tokens():
    scheduler = scheduler_of(100, CHUNK)
    short, long = Sequence(job(0, [1])), Sequence(job(1, [2] * 60))
    scheduler.add(short)
    scheduler.add(long)
    steps = []
    for _ in range(3):
        steps.append([(work.sequence.job.id, work.length) for work in scheduler.schedule()])
        short.computed, long.computed = len(short.tokens), long.computed + steps[-1][1][1]
        short.tokens.append(1)
    assert steps == [[(0, 1), (1, 23)], [(0, 1), (1, 23)], [(0, 1), (1, 14)]]


def test_a_short_prompt_does_not_wait_out_a_long_one_but_its_twin_does():
    scheduler = scheduler_of(100, CHUNK)
    for number, prompt in enumerate([[2] * 200, [2] * 200, [3] * 5]):
        scheduler.add(Sequence(job(number, prompt)))
    scheduler.advance(*scheduler.schedule())
    assert [(w.sequence.job.id, w.length) for w in scheduler.schedule()] == [(2, 5), (0, 19)]


def play(scheduler):
    batch = scheduler.schedule()
    for work in batch:
        scheduler.advance(work)
        if not work.sequence.pending:
            work.sequence.tokens.append(1)
    return [(work.sequence.job.caller, work.length) for work in batch]


@pytest.mark.parametrize("blocks", [1000, 60], ids=["no free slot", "no free block"])
@pytest.mark.parametrize("prompt", [3, 40, 300])
def test_a_second_caller_has_the_next_step_while_the_first_has_100_queued(blocks, prompt):
    scheduler = scheduler_of(blocks, CHUNK, max_running=16)
    for number in range(100):
        scheduler.add(Sequence(job(number, [number] * prompt, 500, caller="ana")))
    for _ in range(30):
        play(scheduler)
    scheduler.add(Sequence(job(100, [5] * 20, caller="bo")))
    assert play(scheduler) == [("bo", 20)]
    assert {caller for caller, _ in play(scheduler)} == {"ana", "bo"}


def test_two_callers_with_long_queues_end_up_with_half_the_places_each():
    scheduler = scheduler_of(1000, CHUNK, max_running=8)
    for number in range(60):
        scheduler.add(
            Sequence(job(number, [number] * 9, 500, caller="ana" if number < 30 else "bo"))
        )
        play(scheduler)
    assert sorted(play(scheduler)) == [("ana", 1)] * 4 + [("bo", 1)] * 4


def test_a_prefix_is_cached_for_its_own_caller_alone():
    scheduler, cached = scheduler_of(100, 100), []
    for caller in ("ana", "bo", "ana", "bo"):
        scheduler.add(sequence := Sequence(job(0, [3] * 40, caller=caller)))
        play(scheduler)
        scheduler.remove(0)
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 32, 32]


def blocked_by_a_stream(waiting=4200):
    """Ana decodes in over half of the cache, and Bo's prompt needs as much."""
    scheduler = scheduler_of(513, 8192)
    scheduler.add(Sequence(job(0, [1] * 4200, 500, caller="ana")))
    play(scheduler)
    scheduler.add(Sequence(job(1, [2] * waiting, 500, caller="bo")))
    assert play(scheduler) == [("ana", 1)]
    return scheduler


@pytest.mark.parametrize("caller", ["ana", "bo", "cy"])
def test_a_short_prompt_passes_one_that_waits_for_blocks(caller):
    scheduler = blocked_by_a_stream()
    scheduler.add(Sequence(job(2, [3] * 5, caller=caller)))
    assert play(scheduler) == [("ana", 1), (caller, 5)]


def test_those_that_passed_a_waiting_prompt_cannot_starve_it():
    scheduler = blocked_by_a_stream()
    scheduler.add(Sequence(job(2, [3] * 3900, 500, caller="cy")))
    assert play(scheduler) == [("ana", 1), ("cy", 3900)]
    scheduler.add(Sequence(job(3, [4] * 3900, 500, caller="di")))
    scheduler.remove(0)
    for _ in range(2):
        play(scheduler)
    assert 1 in scheduler.running


def test_a_waiting_prompt_preempts_those_that_passed_it_once_that_makes_room():
    scheduler = blocked_by_a_stream(waiting=5000)
    scheduler.add(Sequence(job(2, [3] * 3950, 500, caller="cy")))
    play(scheduler)
    scheduler.remove(0)
    assert play(scheduler) == [("bo", 5000)] and scheduler.preemptions == 1


def test_the_waiting_choices_of_a_request_hold_no_copy_of_its_prompt():
    scheduler, prompt = scheduler_of(2100, CHUNK), tuple(range(32_000))
    tracemalloc.start()
    for number in range(1024):
        scheduler.add(Sequence(job(number, prompt)))
    play(scheduler)
    grown = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grown < 20e6  # 1,024 copies would take 131 MB


def test_the_scheduler_imports_no_torch():
    code = "import sys, colab_llm.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def written_by(sequence, at):
    return sequence.job.caller, len(sequence.tokens) > 90, sequence.tokens[: at + 1]


class Serving(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler, self.slots, self.jobs = (
            scheduler_of(BLOCKS, CHUNK, MOST, long_after=90),
            {},
            0,
        )

    @rule(
        common=st.integers(0, 50),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=20),
        answer=st.integers(1, 58),
        caller=st.sampled_from("aabc"),
    )
    def submit(self, common, own, answer, caller):
        self.scheduler.add(Sequence(job(self.jobs, [7] * common + own, answer, caller=caller)))
        self.jobs += 1

    @rule(number=st.integers(0, 12))
    def cancel(self, number):
        self.scheduler.remove(number)

    @precondition(lambda self: not self.scheduler.idle)
    @rule(count=st.integers(1, 20))
    def steps(self, count):
        while count and not self.scheduler.idle:
            self.step()
            count -= 1

    def step(self):
        batch = self.scheduler.schedule()
        assert 0 < len(batch) <= MOST
        assert sum(work.length for work in batch if work.length > 1) <= CHUNK
        assert len({work.sequence.slot for work in batch}) == len(batch)
        for sequence, length in batch:
            if sequence.is_decoding and sequence.generated % 5 == 0:  # wrong drafts
                room = min(9, sequence.job.max_tokens - sequence.generated - 1)
                for more in range(self.scheduler.reserve(sequence, room)):
                    at = len(sequence.tokens) + more
                    self.slots[sequence.blocks[at // 16], at % 16] = None
            for at in range(sequence.computed, sequence.computed + length):
                self.slots[sequence.blocks[at // 16], at % 16] = written_by(sequence, at)
        for work in batch:
            sequence = work.sequence
            self.scheduler.advance(work)
            for at in range(sequence.computed):
                assert self.slots[sequence.blocks[at // 16], at % 16] == written_by(sequence, at)
            if not sequence.pending:
                sequence.tokens.append(7)
                if sequence.generated == sequence.job.max_tokens:
                    self.scheduler.remove(sequence.job.id)

    @invariant()
    def each_block_but_the_scratch_one_is_free_or_held(self):
        held = {block for sequence in self.scheduler.running.values() for block in sequence.blocks}
        assert 0 not in held and len(held) + self.scheduler.pool.free == BLOCKS - 1

    def teardown(self):
        self.steps(5000)
        assert self.scheduler.idle and self.scheduler.pool.free == BLOCKS - 1


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=40, stateful_step_count=30)
