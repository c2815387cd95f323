"""Runs the PTX that Triton compiles for sm75 in NumPy, with lanes as the compiler laid them out.

Threads run in lockstep, so races go unnoticed. Approximate instructions are exact here, and `mma`
sums in ordinary float32. An unknown instruction raises NotImplementedError with the line of Python
that it came from: add a rule for it to `instructions.py`.
"""
