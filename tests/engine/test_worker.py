"""What the engine's loop does between steps."""

import torch

from colab_llm.engine.block_manager import BlockPool
from colab_llm.engine.messages import Output
from colab_llm.engine.worker.outbox import Outbox
from colab_llm.engine.worker.paging import CachePager
from colab_llm.model.base import Cache


def sent_by_steps_of(milliseconds, tokens):
    sent, now = [], [1.0]
    outbox = Outbox(sent.append, lambda: now[0])
    for token in range(tokens):
        now[0] += milliseconds / 1000
        outbox.add([Output(7, token, finish="length" if token == tokens - 1 else None)])
    return [[output.token for output in message] for message in sent]


def test_fast_steps_share_messages_but_the_first_and_last_token_do_not_wait():
    assert sent_by_steps_of(3, 11) == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


def test_slow_steps_are_sent_at_once():
    assert sent_by_steps_of(25, 3) == [[0], [1], [2]]


def test_only_blocks_that_were_never_used_are_paged_in():
    pool, layers = BlockPool(100), [torch.ones(100, 4), torch.ones(100, 4)]
    pager = CachePager(Cache(layers), pool)
    pool.release(pool.allocate(10))  # which the prefix cache may still hold
    assert [pager.page_in() for _ in range(3)] == [True, True, False]
    assert layers[0][:, 0].tolist() == layers[1][:, 0].tolist() == [1] * 11 + [0] * 64 + [1] * 25
    layers[0][pool.allocate(90)] = 2
    while pager.page_in():
        pass
    assert layers[0][:, 0].tolist() == [1] + [2] * 90 + [0] * 9
