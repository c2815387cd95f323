"""Who holds which part of the cache: KV blocks, the prefix cache over their hashes, and slots."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Reversible
from typing import NamedTuple

from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.blocks import BLOCK_SIZE, NULL_BLOCK, CacheSize, blocks_for

# Chat templates drop the thinking of earlier turns, so a conversation's next prompt parts from this
# one within its last few tokens. Recurrent state is kept from before those.
PROMPT_TAIL = 8
WORTH_A_SNAPSHOT = 64  # tokens of prefill, since stopping for one costs a step


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self._reference_counts = [0] * blocks
        # In order of eviction. A free block keeps its contents and hash until it is allocated.
        self._free = OrderedDict.fromkeys(block for block in range(blocks) if block != NULL_BLOCK)
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.first_unused = NULL_BLOCK + 1  # no block from this one on has ever been allocated

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def size(self) -> int:
        return len(self._reference_counts) - 1

    @property
    def held(self) -> int:
        return self.size - self.free

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            found.append(self._by_hash[block_hash])
        return found

    def shortfall(self, count: int, shared: Collection[int] = ()) -> int:
        """How many more blocks must be free before `allocate` succeeds."""
        return max(0, count + sum(block in self._free for block in shared) - self.free)

    def allocate(self, count: int, shared: Collection[int] = ()) -> list[int] | None:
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
            self.first_unused = max(self.first_unused, block + 1)
        for block in blocks:
            self._reference_counts[block] += 1
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Offer a block, now full and computed, to later prompts."""
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: Reversible[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuations
            self._reference_counts[block] -= 1
            if not self._reference_counts[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)


class _Snapshot(NamedTuple):
    slot: int
    committed: int  # as `Sequence.committed` was


class SlotPool:
    """Slots for running sequences. Those to spare hold snapshots of recurrent state, by hash."""

    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(slots)))
        self.snapshots: OrderedDict[bytes, _Snapshot] = OrderedDict()  # in order of eviction
        self._copies: list[tuple[int, int]] = []  # from slot to slot, before the next forward pass

    def allocate(self) -> int:
        return self._free.pop() if self._free else self.snapshots.popitem(last=False)[1].slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def save(self, sequence: Sequence, block_hash: bytes) -> bool:
        """False if that snapshot is there already, or every slot is running."""
        if block_hash in self.snapshots or not (self._free or self.snapshots):
            return False
        slot = self.allocate()
        self.snapshots[block_hash] = _Snapshot(slot, sequence.committed)
        self._copies.append((sequence.slot, slot))
        return True

    def restore(self, sequence: Sequence, block_hash: bytes) -> None:
        self.snapshots.move_to_end(block_hash)
        source, sequence.committed = self.snapshots[block_hash]
        sequence.slot = self.allocate()
        self._copies.append((source, sequence.slot))

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def forget(self, block_hash: bytes) -> None:
        if snapshot := self.snapshots.pop(block_hash, None):
            self._free.append(snapshot.slot)


class Prefix(NamedTuple):
    """What the prefix cache has of a sequence."""

    blocks: list[int]
    window_blocks: list[int]  # those of them that a sliding window still sees
    matched: int  # blocks that other prompts have in common with it, usable or not


class BlockManager:
    """Layers with a sliding window have a pool of their own, and free what has left the window."""

    def __init__(
        self,
        size: CacheSize,
        window: int | None = None,
        is_recurrent: bool = False,
        supports_prefix_cache: bool = True,
    ) -> None:
        self.pool, self.slots = BlockPool(size.blocks), SlotPool(size.slots)
        self.window_pool = BlockPool(size.window_blocks) if window and size.window_blocks else None
        self._window, self.is_recurrent = window or 0, is_recurrent
        self.supports_prefix_cache = supports_prefix_cache

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that every kind of layer can go on from."""
        skippable = sequence.skippable // BLOCK_SIZE if self.supports_prefix_cache else 0
        blocks = self.pool.find(map(sequence.block_hash, range(skippable)))
        count = len(blocks)
        while count:
            if self.is_recurrent and sequence.block_hash(count - 1) not in self.slots.snapshots:
                count -= 1
            elif not self.window_pool:
                return Prefix(blocks[:count], [], len(blocks))
            else:
                visible = range(self._first_visible(count * BLOCK_SIZE), count)
                found = self.window_pool.find(map(sequence.block_hash, visible))
                if len(found) == len(visible):
                    return Prefix(blocks[:count], found, len(blocks))
                count = visible[len(found)]
        return Prefix([], [], len(blocks))

    def would_fit(self, sequence: Sequence, chunk: int, beside: Iterable[Sequence]) -> bool:
        """Whether it could be admitted if no others than those `beside` it were running."""
        prefix, others = self.cached_prefix(sequence), list(beside)
        held = set(prefix.blocks).union(*(each.blocks for each in others))
        windowed = set(prefix.window_blocks).union(*(each.window_blocks for each in others))
        new, new_windowed = self._needed(sequence, prefix, chunk)
        return len(held) + new <= self.pool.size and (
            not self.window_pool
            or len(windowed - {NULL_BLOCK}) + new_windowed <= self.window_pool.size
        )

    def _needed(self, sequence: Sequence, prefix: Prefix, chunk: int) -> tuple[int, int]:
        """New blocks for all its tokens, and for a sliding window with a `chunk` past it."""
        count, length = len(prefix.blocks), len(sequence.tokens)
        windowed = blocks_for(min(length, count * BLOCK_SIZE + self._window + chunk)) - count
        most = self.window_pool.size - len(prefix.window_blocks) if self.window_pool else 0
        return blocks_for(length) - count, min(windowed, most)

    def admit(self, sequence: Sequence, prefix: Prefix, chunk: int) -> bool:
        """Gives it blocks and a slot, or nothing if there are too few blocks."""
        count, length = len(prefix.blocks), len(sequence.tokens)
        new, new_windowed = self._needed(sequence, prefix, chunk)
        if self.pool.shortfall(new, prefix.blocks):
            return False
        if self.window_pool:
            if (blocks := self.window_pool.allocate(new_windowed, prefix.window_blocks)) is None:
                return False
            sequence.window_freed = count - len(prefix.window_blocks)
            sequence.window_blocks.extend([NULL_BLOCK] * sequence.window_freed + blocks)
        sequence.blocks.extend(self.pool.allocate(new, prefix.blocks) or ())
        sequence.computed = sequence.committed = count * BLOCK_SIZE
        if self.is_recurrent and count:
            self.slots.restore(sequence, sequence.block_hash(count - 1))
        else:
            sequence.slot = self.slots.allocate()
        if self.is_recurrent:
            places = (prefix.matched, (length - PROMPT_TAIL) // BLOCK_SIZE)
            worthwhile = (at for at in places if (at - count) * BLOCK_SIZE >= WORTH_A_SNAPSHOT)
            sequence.snapshot_at = {at * BLOCK_SIZE for at in worthwhile}
        return True

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Blocks for its first `tokens`, as far as they are free. Returns how many fit."""
        capacity = tokens
        for pool, table in (self.pool, sequence.blocks), (self.window_pool, sequence.window_blocks):
            if pool:
                if (missing := min(blocks_for(tokens) - len(table), pool.free)) > 0:
                    table.extend(pool.allocate(missing) or ())
                capacity = min(capacity, len(table) * BLOCK_SIZE)
        return capacity

    def before_forward(self, sequence: Sequence, position: int) -> None:
        """Snapshot its recurrent state, if a chunk from `position` takes that past a block's end.

        Of those that were not asked for, a sequence keeps the latest alone.
        """
        boundary = position - position % BLOCK_SIZE
        if not (self.is_recurrent and boundary and sequence.committed <= boundary):
            return
        block_hash = sequence.block_hash(boundary // BLOCK_SIZE - 1)
        if block_hash not in self.slots.snapshots:
            self.slots.forget(sequence.rolling_snapshot)
        if self.slots.save(sequence, block_hash) and boundary not in sequence.snapshot_at:
            sequence.rolling_snapshot = block_hash

    def commit(self, sequence: Sequence, since: int) -> None:
        """Its tokens from `since` up to `computed` are in the cache now."""
        if self.supports_prefix_cache:
            for index in range(since // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
                self.pool.cache(sequence.blocks[index], sequence.block_hash(index))
                if self.window_pool:
                    self.window_pool.cache(
                        sequence.window_blocks[index], sequence.block_hash(index)
                    )
        if self.window_pool:
            table = sequence.window_blocks
            for index in range(sequence.window_freed, self._first_visible(sequence.computed)):
                self.window_pool.release([table[index]])
                table[index], sequence.window_freed = NULL_BLOCK, index + 1

    def release(self, sequence: Sequence) -> None:
        self.slots.release(sequence.slot)
        self.pool.release(sequence.blocks)
        if self.window_pool:
            self.window_pool.release(sequence.window_blocks[sequence.window_freed :])
        del sequence.blocks[:], sequence.window_blocks[:]

    def _first_visible(self, position: int) -> int:
        """The first block that a token at `position` sees through the window."""
        return max(0, position + 1 - self._window) // BLOCK_SIZE
