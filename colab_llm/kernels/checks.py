"""Each Triton kernel against its plain-torch twin, on random data of a model's own shapes.

The checks run every variant that serving will, so that nothing is left to compile in mid-request.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from colab_llm.errors import EngineError
from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.batch import Batch, Chunk, pack
from colab_llm.kernels.blocks import FLAT_TOKENS, PAGE, pages_for
from colab_llm.kernels.kv_cache import decode, encode
from colab_llm.kernels.reference.attention import Rotary

TOLERANCE = 0.02  # of a row's largest value: rounding is near 0.001, a wrong index near 1


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    size: int
    window: int | None = None
    norms: bool = False
    softcap: float | None = None
    rotated: int = 0  # dimensions that our kernel rotates: none, if transformers' own layer does
    reuses: int | None = None  # the earlier call whose keys and values this one reads


def agree(got: Tensor, want: Tensor, tolerance: float = TOLERANCE) -> bool:
    """False for NaN too."""
    error = (got.float() - want.float()).abs().amax(-1)
    return bool((error <= tolerance * want.float().abs().amax(-1)).all())


def require_agreement(what: str, got: Tensor, want: Tensor) -> None:
    if not agree(got, want):
        raise EngineError(f"{what} gave a wrong result")


def check_norm(size: int, dtype: torch.dtype, kernels: Kernels, device: torch.device) -> None:
    x, weight = torch.randn(3, size, device=device), torch.randn(size, device=device).to(dtype)
    want = Kernels(torch.float32).rms_norm(x, weight, 1e-5)
    require_agreement("the norm kernel", kernels.rms_norm(x, weight, 1e-5), want)


def check_attention(
    shape: AttentionShape,
    kernels: Kernels,
    device: torch.device,
    stored_as: torch.dtype = torch.float16,
) -> None:
    randn, twin = partial(torch.randn, device=device), Kernels(torch.float32)
    # Page edges, more pages than splits, and a context past the window if that is within reach.
    window = shape.window if shape.window and shape.window <= 8192 else 0
    ends = (5 + FLAT_TOKENS, 1, PAGE, PAGE + 1, max(40 * PAGE, window + 20))
    counts = [pages_for(end) for end in ends]
    tables = [each.tolist() for each in (torch.randperm(sum(counts)) + 1).split(counts)]
    singles = [Chunk([0], end - 1, table) for end, table in zip(ends[1:], tables[1:], strict=True)]
    for length in (2, FLAT_TOKENS):  # a chunk that the kernel takes, and one left to SDPA
        rows = len(singles) + length
        packed, spans = pack([*singles, Chunk([0] * length, 5, tables[0])], rows)
        batch = partial(Batch.view, torch.from_numpy(packed).to(device), rows, spans)
        qkv = randn(rows, shape.heads + 2 * shape.kv_heads, shape.size).half()
        cache = encode(randn(sum(counts) + 1, 2, shape.kv_heads, PAGE, shape.size), stored_as)
        angle = randn(rows, shape.rotated // 2).repeat(1, 2) * 3
        norms = (1 + randn(2, shape.size) / 4).half() if shape.norms else None
        rotary = Rotary(angle.cos(), angle.sin(), norms, 1e-6) if shape.rotated else None
        want_qkv, want_cache = qkv.float(), decode(cache, torch.float32)
        twin.rotate_and_store(want_qkv, want_cache, batch(), rotary)
        kernels.rotate_and_store(qkv, cache, batch(), rotary)
        require_agreement("the rotary kernel", decode(cache, torch.float32), want_cache)
        # A softcap shows only on scores near it.
        how = ((shape.softcap or 8) / 8 * shape.size**-0.5, shape.window, shape.softcap)
        want = twin.attend(qkv.float(), cache, batch(), *how)
        got = kernels.attend(qkv, cache, batch(), *how)
        require_agreement("the rotary kernel", qkv[:, : shape.heads], want_qkv[:, : shape.heads])
        require_agreement("the attention kernel", got, want)
