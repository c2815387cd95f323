"""The gated delta rule's Triton kernels. test_families checks their reference."""

import pytest
import torch

from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.recurrent import DeltaWeights
from colab_llm.kernels.self_tests import check_recurrent
from colab_llm.kernels.shapes import RecurrentShape

pytestmark = [pytest.mark.once, pytest.mark.kernels]
TINY = RecurrentShape(2, 4, 16, 16, 4)  # that of the tiny models


@pytest.mark.parametrize(
    "shape",
    [
        TINY,
        pytest.param(RecurrentShape(1, 2, 128, 128, 4), marks=pytest.mark.slow),
        pytest.param(RecurrentShape(1, 3, 48, 80, 4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prompts_and_drafts_that_are_kept_or_rejected(gpu, shape):
    torch.manual_seed(0)
    check_recurrent(shape, kernels_at("eager", torch.float16), gpu, lengths=(1, 11))


def test_rows_that_pad_a_graph_change_no_state_and_give_zeros(gpu):
    def randn(*shape):
        return torch.randn(shape, device=gpu)

    weights = DeltaWeights(
        TINY, randn(4, TINY.channels), -randn(4).abs(), randn(4), randn(16), 1e-6
    )
    state = randn(2, TINY.state_values)
    before, packed = state.clone(), pack([Chunk([0], 9, [0], slot=1)], rows=4)[0]
    batch = Batch.view(torch.from_numpy(packed).to(gpu), 4)
    qkvz, ba = randn(4, TINY.channels + 64).half(), randn(4, 8).half()
    y = kernels_at("eager", torch.float16).gated_delta(qkvz, ba, state, batch, weights)
    assert torch.equal(state[0], before[0]) and not torch.equal(state[1], before[1])
    assert y[0].any() and not y[1:].any()
