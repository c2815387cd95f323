"""Linear layers with adapters, against the formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from colab_llm.kernels.cpu.backend import NumbaBackend
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.low_rank import AdapterSelection, Update
from colab_llm.kernels.reference.backend import EXACT

RANKS = st.lists(st.integers(1, 20), min_size=4, max_size=4)
ADAPTERS = st.lists(st.integers(0, 2), min_size=1, max_size=9)


@pytest.mark.parametrize("kernels", [EXACT, NumbaBackend(torch.float32)], ids=["torch", "numba"])
@settings(max_examples=25)
@given(n=st.integers(1, 150), k=st.integers(1, 70), ranks=RANKS, adapters=ADAPTERS)
def test_each_row_gets_its_own_adapters_updates_at_any_size(kernels, n, k, ranks, adapters):
    torch.manual_seed(0)
    weights, x = torch.randn(2, n, k), torch.randn(len(adapters), k)
    merged, updates = weights.flatten(0, 1).repeat(3, 1, 1), []
    for (adapter, start), rank in zip([(1, 0), (1, n), (2, 0), (2, n)], ranks, strict=True):
        a, b = torch.randn(rank, k).half().float(), torch.randn(n, rank).half().float()
        updates.append(Update(adapter, start, a, b))
        merged[adapter, start : start + n] += b @ a
    selection = AdapterSelection()
    layer = kernels.adapted_linear([Projection(w) for w in weights], None, updates, selection)
    selection.use(torch.tensor(adapters, dtype=torch.int32))
    want = torch.einsum("tnk,tk->tn", merged[adapters], x)
    torch.testing.assert_close(layer.project(x), want, atol=1e-3, rtol=1e-4)
