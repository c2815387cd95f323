"""What the compiled kernels load and store, counted on the emulator."""

from collections import Counter

import pytest
import torch

from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.self_tests import check_recurrent
from tests.kernels.test_experts import GPTQ, MXFP4, TOP_K, expert_of, layer_of, randn
from tests.kernels.test_recurrent import TINY
from tests.simulated_t4.ptx.memory import Buffer

pytestmark = [pytest.mark.once, pytest.mark.kernels]


@pytest.fixture
def moved(t4, monkeypatch):
    """Bytes by the kernel's argument. Lanes that share an address in one instruction count once."""
    counts, check = Counter(), Buffer.check

    def counting(buffer, offsets, width):
        counts[buffer.name] += len(set(offsets.tolist())) * width
        check(buffer, offsets, width)

    monkeypatch.setattr(Buffer, "check", counting)
    return counts


@pytest.mark.parametrize(("form", "bits"), [(GPTQ, 5), (MXFP4, 4.25)])
@pytest.mark.parametrize("tokens", [1, 8])
def test_each_chosen_expert_is_read_once_and_no_other(moved, form, bits, tokens):
    layer, _ = layer_of([expert_of(form, size=512, inner=512) for _ in range(4)])
    logits = torch.arange(4, device="cuda").repeat(tokens, 1).half()
    layer.mix(randn(tokens, 512).half(), logits, randn(tokens, 512))
    assert moved["W"] + moved["GROUPS"] == TOP_K * 3 * 512 * 512 * bits / 8


def test_a_step_reads_and_writes_the_recurrent_state_once(moved):
    check_recurrent(TINY, kernels_at("eager", torch.float16), torch.device("cuda"), lengths=(1,))
    # Two sequences take three steps each, and the first has nothing to read.
    matrices = 2 * (2 + 3) * 4 * TINY.matrix_values
    rings = 2 * 3 * 3 * 4 * 4 * TINY.ring_values  # at most four entries, read for q, k and v
    assert matrices <= moved["STATE"] <= matrices + rings / 2
