"""CUDA graphs. A capture records work and addresses, and a replay reruns no Python of ours."""

import contextlib
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from tests.simulated_t4.cublas import like_cublas
from tests.simulated_t4.memory import Block, block_of, storage_of, tensors_in


class _Address(NamedTuple):
    """Where a tensor lay. As on a GPU, a graph does not keep its memory alive."""

    block: Block
    dtype: torch.dtype
    layout: tuple  # offset, shape and strides


class Graph:
    def __init__(self):
        self._t4 = self.pool = None
        self._work = []
        self._own = set()  # the blocks allocated during the capture

    @property
    def launches(self):
        """How many Triton kernels a replay runs."""
        return sum(is_kernel for *_, is_kernel in self._work)

    @contextlib.contextmanager
    def capture(self, t4, pool):
        self._t4 = t4
        t4.stream.synchronize()
        t4.memory.empty_cache()
        self.pool = pool or t4.memory.new_pool()
        self.pool.graphs.add(self)
        t4.stream.capturing = self
        try:
            with _Recording(self) if t4.computes else contextlib.nullcontext():
                yield
        finally:
            t4.stream.capturing = None

    def owns(self, tensor):
        return block_of(tensor) in self._own

    def allocate(self, tensor):
        self._own.add(self._t4.memory.allocate(storage_of(tensor), self.pool))

    def record(self, function, *operands, is_kernel=False):
        def address(tensor):
            if not (block := block_of(tensor)):
                return tensor.clone() if type(tensor) is torch.Tensor else tensor  # a host scalar
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return _Address(block, tensor.dtype, layout)

        self._work.append((function, tree_map_only(torch.Tensor, address, operands), is_kernel))

    def replay(self):
        if "stale graph" in self._t4.faults or not self._t4.computes:
            return
        with torch._C.DisableTorchFunction():
            for graph in self.pool.graphs:  # they share their memory, results included
                for block in graph._own:
                    if (storage := block.storage()) is not None:
                        storage.fill_(255)
            resolve = partial(self._resolve, {})
            for function, operands, _ in self._work:
                function(*tree_map(resolve, operands, is_leaf=lambda x: isinstance(x, _Address)))

    def _resolve(self, temporaries, operand):
        if not isinstance(operand, _Address):
            return operand
        block, storage = operand.block, operand.block.storage()
        if storage is None:
            if block not in self._own:
                raise RuntimeError("a graph uses a tensor that was freed after its capture")
            if block not in temporaries:
                temporaries[block] = torch.UntypedStorage(block.size).fill_(255)
            storage = temporaries[block]
        return torch.empty(0, dtype=operand.dtype).set_(storage, *operand.layout)


class _Recording(TorchDispatchMode):
    """Operations run only to give their results a shape. What was there before stays as it is."""

    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, self._graph
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        given = tensors_in([args, kwargs])
        replayed = like_cublas(operation.overloadpacket.__name__, operation, given)
        if operation._schema.is_mutable:
            written = kwargs.get("out", args[0])
            if all(block_of(tensor) for tensor in tensors_in(written)):
                graph.record(_call, replayed, args, kwargs)
                if not all(map(graph.owns, tensors_in(written))):
                    return written
            return operation(*args, **kwargs)
        result = operation(*args, **kwargs)
        storages = [storage_of(tensor) for tensor in given]
        fresh = [t for t in tensors_in(result) if not any(storage_of(t) is s for s in storages)]
        if fresh and (not given or any(map(block_of, given))):
            for tensor in fresh:
                if not block_of(tensor):
                    graph.allocate(tensor)
            if "empty" in operation.__name__:
                result.zero_()  # a valid index, for the operations that follow
            else:
                graph.record(_call_into, replayed, args, kwargs, tensors_in(result))
        return result


def _call(operation, args, kwargs):
    operation(*args, **kwargs)


def _call_into(operation, args, kwargs, results):
    for result, value in zip(results, tensors_in(operation(*args, **kwargs)), strict=True):
        result.copy_(value)
