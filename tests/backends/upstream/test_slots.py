"""Several upstreams and several callers: who waits, and where a request goes."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colab_llm.backends.upstream import fleet, identify, slots
from colab_llm.backends.upstream.peer import Peer
from colab_llm.backends.upstream.slots import SlotScheduler
from colab_llm.errors import EngineError, NotReadyError
from colab_llm.generation import Request, Text
from tests.backends.upstream.stand_in import (
    CUT,
    GREETING,
    HOLD,
    LONG,
    StandIn,
    before,
    delta,
    said,
    text,
    until,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _no_grace_runs_out(monkeypatch):
    monkeypatch.setattr(slots, "SPARE_SECONDS", 3600)
    monkeypatch.setattr(slots, "DOUBT_SECONDS", 3600)


def flood(backend, count, caller="heavy", padding=""):
    requests = (Request(said(f"{caller} {n}{padding}"), caller=caller) for n in range(count))
    return [asyncio.create_task(text(backend, request)) for request in requests]


def callers(server):
    return Counter(body["messages"][0]["content"].split()[0] for body in server.open.values())


async def test_behind_100_long_requests_another_key_starts_at_once():
    async with before(server := StandIn(), upstream_slots=4) as backend:
        server.script = LONG
        heavy = flood(backend, 100)
        await until(lambda: len(server.open) == 3)
        stream = await backend.generate(Request(said("light"), caller="light"))
        assert await anext(stream) == Text(0, "Hi")
        assert callers(server) == {"heavy": 3, "light": 1}
        await stream.aclose()
        server.released.set()
        assert await asyncio.gather(*heavy) == ["Hi"] * 100


async def test_two_heavy_keys_come_to_equal_shares_and_leave_a_slot():
    async with before(server := StandIn(), upstream_slots=7) as backend:
        server.script = LONG
        first = flood(backend, 30, "first")
        await until(lambda: len(server.open) == 6)
        second = flood(backend, 30, "second")
        await until(lambda: len(server.open) == 7)
        for task in first[:6]:
            task.cancel()
        await until(lambda: callers(server) == {"first": 3, "second": 3})
        server.released.set()
        await asyncio.gather(*first[6:], *second)


async def test_a_few_requests_may_fill_every_slot(monkeypatch):
    monkeypatch.setattr(slots, "SPARE_SECONDS", 0.01)
    async with before(server := StandIn(), upstream_slots=8) as backend:
        server.script = LONG
        few = flood(backend, 8)
        await until(lambda: len(server.open) == 8)
        server.released.set()
        await asyncio.gather(*few)


async def test_a_keys_long_prompts_are_read_one_after_another():
    async with before(server := StandIn()) as backend:
        server.script = [HOLD, *GREETING]
        tasks = flood(backend, 5, padding="." * 9000) + flood(backend, 1, "light")
        await until(lambda: callers(server)["light"] and callers(server)["heavy"])
        assert callers(server) == {"heavy": 1, "light": 1}
        server.released.set()
        await asyncio.gather(*tasks)


async def test_new_requests_go_to_the_least_busy_and_a_conversation_stays_where_it_is():
    async with before(a := StandIn(), b := StandIn()) as backend:
        await text(backend, Request(said("mine")))
        home, other = (a, b) if a.bodies else (b, a)
        a.script = b.script = LONG
        tasks = flood(backend, 6)
        await until(lambda: len(a.open) == len(b.open) == 3)
        for rounds in range(1, 4):
            request = Request(said("mine", *["Hi", "more"] * rounds))
            tasks.append(asyncio.create_task(text(backend, request)))
        await until(lambda: len(a.open) + len(b.open) == 9)
        assert (len(home.open), len(other.open)) == (6, 3)
        a.released.set()
        b.released.set()
        await asyncio.gather(*tasks)


@pytest.mark.parametrize("fault", [(500, "no"), (429, "no"), [CUT], [delta(role="assistant"), CUT]])
async def test_a_failure_before_the_first_token_is_not_seen_and_that_server_is_avoided(fault):
    async with before(bad := StandIn(), StandIn()) as backend:
        bad.script = fault
        assert [await text(backend, Request(said(str(n)))) for n in range(4)] == ["Hi you"] * 4
    assert len(bad.bodies) == 1


async def test_a_server_that_dies_fails_its_own_streams_and_is_taken_back():
    async with before(a := StandIn(), b := StandIn(), upstream_slots=3) as backend:
        a.script = b.script = LONG
        streams = [await backend.generate(Request(said(str(n)))) for n in range(4)]
        for stream in streams:
            await anext(stream)
        a.die()
        await until(lambda: f"{a.url}/v1 is not answering." in backend.status.notes)
        waiting = flood(backend, 9)
        b.released.set()
        ends = await asyncio.gather(*map(anext, streams), return_exceptions=True)
        assert Counter(isinstance(end, EngineError) for end in ends) == {True: 2, False: 2}
        assert await asyncio.gather(*waiting) == ["Hi"] * 9

        b.die()
        with pytest.raises((EngineError, NotReadyError)):
            await text(backend, Request(said("a")))
        await until(lambda: backend.status.stage == "starting")
        a.script = GREETING
        await a.start()
        await until(lambda: backend.status.stage == "ready")
        assert await text(backend, Request(said("a"))) == "Hi you"


async def test_a_server_that_hangs_does_not_hold_its_streams_for_ever(monkeypatch):
    async with before(server := StandIn()) as backend:
        server.script = LONG
        await anext(stream := await backend.generate(Request(said("a"))))
        monkeypatch.setattr(identify, "PROBE_SECONDS", 0.05)
        monkeypatch.setattr(fleet, "HUNG_SECONDS", 0.1)
        server.is_hung = True
        with pytest.raises(EngineError):
            await asyncio.wait_for(anext(stream), 120)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("aabbc-+x"), st.integers(0, 30)), max_size=60))
def test_no_server_is_overfilled_and_no_slot_is_lost(steps):
    async def play():
        turns, peers, held, tasks = (
            SlotScheduler(),
            [Peer(None, "m", slots=n) for n in (1, 3)],
            [],
            [],
        )

        async def ask(caller, number):
            async with turns.turn(Request(str(number), caller=caller), ()) as turn:
                held.append(peer := turn.granted.result())
                try:
                    assert held.count(peer) <= peer.slots
                    await asyncio.Future()
                finally:
                    held.remove(peer)

        for peer in peers:
            turns.add(peer)
        for step, number in steps:
            if step == "x" and tasks:
                tasks[number % len(tasks)].cancel()
            elif step == "-" and turns.peers:
                turns.remove(turns.peers[0])
            elif step == "+":
                turns.add(Peer(None, "m", slots=2))
            elif step in "abc":
                tasks.append(asyncio.create_task(ask(step, number)))
            if number % 2:
                await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(end, asyncio.CancelledError | NotReadyError) for end in ends)
        slots = sum(peer.slots for peer in turns.peers)
        tasks = [asyncio.create_task(ask(str(n), n)) for n in range(slots)]
        await until(lambda: len(held) == slots)

    asyncio.run(play())
