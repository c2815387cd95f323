import pytest
import torch

from colab_llm.kernels.device import kernels_at
from tests.conftest import DEVICE

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("level", ["eager", "torch"])
@pytest.mark.parametrize("size", [576, 3584])
def test_norm_of_values_whose_squares_overflow_float16(level, size):
    torch.manual_seed(0)
    x, weight = torch.randn(3, size, device=DEVICE) * 1e5, torch.randn(size, device=DEVICE).half()
    want = x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight
    torch.testing.assert_close(
        kernels_at(level, torch.float16).rms_norm(x, weight, 1e-5), want.half()
    )
