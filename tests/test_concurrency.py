"""Keys take turns at what they share."""

import asyncio
import threading

from hypothesis import given
from hypothesis import strategies as st

from colab_llm.concurrency import CALLER, FairSemaphore, on_thread


def order_of_service(keys, places=1, per_key=1, cancelled=()):
    served, inside = [], []

    async def use(semaphore, number, key):
        async with semaphore.turn(key):
            inside.append(key)
            assert len(inside) <= places and inside.count(key) <= per_key
            try:
                await asyncio.sleep(0)
                served.append(number)
            finally:
                inside.remove(key)

    async def everyone():
        semaphore = FairSemaphore(places, per_key)
        tasks = [asyncio.create_task(use(semaphore, *each)) for each in enumerate(keys)]
        for number in cancelled:
            await asyncio.sleep(0)
            tasks[number % len(tasks)].cancel()
        ends = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)
        assert not any(isinstance(end, AssertionError) for end in ends)

    asyncio.run(everyone())
    return served


def test_keys_are_served_round_robin_and_each_in_its_own_order():
    keys = "aaaabbc"
    assert order_of_service(keys) == [0, 4, 6, 1, 5, 2, 3]


@given(
    st.text("abc", min_size=1, max_size=12),
    st.integers(1, 3),
    st.integers(1, 2),
    st.lists(st.integers(0, 11), max_size=4),
)
def test_no_limit_is_passed_and_no_cancellation_loses_a_place(keys, places, per_key, cancelled):
    served = order_of_service(keys, places, per_key, cancelled)
    assert set(served) >= set(range(len(keys))) - {number % len(keys) for number in cancelled}


def test_one_keys_slow_work_leaves_threads_for_another_even_if_it_is_cancelled():
    may_end, begun = threading.Event(), []

    def slow():
        begun.append(True)
        may_end.wait(60)

    async def as_key(key, work):
        CALLER.set(key)
        return await on_thread(work)

    async def scenario():
        heavy = [asyncio.create_task(as_key("ana", slow)) for _ in range(100)]
        try:
            for task in heavy[:10]:
                await asyncio.sleep(0)
                task.cancel()
            assert await as_key("bo", lambda: "done") == "done"
            assert len(begun) <= 1 and not may_end.is_set()
        finally:
            may_end.set()
            await asyncio.wait(heavy)

    asyncio.run(scenario())
