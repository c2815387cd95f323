"""The blocks of the KV cache: their reference counts, and the prefix cache over their hashes."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from colab_llm.kernels.blocks import NULL_BLOCK


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self._reference_counts = [0] * blocks
        # In order of eviction. A free block keeps its contents and hash until it is allocated.
        self._free = OrderedDict.fromkeys(block for block in range(blocks) if block != NULL_BLOCK)
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return len(self._reference_counts) - 1 - self.free

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            found.append(self._by_hash[block_hash])
        return found

    def shortfall(self, count: int, shared: Sequence[int] = ()) -> int:
        """How many more blocks must be free before `allocate` succeeds."""
        return max(0, count + sum(block in self._free for block in shared) - self.free)

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Reference the `shared` blocks and `count` new ones, or none if there are too few."""
        if self.shortfall(count, shared):
            return None
        blocks = list(shared)
        for block in shared:
            self._free.pop(block, None)
        for _ in range(count):
            block, _ = self._free.popitem(last=False)
            if block in self._hash_of:
                del self._by_hash[self._hash_of.pop(block)]
            blocks.append(block)
        for block in blocks:
            self._reference_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Offer a block, now full and computed, to later prompts."""
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._reference_counts[block] -= 1
            if not self._reference_counts[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)
