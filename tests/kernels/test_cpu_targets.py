"""The Numba kernels for other processors than this one: run where they can be, else compiled."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from colab_llm.kernels.cpu.simd import FEATURES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it forces x86's features"),
]
ROOT = Path(__file__).parents[2]
SSE = "+64bit,+cx8,+fxsr,+sse,+sse2"
AVX2 = f"{SSE},+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"


@pytest.mark.parametrize(
    ("processor", "features", "name"),
    [("haswell", AVX2, "AVX2"), ("x86-64", SSE, "plain")],
    ids=["AVX2", "plain"],
)
def test_the_kernels_are_right_on_an_older_processor(processor, features, name):
    if not {each[1:] for each in features.split(",")} <= FEATURES:
        pytest.skip("this processor lacks those instructions")
    forced = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    show = "from colab_llm.kernels.cpu import isa; print(isa.NAME)"
    assert subprocess.check_output([sys.executable, "-c", show], env=forced, cwd=ROOT).split() == [
        name.encode()
    ]
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/test_cpu.py"]
    run = subprocess.run(command, env=forced, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


def test_kernels_that_separate_processes_have_cached_do_not_mix(tmp_path):
    def check(*widths):
        code = (
            "import sys, torch\n"
            "from tests.kernels.test_cpu import *\n"
            "for bits in map(int, sys.argv[1:]):\n"
            "    assert_multiplies([weight_of('symmetric', 32, 64, bits, 32)], ROUNDED)"
        )
        command, cache = [sys.executable, "-c", code, *widths], {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, env=os.environ | cache, cwd=ROOT).returncode

    assert [check("4"), check("8"), check("2"), check("8", "2", "4")] == [0] * 4


def test_the_matmul_compiles_to_arms_dot_product():
    forced = os.environ | {"NUMBA_CPU_FEATURES": "+neon,+dotprod,+fp-armv8"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_arm"]
    run = subprocess.run(command, env=forced, cwd=ROOT, capture_output=True, text=True)
    if run.returncode == 77:
        pytest.skip("this llvmlite has no ARM code generator")
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.splitlines() == [
        "integer sdot",
        "integer sdot",
        "levels sdot tbl",
        "float16 fcvtl",
    ]
