"""What the images in a step's chunks add to its batch. Such a step runs without a graph."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from colab_llm.kernels.batch import Batch, ImageRows
from colab_llm.kernels.blocks import Chunk


def with_images(batch: Batch, chunks: Sequence[Chunk]) -> Batch:
    total, device = len(batch.tokens), batch.tokens.device
    rope_positions, ahead = np.zeros((total, 3), np.int32), np.zeros(total, np.int32)
    rows, embeddings, both_ways = [], [], None
    for chunk, span in zip(chunks, batch.spans, strict=True):
        start, end, to_row = span.position, span.position + span.length, span.row - span.position
        own, shift = rope_positions[span.row : span.row + span.length], chunk.rope_shift
        own[:] = np.arange(start, end)[:, None] + shift
        for image in chunk.images:
            first, last = (bisect_left(image.positions, each) for each in (start, end))
            positions = np.array(image.positions[first:last], np.int64)
            rows.append(positions + to_row)
            embeddings.append(image.embeddings[first:last])
            if image.grid:
                row, column = np.divmod(np.arange(first, last), image.grid[1])
                own[positions - start] = image.start + shift + np.stack([0 * row, row, column], 1)
                own[image.end - start :] += image.rope_shift - shift
                shift = image.rope_shift
            if both_ways := image.both_ways:
                ahead[rows[-1]] = image.end - 1 - positions
    sees = torch.from_numpy(ahead).to(device) if both_ways else None
    images = ImageRows(
        torch.from_numpy(np.concatenate(rows)).to(device),
        torch.cat(embeddings).to(device).float(),
        torch.from_numpy(rope_positions).to(device),
    )
    return replace(
        batch, images=images, ahead=sees if both_ways == "all" else None, window_ahead=sees
    )
