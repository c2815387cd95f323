"""The launches on either side of the experts' matmuls: choose and sort, and then combine.

A pair is a token and one of its choices, numbered `token * top_k + choice`. A job is up to
`Routes.block` pairs of one expert, for which the matmul reads that expert's weights once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from colab_llm.kernels.experts import Routing

SMALL_BLOCK, LARGE_BLOCK = 8, 32  # pairs in a job
SPARSE = 6  # the most pairs an expert, on average, for which jobs are small
COLUMNS = tl.constexpr(256)  # that a program combines


class Routes(NamedTuple):
    """All are int32 but `weights`. Atomics order the jobs and members, which changes no result."""

    chosen: Tensor  # [T, top_k]: each pair's expert
    weights: Tensor  # float32 [T, top_k]
    counts: Tensor  # [1 + experts]: the jobs, then each expert's pairs
    members: Tensor  # [experts, T]: each expert's pairs
    jobs: Tensor  # [the most that there can be, 2]: an expert, and the first of its members
    block: int


def route(logits: Tensor, routing: Routing, counts: Tensor) -> Routes:
    """`counts` must be zeros, as `combine` leaves them."""
    tokens, experts, top_k = len(logits), len(routing.bias), routing.top_k
    pairs = tokens * top_k
    block = SMALL_BLOCK if pairs <= SPARSE * experts else LARGE_BLOCK
    routes = Routes(
        chosen=counts.new_empty(tokens, top_k),
        weights=counts.new_empty(tokens, top_k, dtype=torch.float32),
        counts=counts,
        members=counts.new_empty(experts, tokens),
        jobs=counts.new_empty(min(pairs, experts + pairs // block), 2),
        block=block,
    )
    _route[(tokens,)](
        *(logits, routing.bias, routing.scale, *routes, logits.stride(0), experts),
        *(int(routing.normalize), top_k, routing.sigmoid),
        *(max(256, triton.next_power_of_2(experts)), max(32, triton.next_power_of_2(top_k))),
        num_warps=1,
    )
    return routes


def combine(
    outputs: Tensor, routes: Routes, logits: Tensor, residual: Tensor | None, shared: Tensor | None
) -> Tensor:
    """From each pair's `outputs` to float32 [T, size]."""
    (tokens, top_k), size = routes.chosen.shape, outputs.shape[1]
    y = outputs.new_empty(tokens, size)
    _combine[tokens, triton.cdiv(size, COLUMNS.value)](
        *(outputs, routes.weights, routes.counts, logits, residual, shared, y),
        *(size, logits.stride(0), len(routes.members), top_k),
    )
    return y


@triton.jit(do_not_specialize=["block", "stride", "experts", "normalize"])
def _route(
    LOGITS: tl.tensor,
    BIAS: tl.tensor,
    SCALE: tl.tensor,
    CHOSEN: tl.tensor,
    WEIGHTS: tl.tensor,
    COUNTS: tl.tensor,
    MEMBERS: tl.tensor,
    JOBS: tl.tensor,
    block: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    normalize: tl.tensor,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    token, expert, choice = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, CHOICES)
    exists, live = expert < experts, choice < TOP_K
    logits = tl.load(LOGITS + token * stride + expert, exists, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranks = scores + tl.load(BIAS + expert, exists, 0.0)
    # Even NaN must choose experts that exist, and none twice.
    ranks = tl.where(exists, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))
    chosen, weights = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for turn in range(TOP_K):
        best = tl.argmax(ranks, 0)
        chosen = tl.where(choice == turn, best, chosen)
        weights = tl.where(choice == turn, tl.sum(tl.where(expert == best, scores, 0)), weights)
        ranks = tl.where(expert == best, -float("inf"), ranks)
    pair = token * TOP_K + choice
    member = tl.atomic_add(COUNTS + 1 + chosen, 1, live, "relaxed")
    opens = live & (member % block == 0)
    job = tl.atomic_add(COUNTS + 0 * choice, 1, opens, "relaxed")
    weights /= tl.where(normalize != 0, tl.sum(weights) + 1e-20, 1.0)
    tl.store(WEIGHTS + pair, weights * tl.load(SCALE + chosen), live)
    tl.store(CHOSEN + pair, chosen, live)
    tl.store(MEMBERS + chosen * tl.num_programs(0) + member, pair, live)
    tl.store(JOBS + 2 * job, chosen, opens)
    tl.store(JOBS + 2 * job + 1, member, opens)


@triton.jit(do_not_specialize=["size", "stride", "experts"])
def _combine(
    OUTPUTS: tl.tensor,
    WEIGHTS: tl.tensor,
    COUNTS: tl.tensor,
    LOGITS: tl.tensor,
    RESIDUAL: tl.tensor,
    SHARED: tl.tensor,
    Y: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    token, i = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    y, inside = tl.zeros((COLUMNS,), tl.float32), i < size
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        y += tl.load(WEIGHTS + pair) * tl.load(OUTPUTS + pair * size + i, inside, 0.0)
    if SHARED is not None:
        gate = tl.sigmoid(tl.load(LOGITS + token * stride + experts).to(tl.float32))
        y += gate * tl.load(SHARED + token * size + i, inside, 0.0)
    if RESIDUAL is not None:
        y += tl.load(RESIDUAL + token * size + i, inside, 0.0)
    tl.store(Y + token * size + i, y, inside)
    if token + tl.program_id(1) == 0:
        for start in range(0, experts + 1, COLUMNS):
            tl.store(COUNTS + start + i, 0, start + i <= experts)
