"""What each format's weight stands for, by its makers' formula and none of our code."""

import numpy as np
import torch

from colab_llm.kernels.quantized import QuantizedWeight


def dense(weight):
    """The float32 [N, K] that a weight stands for, worked out one bit or code at a time."""
    if torch.is_tensor(weight):
        return weight.float()
    return (dense_codes if isinstance(weight, QuantizedWeight) else dense_trellis)(weight)


def dense_codes(weight):
    device = weight.codes.device
    group = torch.arange(weight.shape[1], device=device) // weight.group
    if weight.bits == 8 and weight.levels:
        values = weight.codes.view(torch.float8_e4m3fn).float() / 256
    elif weight.levels:
        values = torch.tensor(weight.levels, device=device)[weight.codes.long()]
    elif weight.zero is None:
        middles = [2 ** (bits - 1) for bits, inputs in weight.runs for _ in range(inputs)]
        values = weight.codes.float() - torch.tensor(middles, device=device)
    else:
        values = weight.codes.float() - weight.zero[:, group]
    values = values * weight.scale[:, group]
    return values if weight.permutation is None else values[:, weight.permutation.argsort()]


def dense_trellis(weight):
    words = weight.rings.cpu().numpy()
    ring = np.unpackbits(words.astype(">i4").view(np.uint8), axis=2)
    tiles = np.zeros((len(words), 16, words.shape[1], 16))
    for i in range(256):
        end, (t, j) = (i + 1) * words.shape[2] // 8, divmod(i, 8)
        state = ring[..., range(end - 16, end)] @ (1 << np.arange(15, -1, -1))
        if weight.codebook == "mul1":
            total = sum(state * 0x83DCD12D >> at & 255 for at in (0, 8, 16, 24))
            value = (1024 + total) * 887 / 2**17 - 1329 / 2**7
        else:
            x = state * 0xCBAC1FED if weight.codebook == "mcg" else state * 89226354 + 64248484
            x = x & 0x8FFF8FFF ^ 0x3B603B60
            value = sum(half.astype(np.uint16).view(np.float16) for half in (x, x >> 16))
        tiles[:, t // 4 + j // 4 * 8, :, t % 4 * 2 + j % 2 + j // 2 % 2 * 8] = value
    signs = 1 - 2.0 * (np.bitwise_count(np.arange(128)[:, None] & np.arange(128)) % 2)
    left, right = (np.kron(np.eye(size // 8), signs / 128**0.5) for size in words.shape[:2])
    rotated = torch.from_numpy(left @ tiles.reshape(len(left), -1) @ right).float()
    whole = weight.output_scale.cpu()[:, None] * rotated * weight.input_scale.cpu()
    return whole[: weight.shape[0], : weight.shape[1]].to(weight.rings.device)
