"""Sliding windows and recurrent state against a model of the cache, which holds what wrote it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colab_llm.engine.block_manager import BlockManager
from colab_llm.engine.scheduler import Scheduled, Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.blocks import MAX_RECURRENT_DRAFTS, STATE_RING, CacheSize
from tests.local_engine import job

WINDOW, CHUNK, WRONG = 40, 48, 99


class Device:
    """Does what the kernels do, and checks that each token reads what its own prefix wrote."""

    def __init__(self, size, window=WINDOW, is_recurrent=True, running=3):
        self.blocks = BlockManager(size, window, is_recurrent)
        self.scheduler = Scheduler(self.blocks, CHUNK, running)
        self.windowed, self.states, self.computed = {}, {}, 0

    def step(self, drafts=0, accepted=0):
        batch, chunks = self.scheduler.schedule(), []
        assert batch
        for sequence, length in batch:
            count = self.scheduler.reserve(sequence, drafts) if sequence.is_decoding else 0
            tokens = ([7] * accepted + [WRONG] * drafts)[:count]
            start = sequence.computed
            chunks.append(self.scheduler.launch(sequence, start, start + length, tokens))
        for source, target in self.blocks.slots.take_copies():
            taken_in, ring = self.states[source]
            self.states[target] = taken_in, dict(ring)
        for (sequence, _), chunk in zip(batch, chunks, strict=True):
            self.forward([*sequence.tokens[: chunk.position], *chunk.tokens], chunk)
        for (sequence, length), chunk in zip(batch, chunks, strict=True):
            self.scheduler.advance(Scheduled(sequence, length))
            if not sequence.pending:
                for _ in range(min(accepted, chunk.drafts)):
                    sequence.tokens.append(7)
                    self.scheduler.advance(Scheduled(sequence, 1))
                sequence.tokens.append(7)
                if sequence.generated >= sequence.job.max_tokens:
                    self.scheduler.remove(sequence.id)

    def forward(self, text, chunk):
        self.computed += len(chunk.tokens)
        table = chunk.window_blocks or chunk.blocks
        for at in range(chunk.position, len(text)):
            self.windowed[table[at // 16], at % 16] = text[: at + 1]
        for at in range(max(0, chunk.position + 1 - WINDOW), len(text)):
            assert table[at // 16] and self.windowed[table[at // 16], at % 16] == text[: at + 1]
        if self.blocks.is_recurrent:
            start = chunk.position - chunk.lag
            taken_in, ring = self.states[chunk.slot] if start else ([], {})
            assert taken_in == text[:start]
            for at in range(max(0, start - 3), chunk.position):
                assert ring[at % STATE_RING] == text[: at + 1]
            ring.update(
                {at % STATE_RING: text[: at + 1] for at in range(chunk.position, len(text))}
            )
            self.states[chunk.slot] = text[: len(text) - chunk.drafts], ring

    def answer(self, prompt, length=1):
        """How many tokens were computed for it."""
        self.scheduler.add(Sequence(job(0, prompt, length)))
        before = self.computed
        while not self.scheduler.idle:
            self.step()
        return self.computed - before


submissions = st.tuples(
    st.integers(0, 150), st.lists(st.integers(0, 1), min_size=1), st.integers(1, 50)
)
steps = st.tuples(st.integers(0, MAX_RECURRENT_DRAFTS), st.integers(0, MAX_RECURRENT_DRAFTS))


@settings(max_examples=60)
@given(st.lists(submissions | steps, max_size=40), st.booleans(), st.sampled_from([8, 12, 30]))
def test_each_token_reads_its_own_prefix_through_drafts_preemption_and_sharing(
    events, is_recurrent, window_blocks
):
    device = Device(CacheSize(24, window_blocks, slots=5), is_recurrent=is_recurrent)
    for number, event in enumerate(events):
        if len(event) == 3:
            common, own, length = event
            device.scheduler.add(Sequence(job(number, [7] * common + own[:20], length)))
        elif not device.scheduler.idle:
            device.step(*event)
    for _ in range(5000):
        if not device.scheduler.idle:
            device.step(3, 1)
    assert device.scheduler.idle and not (device.blocks.pool.held or device.blocks.window_pool.held)


def test_a_window_needs_few_blocks_however_long_the_context():
    assert Device(CacheSize(300, 8, 2), is_recurrent=False).answer(range(4000), 100) == 4099


@pytest.mark.parametrize("window_blocks", [0, 12])
def test_a_second_turn_is_computed_from_about_where_it_parts_from_the_first(window_blocks):
    device, first = Device(CacheSize(600, window_blocks, 8)), list(range(100, 4100))
    assert device.answer(first, 50) == 4049
    assert device.answer([*first, *[7] * 50, 1, 2, 3]) < 16 + 4
    assert device.answer([*first[:-4], 1, 2, 3]) < 16 + 8 + 3


def test_state_is_kept_where_prompts_have_been_seen_to_fork():
    device, system = Device(CacheSize(600, 0, 8), window=None), list(range(100, 1100))
    computed = [device.answer([*system, *[question] * 200]) for question in (1, 2, 3)]
    assert computed == [1200, 1200, 1200 - 992]
