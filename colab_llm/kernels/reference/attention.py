"""Rotary embedding, cache store and paged attention in plain torch, on SDPA."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from colab_llm.kernels.backend import Rotary
from colab_llm.kernels.batch import Batch, Span
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.kernels.kv_cache import decode, encode
from colab_llm.kernels.shapes import PLAIN_QKV, QkvLayout

GROUP_TOKENS = 1 << 15  # bounds the keys and values that one gather copies
SCORED_QUERIES = 128  # bounds the scores that are held at once, where SDPA cannot be used


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(weight.dtype)


def rotate_and_store(
    qkv: Tensor, cache: Tensor, batch: Batch, rotary: Rotary | None, layout: QkvLayout = PLAIN_QKV
) -> None:
    kv_heads = cache.shape[2]
    queries, _ = split_queries(qkv, kv_heads, layout)
    stored = qkv[:, qkv.shape[1] - layout.stored * kv_heads :]
    keys, values = stored[:, :kv_heads], stored[:, -kv_heads:]
    if rotary:
        if rotary.value_norm:
            values = torch.rms_norm(values.float(), values.shape[2:], eps=rotary.eps)
        queries.copy_(_rotated(queries, rotary, 0))
        keys = _rotated(keys, rotary, 1)
    if not layout.stored:
        return
    if ("store", kv_heads) not in batch.memo:
        batch.memo["store", kv_heads] = (
            _slots(batch, slice(None), batch.positions[:, None], kv_heads)[..., 0],
        )
    rows = encode(torch.cat([keys, values.to(keys.dtype)], 1), cache.dtype)
    cache.flatten(0, 3).index_put_(batch.memo["store", kv_heads], rows)


def split_queries(qkv: Tensor, kv_heads: int, layout: QkvLayout) -> tuple[Tensor, Tensor | None]:
    """Views of the queries and of any gates, each [T, heads, head size]."""
    both = qkv[:, : qkv.shape[1] - layout.stored * kv_heads]
    return (both[:, ::2], both[:, 1::2]) if layout.gated else (both, None)


def _rotated(heads: Tensor, rotary: Rotary, norm: int) -> Tensor:
    if rotary.norms is not None:
        heads = rms_norm(heads, rotary.norms[norm], rotary.eps)
    half = rotary.cos.shape[1] // 2
    cos, sin = rotary.cos[:, None, :half], rotary.sin[:, None, :half]
    turning, rest = heads[..., : 2 * half], heads[..., 2 * half :]
    low, high = (
        (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, 2)
    )
    pairs = torch.stack([low * cos - high * sin, high * cos + low * sin], 2 + rotary.interleaved)
    return torch.cat([pairs.flatten(2).to(heads.dtype), rest], 2)


def attend(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    layout: QkvLayout = PLAIN_QKV,
) -> Tensor:
    heads = layout.heads(qkv.shape[1], cache.shape[2])
    out = qkv.new_empty(len(qkv), heads, qkv.shape[2])
    attend_spans(out, qkv, cache, batch, batch.spans, scale, window, softcap, sinks, layout)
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
    sinks: Tensor | None,
    layout: QkvLayout,
) -> None:
    kv_heads, (_, heads, size) = cache.shape[2], out.shape
    all_queries, gates = split_queries(qkv, kv_heads, layout)
    alike = (kv_heads, window, bool(softcap), sinks is not None, out.dtype)
    if alike not in batch.memo:
        batch.memo[alike] = list(_plan(batch, spans, *alike))
    rows = cache.flatten(0, 3)
    for group in batch.memo[alike]:
        stored = decode(rows.index_select(0, group.slots), out.dtype)
        keys, values = stored.view(group.sequences, 2, kv_heads, -1, size).unbind(1)
        queries = all_queries[group.rows].reshape(-1, kv_heads, heads // kv_heads, size)
        if group.is_chunk:
            # On a T4 `enable_gqa` falls to the math kernel, so the heads that share keys pose as a
            # batch. As heads, their stride of 0 would make the efficient kernel misread a mask.
            queries = queries.transpose(0, 2)
        if sinks is not None:
            own = sinks.view(1, kv_heads, -1, 1) / scale
            own = own.transpose(0, 2) if group.is_chunk else own
            queries, keys, values = _with_sink(queries, keys, values, own)
        if softcap:
            result = _by_scores(
                queries, keys, values, group.mask, scale, softcap, sinks is not None
            )
        else:
            keys, values = (each.expand(len(queries), -1, -1, -1) for each in (keys, values))
            result = scaled_dot_product_attention(queries, keys, values, group.mask, scale=scale)
        result = (result.transpose(0, 2) if group.is_chunk else result)[..., :size].flatten(1, 2)
        out[group.rows] = result if gates is None else result * gates[group.rows].sigmoid()


def _with_sink(
    queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """With a first key of no value, whose product with a query is that head's sink.

    They meet in a new dimension. A mask could do it too, but would hold every head's scores.
    """
    size = queries.shape[3]
    queries = pad(queries, (0, 8))  # SDPA's fast kernels take multiples of 8
    keys, values = pad(keys, (0, 8, 1, 0)), pad(values, (0, 8, 1, 0))
    queries[..., size : size + 1] = sinks
    keys[:, :, 0, size] = 1
    return queries, keys, values


def _by_scores(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float,
    has_sink: bool,
) -> Tensor:
    """Attention with a softcap, which SDPA cannot do."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -torch.inf)
    pieces = []
    masks = mask.expand(*queries.shape[:3], -1).split(SCORED_QUERIES, 2)
    for piece, hidden in zip(queries.split(SCORED_QUERIES, 2), masks, strict=True):
        scores = ((piece * (scale / softcap)) @ keys.mT).float()  # float16 holds these
        scores[..., int(has_sink) :].tanh_()
        pieces.append(scores.mul_(softcap).add_(hidden).softmax(3).to(values.dtype) @ values)
    return torch.cat(pieces, 2)


@dataclass(frozen=True)
class _Group:
    """One call of SDPA: a chunk of one prompt, or the single tokens of several sequences."""

    is_chunk: bool
    sequences: int
    rows: slice | Tensor
    slots: Tensor  # [sequences * 2 * KV heads * keys]
    mask: Tensor


def _plan(
    batch: Batch,
    spans: Sequence[Span],
    kv_heads: int,
    window: int | None,
    needs_scores: bool,
    has_sink: bool,
    dtype: torch.dtype,
) -> Iterator[_Group]:
    device = batch.blocks.device
    for row, length, position, *_ in (span for span in spans if span.length > 1):
        end, rows = position + length, slice(row, row + length)
        seen = torch.arange(max(0, position + 1 - (window or end)), end, device=device)
        mask: Tensor = causal_lower_right(length, has_sink + len(seen))
        if needs_scores or (window and end > window) or batch.ahead is not None:
            age = batch.positions[rows, None] - seen
            least = 0 if batch.ahead is None else -batch.ahead[rows, None]
            mask = pad((age >= least) & (age < (window or end)), (int(has_sink), 0), value=True)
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
        padding = pad(torch.where(seen < 0, -torch.inf, 0), (int(has_sink), 0)).to(dtype)[
            :, None, None
        ]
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
