"""The threads that run a list of kernel launches, in one call and without the interpreter's lock.

Each thread starts on its own share of a launch's tasks, then takes what is left of the others'. So
nobody waits for a thread that is asleep or has lost its core, unless that is in mid-task.
"""

import functools
import os
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

from colab_llm.kernels.cpu.jit import Address, cached, native
from colab_llm.kernels.cpu.memory import LINE, aligned_bytes
from colab_llm.kernels.cpu.simd import FEATURES, I8, I32, I64, Value, call, read_int64, unrolled

# A launch is a row of int64. It has ceil(rows / ROWS_A_TASK) * TASKS_A_ROW tasks, where `rows` is
# read from the address COUNT as it starts.
FUNCTION, COUNT, ROWS_A_TASK, TASKS_A_ROW, ARGUMENTS = range(5)
LAUNCH_WORDS = 32
SCRATCH_BYTES = 1 << 20  # for each thread
SPINS = 4000  # about 0.1 ms. A thread that has waited longer gives up its core

# The pool's shared state is a line for each of these, and then one for each thread.
_PROGRAM, _LENGTH, _COUNTERS, _THREADS, _GENERATION, _HELPING, _ASLEEP = (
    LINE * i for i in range(7)
)


def _atomic(operation: str) -> Any:
    def apply(address: Value, value: Value) -> Value:
        return address.of(
            address.builder.atomic_rmw(operation, address.pointer(I64), value.ir, "seq_cst")
        )

    return unrolled(apply)


_fetch_add, _exchange = _atomic("add"), _atomic("xchg")


@unrolled
def _observe(address: Value) -> Value:
    return address.of(address.builder.load_atomic(address.pointer(I64), "seq_cst", 8))


@unrolled
def _pause(anything: Value) -> None:
    if "sse2" in FEATURES:
        builder, signature = anything.builder, ir.FunctionType(ir.VoidType(), [])
        builder.call(get_or_insert_function(builder.module, signature, "llvm.x86.sse2.pause"), [])


@unrolled
def run_task(function: Value, arguments: Value, task: Value, scratch: Value) -> None:
    pointer = function.pointer(ir.FunctionType(ir.VoidType(), [I64] * 3))
    function.builder.call(pointer, [arguments.ir, task.ir, scratch.ir])


def _pipe(name: str) -> Any:
    def transfer(descriptor: Value, byte: Value) -> Value:
        return call(
            name, I64, descriptor.convert("trunc", I32), byte.of(byte.pointer(I8)), byte.like(1)
        )

    return unrolled(transfer)


_read_byte, _write_byte = _pipe("read"), _pipe("write")
_sleep = unrolled(lambda microseconds: call("usleep", I32, microseconds.convert("trunc", I32)))


@native
def _wait_for(address: Address, value: int) -> None:
    spins = 0
    while _observe(address) != value:
        spins += 1
        if spins > SPINS:
            _sleep(1)  # an idle core takes over a thread that was pushed off its own
        else:
            _pause(0)


@native
def _take_part(
    program: Address, length: int, counters: Address, threads: int, own: int, scratch: Address
) -> None:
    for index in range(length):
        launch = program + 8 * LAUNCH_WORDS * index
        rows, rows_a_task = (
            read_int64(read_int64(launch, COUNT), 0),
            read_int64(launch, ROWS_A_TASK),
        )
        tasks = (rows + rows_a_task - 1) // rows_a_task * read_int64(launch, TASKS_A_ROW)
        finished, done = counters + LINE * (threads + 1) * index, 0
        for turn in range(threads if tasks > 1 or own == 0 else 0):
            owner = (own + turn) % threads
            first = (tasks * owner + threads - 1) // threads
            end = (tasks * (owner + 1) + threads - 1) // threads
            while first < end:
                task = first + _fetch_add(finished + LINE * (1 + owner), 1)
                if task < end:
                    run_task(read_int64(launch, FUNCTION), launch + 8 * ARGUMENTS, task, scratch)
                    done += 1
                if task + 1 >= end:
                    break
        if done:
            _fetch_add(finished, done)
        _wait_for(finished, tasks)


def _lead(
    state: Address, program: Address, length: int, counters: Address, threads: int, scratch: Address
) -> None:
    for line in range(length * (threads + 1)):
        _clear(counters + LINE * line)
    _exchange(state + _LENGTH, length)
    _exchange(state + _COUNTERS, counters)
    _exchange(state + _THREADS, threads)
    _exchange(state + _PROGRAM, program)
    _fetch_add(state + _GENERATION, 1)
    for helper in range(1, threads):
        own = state + _ASLEEP + LINE * helper
        if _observe(own) and _exchange(own, 0):
            _write_byte(read_int64(own, 1), scratch)
    _take_part(program, length, counters, threads, 0, scratch)
    _exchange(state + _PROGRAM, 0)
    _wait_for(state + _HELPING, 0)


_clear = unrolled(lambda address: address.store(address.like(0)))


def _help(state: Address, own: int, pipe: int, scratch: Address) -> None:
    asleep, seen = state + _ASLEEP + LINE * own, 0
    while True:
        spins = 0
        while _observe(state + _GENERATION) == seen or own >= _observe(state + _THREADS):
            spins += 1
            _pause(0)
            if spins > SPINS:
                _exchange(asleep, 1)
                if _observe(state + _GENERATION) == seen or own >= _observe(state + _THREADS):
                    _read_byte(pipe, scratch)
                spins = 0
        seen = _observe(state + _GENERATION)
        _fetch_add(state + _HELPING, 1)
        program = _observe(state + _PROGRAM)
        threads = _observe(state + _THREADS)
        if program and own < threads:
            length, counters = _observe(state + _LENGTH), _observe(state + _COUNTERS)
            _take_part(program, length, counters, threads, own, scratch)
        _fetch_add(state + _HELPING, -1)


class ThreadPool:
    """Its helpers live as long as the process. One thread at a time may call `run`."""

    def __init__(self) -> None:
        self.threads = 1  # that `run` uses, the caller's included
        self._lead = cached(numba.njit, f"void({'int64,' * 6})", _lead, "lead", nogil=True)
        self._help = cached(numba.njit, f"void({'int64,' * 4})", _help, "help", nogil=True)
        self._state = aligned_bytes(_ASLEEP + LINE * (os.cpu_count() or 1) + LINE)
        self._scratch = [aligned_bytes(SCRATCH_BYTES)]
        self._counters = aligned_bytes(0)
        self._addresses = self._state.ctypes.data, 0, self._scratch[0].ctypes.data

    def use(self, threads: int) -> None:
        self.threads = min(threads, (os.cpu_count() or 1) + 1)
        while (own := len(self._scratch)) < self.threads:
            self._scratch.append(aligned_bytes(SCRATCH_BYTES))
            reading, writing = os.pipe()
            self._state[_ASLEEP + LINE * own :].view(np.int64)[1] = writing
            arguments = self._addresses[0], own, reading, self._scratch[own].ctypes.data
            threading.Thread(target=self._help, args=arguments, daemon=True).start()

    def run(self, program: Address, length: int) -> None:
        state, counters, scratch = self._addresses
        if len(self._counters) < (needed := LINE * length * (self.threads + 1)):
            self._counters = aligned_bytes(needed)
            counters = self._counters.ctypes.data
            self._addresses = state, counters, scratch
        self._lead(state, program, length, counters, self.threads, scratch)


@functools.cache
def thread_pool() -> ThreadPool:
    return ThreadPool()
