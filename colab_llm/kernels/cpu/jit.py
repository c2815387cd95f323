"""Turns a kernel's Python into machine code, once for each variant, and keeps that on disk."""

import functools
import hashlib
import inspect
import secrets
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec

import numba
from torch import Tensor

from colab_llm.kernels.cpu.simd import F32, FEATURES, I64, Value, unrolled

Address = int
Argument = Tensor | float | None  # a tensor stands for its address, and None for 0
Constants = ParamSpec("Constants")


def native(function: Any) -> Any:
    """For a kernel's code, and for what that calls.

    Numba tells closures apart by a counter, so two that different processes cached can share
    a symbol, and one would run in the other's place. So each gets a name that nothing else has.
    """
    function.__qualname__ += f"_{secrets.token_hex(8)}"
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", _nrt=False, **wrappers)(function)


class Kernel:
    """Runs as tasks, on any thread and in any order.

    Its function takes the task's number, the thread's scratch memory, and then its own arguments.
    """

    def __init__(self, function: Any, name: str) -> None:
        parameters = list(inspect.signature(function.py_func).parameters.values())[2:]
        self._are_floats = [parameter.annotation is float for parameter in parameters]
        scope = {"BODY": function, "ARGUMENTS": unrolled(self._load_arguments)}
        self._entry = cached(numba.cfunc, "void(int64, int64, int64)", _entry, name, scope)
        self.address: Address = self._entry.address

    def encode(self, arguments: Sequence[Argument]) -> list[int]:
        return [
            _float_bits(argument) if is_float else _integer(argument)
            for argument, is_float in zip(arguments, self._are_floats, strict=True)
        ]

    def _load_arguments(self, address: Value) -> list[Value]:
        kinds = [F32 if is_float else I64 for is_float in self._are_floats]
        return [(address + 8 * at).load(kind, None) for at, kind in enumerate(kinds)]


def _entry(arguments: Address, task: int, scratch: Address) -> None:
    BODY(task, scratch, *ARGUMENTS(arguments))  # type: ignore[name-defined]  # noqa: F821


def _integer(argument: Argument) -> int:
    return argument.data_ptr() if isinstance(argument, Tensor) else int(argument or 0)


def _float_bits(argument: Any) -> int:
    return int.from_bytes(struct.pack("<f", argument or 0), "little")


def kernel(variant: Callable[Constants, Any]) -> Callable[Constants, Kernel]:
    """For a function that takes a variant's constants, and returns the code of its tasks."""

    def build(*constants: Any) -> Kernel:
        return Kernel(variant(*constants), f"{variant.__name__}{constants}")  # type: ignore[call-arg]

    return functools.cache(build)  # type: ignore[return-value]


def cached(
    decorator: Any, signature: str, function: Any, name: str, scope: Any = None, **options: Any
) -> Any:
    """Compiles `function`, or loads it from Numba's cache.

    That cache sees no change in what a function calls, and two processes can mix up the variants
    of one function in it. So each variant of each state of this package gets a name of its own.
    """
    digest = hashlib.sha256(name.encode() + _package_digest()).hexdigest()[:16]
    copy = FunctionType(function.__code__, function.__globals__ | (scope or {}))
    copy.__qualname__ = f"{name.partition('(')[0]}_{digest}"
    return decorator(signature, cache=True, error_model="numpy", **options)(copy)


@functools.cache
def _package_digest() -> bytes:
    here = Path(__file__).parent
    files = sorted([*here.glob("*.py"), here.parent / "blocks.py", here.parent / "trellis.py"])
    target = f"{numba.__version__} {numba.config.CPU_NAME} {sorted(FEATURES)}"
    return hashlib.sha256(target.encode() + b"".join(file.read_bytes() for file in files)).digest()
