"""Experts as separate linear layers, chosen on the host."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from colab_llm.kernels.experts import ExpertLayer, Routing
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.shapes import Shape


class SeparateExperts(ExpertLayer):
    waits_for_device = True

    def __init__(self, layers: Sequence[tuple[Linear, Linear]], routing: Routing) -> None:
        super().__init__()
        self._layers, self._routing = layers, routing
        self._children = nn.ModuleList(linear for pair in layers for linear in pair)

    def mix(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        count, logits = len(self._layers), logits.float()
        mixed = mix_by_expert(x, *route(logits[:, :count], self._routing), self._run)
        if shared is not None:
            mixed += shared * logits[:, count:].sigmoid()
        return mixed if residual is None else residual + mixed

    def shapes(self, wide: bool = False) -> Iterator[Shape]:
        for pair in self._layers:
            for linear in pair:
                yield from linear.shapes(wide=wide)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate_up, down = self._layers[expert]
        return down.project(gate_up.project(x))


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, both [T, k]."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    chosen = (scores + routing.bias).topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale[chosen]


def mix_by_expert(
    x: Tensor, chosen: Tensor, weights: Tensor, run: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Each expert runs once, on all the tokens that chose it."""
    in_order, order = chosen.flatten().sort(stable=True)
    experts, counts = torch.stack(in_order.unique_consecutive(return_counts=True)).tolist()
    inputs = x[order // chosen.shape[1]].split(counts)
    outputs = torch.cat([run(expert, rows) for expert, rows in zip(experts, inputs, strict=True)])
    by_token: Tensor = outputs[order.argsort()].unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(1)
