"""Attention from single tokens on a CPU, read straight from the blocks.

Gathering keys and values for SDPA costs more than attending to them. Here the scores are a sampled
matmul against the whole cache, and the result is a weighted bag of its rows.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class SparseAttention:
    def __init__(self, slots: Tensor, padding: Tensor, heads: int, rows: int) -> None:
        """`slots` is [B, 2 * KV heads, L], of a cache's `rows`. `padding` adds to the scores."""
        sequences, planes, length = slots.shape
        share = 2 * heads // planes
        keys, values = (half.repeat_interleave(share, 1).flatten() for half in slots.chunk(2, 1))
        starts = torch.arange(sequences * heads + 1) * length
        self._values, self._starts = values, starts[:-1]
        added = padding.view(sequences, 1, length).expand(-1, heads, -1).flatten()
        with warnings.catch_warnings(action="ignore"):  # that torch's sparse layouts are in beta
            self._pattern = torch.sparse_csr_tensor(
                starts, keys, added, (sequences * heads, rows), check_invariants=False
            )

    def attend(self, queries: Tensor, cache: Tensor, scale: float) -> Tensor:
        """`queries` and the result are [B, heads, head size], and `cache` [rows, head size]."""
        flat = queries.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(self._pattern, flat, cache.T, alpha=scale).values()
        shares = scores.view(len(flat), -1).softmax(1).flatten()
        bags = embedding_bag(
            self._values, cache, self._starts, mode="sum", per_sample_weights=shares
        )
        return bags.view(queries.shape)
