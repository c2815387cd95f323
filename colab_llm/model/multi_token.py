"""Qwen3.5's multi-token head: one more layer, which predicts the token after the next.

It takes a token with the model's last hidden state for the position before it. vLLM keeps such a
pair at that earlier position. Here it is at the token's own, so that a block's keys depend on no
later token and the prefix cache can share them. The rope sees only distances, which are the same.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.shapes import AttentionShape, Shape
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.fused import FusedModel
from colab_llm.model.layers.fused import FusedLayer
from colab_llm.model.layers.source import ModuleWeights, Norm
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.tree import empty_tree
from colab_llm.model.weights import Weights


@dataclass(frozen=True, kw_only=True)
class MultiTokenHead(FusedModel):
    """It shares the model's embedding and LM head."""

    layer: FusedLayer
    input_norms: tuple[Norm, Norm]  # of the embedding, and of the hidden state
    join: Linear
    earlier: Tensor  # [rows, hidden size]: each token's hidden state, written before a step

    @cached_property
    def layers(self) -> nn.ModuleList:
        return nn.ModuleList([self.layer])

    def _inputs(self, batch: Batch) -> list[Tensor]:
        x, *rest = super()._inputs(batch)
        halves = zip((x, self.earlier[: len(x)]), self.input_norms, strict=True)
        joined = torch.cat([self.kernels.rms_norm(half, *norm) for half, norm in halves], 1)
        return [self.join.project(joined).float(), *rest]


def load_head(
    model: FusedModel,
    checkpoint: Checkpoint,
    reader: Reader | None,
    quantize: bool,
    rows: int,
    self_test: Callable[[Iterable[Shape]], None],
) -> MultiTokenHead:
    """`rows` is the most tokens in a step."""
    tree, kernels = empty_tree(model.tree.config), model.kernels
    index = [isinstance(spec.mixer, AttentionShape) for spec in model.specs].index(True)
    size, weights = tree.config.hidden_size, Weights(tree, checkpoint, reader, quantize)
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    modules = dict.fromkeys(norms, tree.model.norm)
    modules["fc"] = nn.Linear(2 * size, size, bias=False, device="meta")
    source = ModuleWeights(nn.ModuleDict(modules), "mtp", weights)
    of_embedding, of_hidden, last = (source.norm(name, kernels.dtype) for name in norms)
    spec = model.specs[index]
    layer = FusedLayer(
        spec, ModuleWeights(tree.model.layers[index], "mtp.layers.0", weights), kernels
    )
    join = kernels.linear(source.projections("fc"))
    self_test([*join.shapes(), *layer.linear_shapes()])
    return MultiTokenHead.of(
        *([spec], last, model.ropes),
        **{name: getattr(model, name) for name in ("tree", "kernels", "vocabulary", "tied")},
        longrope=None,
        layer=layer,
        input_norms=(of_embedding, of_hidden),
        join=join,
        earlier=torch.zeros(rows, size, device=model.device),
    )
