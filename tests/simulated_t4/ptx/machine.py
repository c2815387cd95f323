"""Runs a kernel's threads in lockstep, many programs at a time.

A register is an array with an element for each thread, or with one that all threads share. Each
instruction is decoded once, to a function of the threads and of the mask of those that take part.
"""

import math
import re

import numpy as np
import torch

from tests.simulated_t4.ptx.instructions import TYPES, meaning
from tests.simulated_t4.ptx.memory import GlobalMemory, KernelFault, SharedMemory
from tests.simulated_t4.ptx.parser import parse

BATCH_THREADS = 16384
_SPACE, _HINTS, _KIND = r"\.(global|shared)", r"(?:[.:]+\w+)*?", r"\.([bsuf]\d+)"
_ACCESS = re.compile(rf"(ld|st){_HINTS}{_SPACE}{_HINTS}{_KIND}")
_ATOMIC = re.compile(rf"(?:atom|red){_HINTS}{_SPACE}{_HINTS}\.(add|min|max|and|or|xor|exch){_KIND}")
_LOAD_MATRICES = re.compile(
    rf"ldmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared{_HINTS}\.b16"
)
_BARRIER = re.compile(r"(bar|barrier|membar|fence)\.(?!red).*")
_UPDATES = {"add": np.add, "min": np.minimum, "max": np.maximum, "exch": lambda _, new: new}
_UPDATES |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class Program:
    def __init__(self, ptx, threads, shared_bytes):
        self._kernel, self._threads, self._shared_bytes = parse(ptx), threads, shared_bytes
        self._blocks = [
            [(each, _decode(each), each.guard and _reader(each.guard, "pred")) for each in block]
            for block in self._kernel.blocks
        ]

    def launch(self, grid, arguments):
        """`arguments` are the names and values of the kernel's parameters."""
        if max(grid[1:]) > 65535:
            raise KernelFault(f"CUDA refuses the grid {grid}")
        memory, given = GlobalMemory(), {}
        for register, (name, value) in zip(self._kernel.parameters, arguments, strict=True):
            if isinstance(value, torch.Tensor):
                value = memory.add(name, value)
            kind = f"f{register.bits // 8}" if isinstance(value, float) else "i8"
            given[register.name] = _fit(np.array([value], kind), register.bits)
        programs, at_once = math.prod(grid), max(1, BATCH_THREADS // self._threads)
        for first in range(0, programs, at_once):
            ids = np.arange(first, min(first + at_once, programs))
            shared = SharedMemory(self._shared_bytes, len(ids), self._threads)
            registers = given | self._special_registers(grid, ids)
            threads = _Threads(registers, len(ids), self._threads, memory, shared)
            with np.errstate(all="ignore"):
                self._run(threads)

    def _special_registers(self, grid, ids):
        thread = np.tile(np.arange(self._threads), len(ids))
        special = {"%tid.x": thread, "%laneid": thread % 32, "%ntid.x": [self._threads]}
        for axis, size, index in zip("xyz", grid, np.unravel_index(ids, grid, "F"), strict=True):
            special[f"%ctaid.{axis}"] = index.repeat(self._threads) if size > 1 else [0]
            special[f"%nctaid.{axis}"] = [size]
        return {name: np.array(values, "u4") for name, values in special.items()}

    def _run(self, threads):
        """The earliest block that any thread waits at goes first, so that threads meet again."""
        at, end = np.zeros(threads.count, "i4"), len(self._blocks)
        registers = threads.registers
        while (index := int(at.min())) < end:
            here = at == index
            at[here], active = index + 1, None if here.all() else here
            for each, execute, read_guard in self._blocks[index]:
                mask = active
                if read_guard:
                    guard = read_guard(registers) ^ each.negated
                    mask = active if guard.all() else here & guard
                if not execute:
                    at[here if mask is None else mask] = self._kernel.labels.get(each.label, end)
                    continue
                try:
                    execute(threads, mask)
                except (KernelFault, NotImplementedError) as error:
                    raise type(error)(f"{error}, in {each.opcode} at {each.where}") from None
                for register in each.dead:
                    registers.pop(register.name, None)


class _Threads:
    def __init__(self, registers, programs, size, global_memory, shared_memory):
        self.registers, self.count, self.size = registers, programs * size, size
        self._memories = {"global": global_memory, "shared": shared_memory}

    def spread(self, value):
        return value if len(value) > 1 else value.repeat(self.count)

    def write(self, target, value, mask):
        if value.itemsize * 8 != target.bits:
            value = _fit(value, target.bits)
        if mask is not None and (old := self.registers.get(target.name)) is not None:
            value = np.where(mask, value, old.view(value.dtype))
        elif mask is not None:
            value = np.where(mask, value, _constant(-1, value.dtype))
        self.registers[target.name] = value

    def require_together(self, mask, size):
        if mask is not None:
            groups = mask.reshape(-1, size)
            if (groups.any(1) != groups.all(1)).any():
                raise KernelFault("only some of the threads that must take part do")

    def locate(self, space, addresses, mask, item):
        """For each piece of memory accessed: its items, their indices, and by which threads."""
        threads = slice(None) if mask is None else np.flatnonzero(mask)
        addresses, width = self.spread(addresses)[threads], item.itemsize
        if not len(addresses):
            return
        if np.bitwise_or.reduce(addresses) & width - 1:
            raise KernelFault(f"misaligned: an address is no multiple of {width}")
        for data, offsets, which in self._memories[space].locate(addresses, threads, width):
            start = int(offsets[0]) % width
            items = np.ndarray((len(data) - start) // width, item, data, start)
            yield (
                items,
                offsets >> width.bit_length() - 1,
                which if mask is None else threads[which],
            )

    def load(self, space, addresses, mask, kind, count):
        """[threads, count]"""
        loaded = np.zeros(self.count, f"V{count * kind.itemsize}")
        for items, indices, threads in self.locate(space, addresses, mask, loaded.dtype):
            loaded[threads] = items.take(indices)
        return loaded.view(kind).reshape(-1, count)


def _fit(value, bits):
    """A narrower integer is extended by its own sign."""
    return value if bits in (1, value.itemsize * 8) else value.astype(TYPES[f"b{bits}"])


def _constant(bits, dtype):
    if dtype.kind == "b":
        return np.array([bits != 0])
    return np.array([bits % 2**64], "u8").view(dtype)[:1]


def _reader(operand, kind):
    """A function from the registers to the operand. One never written is NaN, as a float."""
    dtype = TYPES[kind]
    if isinstance(operand, int):
        constant = _constant(operand, dtype)
        return lambda _: constant
    name, unwritten = operand.name, _constant(-1, dtype)
    if operand.bits in (1, dtype.itemsize * 8):
        return lambda registers: registers.get(name, unwritten).view(dtype)
    if operand.bits < dtype.itemsize * 8:
        raise NotImplementedError(f"{name} as {kind}")
    whole, low = _reader(operand, f"b{operand.bits}"), f"u{dtype.itemsize}"
    return lambda registers: whole(registers).astype(low).view(dtype)


def _address_reader(each, space):
    base = _reader(each.sources[0], "s64" if space == "global" else "s32")
    return lambda registers: np.add(base(registers), each.offset, dtype="i8")


def _decode(each):
    """None for a branch."""
    if each.label or each.opcode == "ret":
        return None
    try:
        if access := _ACCESS.fullmatch(each.opcode):
            return (_load if access[1] == "ld" else _store)(each, access[2], access[3])
        if atomic := _ATOMIC.fullmatch(each.opcode):
            return _atomic(each, *atomic.groups())
        if matrices := _LOAD_MATRICES.fullmatch(each.opcode):
            return _load_matrices(each, transposed=bool(matrices[1]))
        return _barrier(each) if _BARRIER.fullmatch(each.opcode) else _compute(each)
    except NotImplementedError as error:
        raise NotImplementedError(f"{error}, in {each.opcode} at {each.where}") from None


def _compute(each):
    opcode, targets = each.opcode, each.targets
    if opcode.startswith("mov.b") and (count := max(len(each.sources), len(targets))) > 1:
        opcode = f"{'pack' if len(each.sources) > 1 else 'unpack'}.{opcode[4:]}.{count}"
    kinds, function = meaning(opcode)
    readers = [_reader(operand, kinds[i]) for i, operand in enumerate(each.sources)]
    warp_wide = ".sync" in opcode

    def execute(threads, mask):
        given = [read(threads.registers) for read in readers]
        if warp_wide:
            threads.require_together(mask, 32)
            given = map(threads.spread, given)
        if len(targets) == 1:
            threads.write(targets[0], function(*given), mask)
            return
        for target, value in zip(targets, function(*given), strict=True):
            threads.write(target, value, mask)

    return execute


def _barrier(each):
    """Threads are in step already, so all that is left is to check that they all came."""

    def execute(threads, mask):
        if each.opcode.startswith("bar"):
            threads.require_together(mask, 32 if "warp" in each.opcode else threads.size)

    return execute


def _load(each, space, kind):
    address = _address_reader(each, space)

    def execute(threads, mask):
        at = address(threads.registers)
        values = threads.load(space, at, mask, TYPES[kind], len(each.targets))
        for target, value in zip(each.targets, np.ascontiguousarray(values.T), strict=True):
            threads.write(target, value, mask)

    return execute


def _store(each, space, kind):
    address, readers = _address_reader(each, space), [_reader(x, kind) for x in each.sources[1:]]

    def execute(threads, mask):
        values = np.empty((threads.count, len(readers)), TYPES[kind])
        for i, read in enumerate(readers):
            values[:, i] = read(threads.registers)
        whole, at = values.view(f"V{values[0].nbytes}")[:, 0], address(threads.registers)
        for items, indices, which in threads.locate(space, at, mask, whole.dtype):
            items[indices] = whole[which]

    return execute


def _atomic(each, space, update, kind):
    """One thread after another, in order."""
    address, read = _address_reader(each, space), _reader(each.sources[1], kind)

    def execute(threads, mask):
        values, at = threads.spread(read(threads.registers)), address(threads.registers)
        old = np.zeros_like(values)
        for items, indices, which in threads.locate(space, at, mask, values.dtype):
            for index, thread in zip(indices, np.arange(threads.count)[which], strict=True):
                old[thread] = items[index]
                items[index] = _UPDATES[update](items[index], values[thread])
        for target in each.targets:
            threads.write(target, old, mask)

    return execute


def _load_matrices(each, transposed):
    """Lanes 8 * i to 8 * i + 7 point at the rows of matrix i. On sm75 all must point inside."""
    address = _address_reader(each, "shared")

    def execute(threads, mask):
        threads.require_together(mask, 32)
        rows = threads.load("shared", address(threads.registers), mask, TYPES["b16"], 8)
        matrices = rows.reshape(-1, 4, 8, 8)
        for i, target in enumerate(each.targets):
            matrix = matrices[:, i].mT if transposed else matrices[:, i]
            threads.write(target, matrix.flatten().view("u4"), mask)

    return execute
