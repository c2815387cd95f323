import json
import subprocess
import sys
from pathlib import Path

import pytest

from colab_llm.kernels.triton.backend import EXPERT_TOKENS, MATMUL_TOKENS

pytest.importorskip("triton")
from colab_llm.kernels.triton.linear import FUSED_TOKENS

pytestmark = [pytest.mark.once, pytest.mark.kernels]
CHECKED_AT_LOAD = (*MATMUL_TOKENS, *EXPERT_TOKENS, FUSED_TOKENS + 1)


@pytest.mark.parametrize("capability", [75, pytest.param(90, marks=pytest.mark.slow)])
def test_kernels_compile_to_tensor_core_code_that_fits_a_t4(capability):
    command = [sys.executable, "-m", "tests.kernels.compile_offline", str(capability)]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    built = [json.loads(line) for line in printed.splitlines()]
    assert {kernel["kernel"] for kernel in built} == {
        *("_matmul", "_dequantize", "_prepare", "_finish"),
        *("_rms_norm", "_rotate_and_store", "_attend", "_merge"),
        *("_rms_norm_of_sum", "_route", "_combine", "_delta_rule", "_norm_and_ring"),
    }
    for kernel in built:
        assert kernel["tensor_cores"] == (kernel["kernel"] in ("_matmul", "_attend")), kernel
        assert kernel["element_a_lane"], kernel
        assert not kernel["spilled"], kernel
        assert kernel["shared"] <= 64 * 1024, kernel
        assert kernel["first_for_tokens"] in CHECKED_AT_LOAD, "it would compile in mid-request"
    if capability == 75:  # the first is 4-bit GPTQ for up to 8 tokens
        assert built[0]["instructions_a_byte"]["4"] < 0.25, "it would lag behind a T4's memory"
