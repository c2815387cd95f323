"""What the kernels and the tensor-free scheduler must agree on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_SIZE = 16  # tokens in a block of the KV cache
NULL_BLOCK = 0  # never given to a sequence: padding and self-tests write here
MAX_SEQUENCES = 64  # that run at once
MAX_GRAPH_TOKENS = 64  # in the largest CUDA graph
STATE_RING = 8  # tokens whose inputs a recurrent layer keeps
MAX_RECURRENT_DRAFTS = 5  # what that leaves beside the three that its convolution looks back at


class EncodedImage(NamedTuple):
    """An image of a prompt, after the vision tower."""

    digest: bytes
    positions: Sequence[int]  # of its placeholder tokens
    embeddings: "Tensor"  # [placeholders, 1 + layers that are added to, hidden size]
    grid: tuple[int, int] | None  # its rows and columns, where the rope has three axes
    rope_shift: int  # of the tokens after it
    both_ways: Literal["all", "windowed"] | None  # the layers in which its tokens see each other

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def end(self) -> int:
        return self.positions[-1] + 1


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int  # of the first
    blocks: Sequence[int]  # the sequence's block table, from position 0
    slot: int = 0  # no other running sequence has it. State kept here starts afresh at position 0
    long: bool = False  # the sequence is past the length where longrope changes its factors
    window_blocks: Sequence[int] = ()  # the table of layers with a sliding window, if it differs
    lag: int = 0  # tokens before `position` that the recurrent state has yet to take in
    drafts: int = 0  # its last tokens, which may be wrong: the recurrent state does not take them
    rope_shift: int = 0  # added to positions for the rope alone, after Qwen's images
    images: Sequence[EncodedImage] = ()  # those that it holds a part of
    adapter: int = 0  # from 1, or 0 for the base model


class CacheSize(NamedTuple):
    """Each count of blocks includes the null block."""

    blocks: int
    window_blocks: int = 0  # for layers with a sliding window. With 0 they are like the others
    slots: int = 1  # of recurrent state, for running sequences and for snapshots


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
