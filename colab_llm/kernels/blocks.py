"""What the kernels and the tensor-free scheduler must agree on."""

from collections.abc import Sequence
from typing import NamedTuple

BLOCK_SIZE = 16  # tokens in a block of the KV cache
NULL_BLOCK = 0  # never given to a sequence: padding and self-tests write here
MAX_SEQUENCES = 64  # that run at once
MAX_GRAPH_TOKENS = 64  # in the largest CUDA graph


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int  # of the first
    blocks: Sequence[int]  # the sequence's block table, from position 0
    slot: int = 0  # no other running sequence has it. State kept here starts afresh at position 0
    long: bool = False  # the sequence is past the length where longrope changes its factors


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
