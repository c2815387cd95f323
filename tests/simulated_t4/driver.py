"""Stands in for Triton's CUDA driver: `kernel[grid](...)` compiles for sm75, and runs emulated."""

from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from tests.simulated_t4.ptx.machine import Program

SHARED_BYTES = 64 * 1024


class Build:
    """One compiled variant of a kernel, in place of Triton's `CudaLauncher`.

    Triton keeps it for the life of the process, so it asks which device is plugged in now.
    """

    def __init__(self, current, source, metadata):
        self._current, self._signature, self._metadata = current, source.signature, metadata
        self.name, self.hash = metadata.name, metadata.hash

    @cached_property
    def program(self):
        path = triton.runtime.cache.get_cache_manager(self.hash).get_file(f"{self.name}.ptx")
        return Program(Path(path).read_text(), 32 * self._metadata.num_warps, self._metadata.shared)

    def __call__(self, x, y, z, *rest):
        values = rest[6:]  # past the stream, the function, metadata and hooks
        arguments = [
            argument
            for (name, kind), value in zip(self._signature.items(), values, strict=True)
            for argument in _flatten(name, kind, value)
        ]
        arguments += [("global scratch", 0), ("profile scratch", 0)]
        self._current().launch(self, (x, y, z), arguments)


def stand_in_driver(current):
    """`current` returns the simulated T4."""
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=partial(GPUTarget, "cuda", 75, 32),
        launcher_cls=partial(Build, current),
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES},
            load_binary=lambda name, *_: (name, name, 0, 0, 1024),
            unload_module=lambda _: None,
        ),
    )


def _flatten(name, kind, value):
    if isinstance(kind, tuple):
        for part in zip(kind, value, strict=True):
            yield from _flatten(name, *part)
    elif kind != "constexpr":
        yield name, value
