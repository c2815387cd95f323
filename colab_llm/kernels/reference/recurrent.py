"""The gated delta rule in plain torch, a sequence at a time and in its chunked form."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from colab_llm.kernels.batch import Batch, Span
from colab_llm.kernels.blocks import STATE_RING
from colab_llm.kernels.recurrent import DeltaWeights, split_state

CHUNK = 64  # tokens that are solved for at once


def gated_delta(
    qkvz: Tensor, ba: Tensor, state: Tensor, batch: Batch, weights: DeltaWeights
) -> Tensor:
    shape = weights.shape
    matrices, rings = split_state(state, shape)
    inputs = torch.cat([qkvz[:, : shape.channels], ba], 1).float()
    mixed = [
        _advance(
            inputs[span.row :][: span.length], matrices[span.slot], rings[span.slot], span, weights
        )
        for span in batch.spans
    ]
    normed = torch.rms_norm(torch.cat(mixed), weights.norm.shape, weights.norm, weights.eps)
    return (normed.flatten(1) * silu(qkvz[:, shape.channels :].float())).to(qkvz.dtype)


def _advance(
    inputs: Tensor, stored: Tensor, ring: Tensor, span: Span, weights: DeltaWeights
) -> Tensor:
    """[tokens, value heads, value size]. It updates the sequence's matrices and ring."""
    shape, start, end = weights.shape, span.position - span.lag, span.position + span.length
    earlier = torch.arange(start - shape.taps + 1, span.position, device=ring.device)
    inputs = torch.cat([ring[earlier % STATE_RING].where(earlier[:, None] >= 0, 0), inputs])
    latest = torch.arange(max(span.position, end - STATE_RING), end, device=ring.device)
    ring[latest % STATE_RING] = inputs[-len(latest) :]
    operands = _operands(inputs, weights)
    stored = stored.unflatten(1, (shape.key_size, shape.value_size))
    matrix, outputs = stored if start else torch.zeros_like(stored), []
    committed = end - span.drafts - start
    for first, last in pairwise(sorted({*range(0, committed, CHUNK), committed, end - start})):
        output, matrix = _chunk(matrix, *(each[:, first:last] for each in operands))
        outputs.append(output)
        if last == committed:
            stored.copy_(matrix)
    return torch.cat(outputs, 1)[:, span.lag :].transpose(0, 1)


def _operands(inputs: Tensor, weights: DeltaWeights) -> list[Tensor]:
    """q, k, v, beta and the log of the decay, each as [value heads, tokens, size or 1]."""
    shape = weights.shape
    windows = inputs[:, : shape.channels].unfold(0, shape.taps, 1)
    keys = shape.key_heads * shape.key_size
    qk, v = silu((windows * weights.taps.T).sum(2)).tensor_split([2 * keys], 1)
    qk = qk.unflatten(1, (-1, shape.key_size))
    qk = qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(shape.value_heads // shape.key_heads, 1).chunk(2, 1)
    b, a = inputs[shape.taps - 1 :, shape.channels :].chunk(2, 1)
    decay = weights.decay_rate * softplus(a + weights.decay_bias)
    v = v.unflatten(1, (-1, shape.value_size))
    operands = q * shape.key_size**-0.5, k, v, b.sigmoid()[..., None], decay[..., None]
    return [each.transpose(0, 1) for each in operands]


def _chunk(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens' outputs, and the matrix after them. Their updates solve a triangular system."""
    since_start = decay.cumsum(1)
    between = (since_start - since_start.mT).tril().exp().tril()
    wanted = beta * (v - since_start.exp() * (k @ matrix))
    system = beta * (k @ k.mT) * between
    updates = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    output = since_start.exp() * (q @ matrix) + (q @ k.mT * between) @ updates
    whole = since_start[:, -1:]
    return output, whole.exp() * matrix + (k * (whole - since_start).exp()).mT @ updates
