"""The CPU's kernels, which Numba compiles for the processor that it finds."""
