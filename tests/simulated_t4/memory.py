"""The device's memory, counted as torch's caching allocator takes it, with no fragmentation."""

import weakref
from dataclasses import dataclass, field

import torch

T4_BYTES = int(14.74 * 2**30)  # as CUDA reports it
CONTEXT_BYTES = 300_000_000  # assumed for CUDA's context and the libraries' kernels
ALIGNMENT = 512
MOST_SPOILED = 1 << 26  # bytes. A larger `empty` stays untouched, and so takes no RAM


@dataclass(eq=False)
class Pool:
    """What is freed stays reserved for the pool. Graphs have pools of their own."""

    allocated: int = 0
    reserved: int = 0
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Block:
    """Marks a CPU storage as lying on the device."""

    storage: weakref.ref
    size: int


class Memory:
    def __init__(self, total=T4_BYTES):
        self.total, self.default_pool = total, Pool()
        self.pools = [self.default_pool]

    @property
    def free(self):
        return self.total - CONTEXT_BYTES - sum(pool.reserved for pool in self.pools)

    @property
    def allocated(self):
        return sum(pool.allocated for pool in self.pools)

    def new_pool(self):
        self.pools.append(Pool())
        return self.pools[-1]

    def allocate(self, storage, pool):
        size = storage.nbytes() + -storage.nbytes() % ALIGNMENT
        if pool.allocated + size - pool.reserved > self.free:
            self.empty_cache()
        if pool.allocated + size - pool.reserved > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        pool.allocated += size
        pool.reserved = max(pool.reserved, pool.allocated)

        def release():
            pool.allocated -= size

        weakref.finalize(storage, release).atexit = False
        storage.block = Block(weakref.ref(storage), storage.nbytes())
        return storage.block

    def empty_cache(self):
        for pool in self.pools:
            if not pool.graphs:
                pool.reserved = pool.allocated


def storage_of(tensor):
    """None for a tensor that has no plain memory."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def block_of(tensor):
    """None for a tensor on the host."""
    return getattr(storage_of(tensor), "block", None)


def spoil(tensor):
    """Fills it with what no right result holds."""
    if tensor.nbytes <= MOST_SPOILED:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 119)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
