"""Rope whose factors depend on a sequence's length, for a step that holds several sequences."""

from typing import Any

import torch
from torch import Tensor, nn

from colab_llm.model.config import ropes


class LongRope(nn.Module):
    """transformers picks the factors by the step's largest position. This picks them by row."""

    def __init__(self, rotary: nn.Module, threshold: int, device: torch.device) -> None:
        super().__init__()
        self.original = rotary
        self.threshold = threshold  # the most tokens that a sequence has on the short factors
        self.long = torch.zeros(1, dtype=torch.int32, device=device)  # [T], set before each step
        like = torch.empty(0, device=device)
        # Position 1 turns by the frequencies themselves, and position 0 shows the scale.
        seen = [
            rotary(like, torch.tensor([[0, 1, last]], device=device)) for last in (1, threshold)
        ]
        angles = [torch.atan2(sin[0, 1].double(), cos[0, 1].double()) for cos, sin in seen]
        self.frequencies = torch.stack(angles).float()  # [2, rotated]
        self.scales = torch.stack([cos[0, 0] for cos, _ in seen])

    def forward(self, _: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[..., None] * self.frequencies.index_select(0, self.long)
        scales = self.scales.index_select(0, self.long)
        return angles.cos() * scales, angles.sin() * scales


def swap_longrope(tree: Any, device: torch.device) -> LongRope | None:
    for rope in ropes(tree.config):
        if rope["rope_type"] == "longrope" and hasattr(body := tree.get_decoder(), "rotary_emb"):
            swapped = LongRope(body.rotary_emb, rope["original_max_position_embeddings"], device)
            body.rotary_emb = swapped
            return swapped
    return None
