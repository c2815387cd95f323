"""Rotary embedding, cache store and paged attention in plain torch, on SDPA.

`qkv` is [T, heads + 2 * KV heads, head size] throughout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch, Span
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.kernels.kv_cache import decode, encode
from colab_llm.kernels.reference.attention_sparse import SparseAttention

GROUP_TOKENS = 1 << 15  # bounds the keys and values that one gather copies
CAPPED_QUERIES = 128  # bounds the scores that are held at once, where SDPA cannot be used


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(weight.dtype)


def rotate_and_store(qkv: Tensor, cache: Tensor, batch: Batch, rotary: Rotary | None) -> None:
    kv_heads = cache.shape[2]
    if rotary:
        qk = qkv[:, :-kv_heads]
        if rotary.norms is not None:
            for part, weight in zip(qk.tensor_split([-kv_heads], 1), rotary.norms, strict=True):
                part.copy_(rms_norm(part, weight, rotary.eps))
        if "rotary" not in batch.memo:
            low, high = rotary.sin.chunk(2, 1)
            batch.memo["rotary"] = rotary.cos[:, None], torch.cat([-low, high], 1)[:, None]
        cos, sin = batch.memo["rotary"]
        qk = qk[..., : cos.shape[2]]
        torch.addcmul(qk * cos, qk.roll(cos.shape[2] // 2, 2), sin, out=qk)
    if ("store", kv_heads) not in batch.memo:
        batch.memo["store", kv_heads] = (
            _slots(batch, slice(None), batch.positions[:, None], kv_heads)[..., 0],
        )
    rows = encode(qkv[:, -2 * kv_heads :], cache.dtype)
    cache.flatten(0, 3).index_put_(batch.memo["store", kv_heads], rows)


def attend(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None = None,
) -> Tensor:
    out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * cache.shape[2], qkv.shape[2])
    attend_spans(out, qkv, cache, batch, batch.spans, scale, window, softcap)
    return out


def attend_spans(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    spans: Sequence[Span],
    scale: float,
    window: int | None,
    softcap: float | None,
) -> None:
    kv_heads, (_, heads, size) = cache.shape[2], out.shape
    alike = (kv_heads, window, bool(softcap), out.dtype)
    if alike not in batch.memo:
        batch.memo[alike] = list(_plan(batch, spans, *alike))
    rows = cache.flatten(0, 3)
    in_place = cache.is_cpu and cache.dtype == torch.float32 and not softcap
    for group in batch.memo[alike]:
        if in_place and not group.is_chunk:
            if heads not in group.sparse:
                slots = group.slots.view(group.sequences, 2 * kv_heads, -1)
                group.sparse[heads] = SparseAttention(slots, group.mask, heads, len(rows))
            out[group.rows] = group.sparse[heads].attend(qkv[group.rows, :heads], rows, scale)
            continue
        stored = decode(rows.index_select(0, group.slots), out.dtype)
        keys, values = stored.view(group.sequences, 2, kv_heads, -1, size).unbind(1)
        queries = qkv[group.rows, :heads].view(-1, kv_heads, heads // kv_heads, size)
        if group.is_chunk:
            # On a T4 `enable_gqa` falls to the math kernel, so the heads that share keys pose as a
            # batch. As heads, their stride of 0 would make the efficient kernel misread a mask.
            queries = queries.transpose(0, 2)
        if softcap:
            result = _capped(queries, keys, values, group.mask, scale, softcap)
        else:
            keys, values = (each.expand(len(queries), -1, -1, -1) for each in (keys, values))
            result = scaled_dot_product_attention(queries, keys, values, group.mask, scale=scale)
        out[group.rows] = (result.transpose(0, 2) if group.is_chunk else result).flatten(1, 2)


def _capped(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float
) -> Tensor:
    """Attention whose scores are squeezed under `softcap`, which SDPA cannot do."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -torch.inf)
    pieces = []
    masks = mask.expand(*queries.shape[:3], -1).split(CAPPED_QUERIES, 2)
    for piece, hidden in zip(queries.split(CAPPED_QUERIES, 2), masks, strict=True):
        # Scaled first, so that float16 holds the products.
        scores = ((piece * (scale / softcap)) @ keys.mT).float().tanh_().mul_(softcap).add_(hidden)
        pieces.append(scores.softmax(3).to(values.dtype) @ values)
    return torch.cat(pieces, 2)


@dataclass(frozen=True)
class _Group:
    """One call of SDPA: a chunk of one prompt, or the single tokens of several sequences."""

    is_chunk: bool
    sequences: int
    rows: slice | Tensor
    slots: Tensor  # [sequences * 2 * KV heads * keys]
    mask: Tensor
    sparse: dict[int, SparseAttention] = field(default_factory=dict)  # by the number of heads


def _plan(
    batch: Batch,
    spans: Sequence[Span],
    kv_heads: int,
    window: int | None,
    capped: bool,
    dtype: torch.dtype,
) -> Iterator[_Group]:
    device = batch.blocks.device
    for row, length, position, _ in (span for span in spans if span.length > 1):
        end, rows = position + length, slice(row, row + length)
        seen = torch.arange(max(0, position + 1 - (window or end)), end, device=device)
        mask: Tensor = causal_lower_right(length, len(seen))
        if capped or (window and end > window):
            age = batch.positions[rows, None] - seen
            mask = (age >= 0) & (age < (window or end))
        slots = _slots(batch, slice(row, row + 1), seen[None], kv_heads)
        yield _Group(True, 1, rows, slots.flatten(), mask)
    for similar in _of_similar_length([span for span in spans if span.length == 1]):
        members = sorted(span.row for span in similar)
        is_run = members[-1] - members[0] < len(members)
        picked = slice(members[0], members[-1] + 1) if is_run else torch.tensor(members).to(device)
        longest = similar[0].position + 1
        age = torch.arange(min(longest, window or longest), device=device)
        seen = batch.positions[picked, None] - age
        # Padding repeats a real key: an unwritten slot may hold NaN, which no mask removes.
        slots = _slots(batch, picked, seen.clamp(min=0), kv_heads)
        padding = torch.where(seen < 0, -torch.inf, 0).to(dtype)[:, None, None]
        yield _Group(False, len(similar), picked, slots.flatten(), padding)


def _of_similar_length(spans: list[Span]) -> Iterator[list[Span]]:
    """Runs of spans, longest first, so that padding at most doubles the work."""
    run: list[Span] = []
    for span in sorted(spans, key=lambda span: -span.position):
        if run and (
            run[0].position > 2 * span.position + 64 or len(run) * run[0].position > GROUP_TOKENS
        ):
            yield run
            run = []
        run.append(span)
    if run:
        yield run


def _slots(batch: Batch, rows: slice | Tensor, positions: Tensor, kv_heads: int) -> Tensor:
    """Rows of the flat cache for `positions` [B, L] of some sequences: [B, 2 * KV heads, L]."""
    blocks = batch.blocks[batch.tables[rows, None] + positions // BLOCK_SIZE].long()
    planes = torch.arange(2 * kv_heads, device=blocks.device)[:, None]
    return (blocks[:, None] * (2 * kv_heads) + planes) * BLOCK_SIZE + positions[
        :, None
    ] % BLOCK_SIZE
