"""The simulated T4, and the parts of torch and Triton that it takes over while it is plugged in."""

import contextlib
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton

from tests.simulated_t4.driver import stand_in_driver
from tests.simulated_t4.faults import strike
from tests.simulated_t4.graphs import Graph
from tests.simulated_t4.memory import T4_BYTES, Block, Memory, block_of, storage_of
from tests.simulated_t4.stream import Stream
from tests.simulated_t4.tensors import CPU, CudaTensors, is_cuda

NAME, CAPABILITY, MULTIPROCESSORS = "Tesla T4", (7, 5), 40


class SimulatedT4:
    current = None  # the one that is plugged in
    computes = True

    def __init__(self, total_bytes=T4_BYTES, faults=()):
        self.memory, self.stream, self.faults = Memory(total_bytes), Stream(), set(faults)
        self.launches = Counter()  # by the kernel's name and its build's hash, without replays

    def allocate(self, tensor):
        if graph := self.stream.capturing:
            graph.allocate(tensor)
        else:
            self.memory.allocate(storage_of(tensor), self.memory.default_pool)

    def run_operation(self, function, args, kwargs):
        return function(*args, **kwargs)

    def launch(self, build, grid, arguments):
        with torch._C.DisableTorchFunction():
            for name, value in arguments:
                if isinstance(value, torch.Tensor) and value.numel() and not block_of(value):
                    raise ValueError(f"Pointer argument {name} cannot be accessed (cpu tensor?)")
            if (build.name, build.hash) not in self.launches:
                self.stream.forbid_in_capture(f"compiling {build.name}")
            self.launches[build.name, build.hash] += 1
            if strike(self.faults, build.name):
                return
            if graph := self.stream.capturing:
                graph.record(build.program.launch, grid, arguments, is_kernel=True)
            else:
                build.program.launch(grid, arguments)

    @contextlib.contextmanager
    def plugged_in(self):
        """For this thread, and for those that start meanwhile."""
        run_thread = threading.Thread.run

        def run_with_the_device(thread):
            with CudaTensors(self):
                run_thread(thread)

        triton.runtime.driver.set_active(stand_in_driver(lambda: SimulatedT4.current))
        with (
            patch.object(SimulatedT4, "current", self),
            patch.multiple(torch.cuda, **self._cuda_functions()),
            patch.object(torch.Tensor, "_make_wrapper_subclass", _make_wrapper_subclass),
            patch.object(threading.Thread, "run", run_with_the_device),
            CudaTensors(self),
        ):
            yield self

    def _cuda_functions(self):
        memory, stream = self.memory, self.stream
        properties = SimpleNamespace(
            name=NAME,
            major=CAPABILITY[0],
            minor=CAPABILITY[1],
            multi_processor_count=MULTIPROCESSORS,
            total_memory=memory.total,
        )
        return {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "get_device_name": lambda _=None: NAME,
            "get_device_capability": lambda _=None: CAPABILITY,
            "get_device_properties": lambda _=None: properties,
            "mem_get_info": lambda _=None: (memory.free, memory.total),
            "memory_allocated": lambda _=None: memory.allocated,
            "empty_cache": memory.empty_cache,
            "current_stream": lambda _=None: stream,
            "synchronize": lambda _=None: stream.synchronize(),
            "is_current_stream_capturing": lambda: bool(stream.capturing),
            "CUDAGraph": Graph,
            "graph": lambda graph, pool=None, **_: graph.capture(self, pool),
            "graph_pool_handle": memory.new_pool,
        }


@staticmethod
def _make_wrapper_subclass(kind, shape, device=None, **options):
    """A tensor with no memory of its own. torch makes it without asking a function mode."""
    make = torch._C.TensorBase._make_wrapper_subclass
    with torch._C.DisableTorchFunction():
        tensor = make(kind, shape, device=CPU if is_cuda(device) else device, **options)
        if is_cuda(device):
            storage_of(tensor).block = Block(lambda: None, 0)
    return tensor
