"""Global and shared memory as a kernel addresses them, with every access checked."""

import numpy as np
import torch

APART = 40  # tensors lie 2 ** 40 bytes apart, so that no stray access lands in a neighbour


class KernelFault(Exception):
    """What a GPU would fault on, or leave undefined."""


class Buffer:
    """The bytes of a tensor, at a made-up address that is aligned as the real one is."""

    def __init__(self, name, tensor, number):
        self.name, self.item = name, tensor.element_size()
        self.address = (2 * number + 1 << APART - 1) + tensor.data_ptr() % 64
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
        self.data = tensor.detach().as_strided([count], [1]).view(torch.uint8).numpy()
        self.gaps = None  # the elements between the rows of a strided view
        if not tensor.is_contiguous():
            gaps = torch.ones(count, dtype=torch.bool)
            gaps.as_strided(tensor.shape, tensor.stride()).fill_(False)
            self.gaps = gaps.numpy()

    def check(self, offsets, width):
        _check_bounds(self.name, offsets, width, len(self.data))
        if self.gaps is not None:
            elements = (offsets[:, None] + np.arange(0, width, self.item)) // self.item
            if self.gaps[elements].any():
                raise KernelFault(f"out of bounds: between the rows of {self.name}")


class GlobalMemory:
    """Only the tensors that a launch was given."""

    def __init__(self):
        self._buffers = {}

    def add(self, name, tensor):
        """Returns the tensor's address."""
        number = len(self._buffers) + 1
        self._buffers[number] = Buffer(name, tensor, number)
        return self._buffers[number].address

    def locate(self, addresses, _threads, width):
        """For each tensor accessed: its bytes, the offsets there, and which addresses those are."""
        numbers = addresses >> APART
        alike = (numbers == numbers[0]).all()
        for number in numbers[:1] if alike else np.unique(numbers):
            which = slice(None) if alike else numbers == number
            if (buffer := self._buffers.get(int(number))) is None:
                raise KernelFault(f"out of bounds: {addresses[which][0]:#x} is in no tensor")
            offsets = addresses[which] - buffer.address
            buffer.check(offsets, width)
            yield buffer.data, offsets, which


class SharedMemory:
    """That of several programs, one after another. It reads as NaN until it is written."""

    def __init__(self, size, programs, threads):
        self._size, pitch = size, size + -size % 16
        self._data = np.full(programs * pitch, 255, "u1")
        self._starts = np.arange(programs).repeat(threads) * pitch

    def locate(self, addresses, threads, width):
        _check_bounds("shared memory", addresses, width, self._size)
        yield self._data, addresses + self._starts[threads], slice(None)


def _check_bounds(name, offsets, width, size):
    for offset in offsets.min(), offsets.max():
        if not 0 <= offset <= size - width:
            raise KernelFault(f"out of bounds: {width} bytes at {offset} of {name}'s {size}")
