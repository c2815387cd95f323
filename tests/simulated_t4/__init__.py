"""A T4 for machines that have none. It hooks torch and Triton, and knows nothing of our modules.

Kernels are compiled for sm75 and their PTX is emulated (`driver`, `ptx`). Tensors stay in RAM but
obey CUDA's rules (`tensors`, `stream`), their bytes are counted (`memory`), and graphs replay what
they recorded (`graphs`). torch's own CUDA kernels are not run: their CPU versions are.

Tests ask for it through the fixtures `gpu`, `t4` and `t4_engines` of tests/conftest.py. For
models of full size, `hollow` only counts.
"""

import os
from pathlib import Path


def engine_environment(*faults):
    """The variables under which a server's engine process finds a simulated T4."""
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here / "child"), str(here.parents[1])])
    return {"PYTHONPATH": paths, "T4_FAULTS": ",".join(faults)}
