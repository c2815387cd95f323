"""From a config and a checkpoint to a model: fills transformers' module tree, layer by layer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedConfig

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.shapes import Shape
from colab_llm.model.adapted import check_adapters
from colab_llm.model.base import Model
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.fused import FusedModel, matches_transformers, read_ropes
from colab_llm.model.layers.fused import FusedLayer
from colab_llm.model.layers.longrope import swap_longrope
from colab_llm.model.layers.norms import fuse_norms
from colab_llm.model.layers.source import ModuleWeights
from colab_llm.model.layers.spec import fusable_specs
from colab_llm.model.layers.swaps import fill
from colab_llm.model.paged import PagedModel
from colab_llm.model.paths import fastest_path
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.tree import empty_tree, layers_of
from colab_llm.model.weights import OpenWeights, Weights


def load_model(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    reader: Reader | None,
    kernels: KernelBackend,
    report: Callable[[float], None] = lambda _: None,
    quantize: bool = False,
    self_test: Callable[[Iterable[Shape]], None] = lambda _: None,
    open_weights: OpenWeights = Weights,
) -> Model:
    """`self_test` is given the shapes of the kernels before they first run."""
    tree = empty_tree(config)
    weights, (path, layers) = open_weights(tree, checkpoint, reader, quantize), layers_of(tree)
    embedding, head = tree.get_input_embeddings(), tree.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    # Before the layers, since the head needs the most room to load.
    fill(tree, "", weights, kernels, done={path})
    self_test(_linear_shapes(tree, wide=True))  # DoLa gives any head float32
    common: dict[str, Any] = {"tied": tied, "vocabulary": embedding.weight.shape[0]}
    common["longrope"] = swap_longrope(tree, weights.device)
    specs = fusable_specs(tree)
    if specs:
        ropes, unpacked = read_ropes(tree.model, specs), weights.as_stored()
        specs = (
            specs if matches_transformers(tree, specs, unpacked, ropes=ropes, **common) else None
        )
    for index, layer in enumerate(layers):
        if specs:
            layers[index] = FusedLayer(
                specs[index], ModuleWeights(layer, f"{path}.{index}", weights), kernels
            )
        else:
            layers[index] = fill(layer, f"{path}.{index}", weights, kernels)
        report((index + 1) / len(layers))
    weights.require_all_read()
    model: Model
    if specs:
        self_test(_linear_shapes(tree, wide=False))
        if kernels.dtype == torch.float16:
            for each in cast(list[FusedLayer], list(layers)):
                each.widen_where_needed()
            self_test(_linear_shapes(layers, wide=False))
        norm = ModuleWeights(tree.model, "model", weights).norm("norm", kernels.dtype)
        model = FusedModel.of(specs, norm, ropes, tree=tree, kernels=kernels, **common)
    else:
        self_test(_linear_shapes(layers, wide=True))
        unfused = fastest_path(PagedModel(tree=tree, kernels=kernels, backbone=tree, **common))
        model = replace(unfused, norms=fuse_norms(tree, kernels))
    self_test(model.shapes())
    model = replace(model, selection=weights.selection)
    check_adapters(model)
    return model


def _linear_shapes(module: nn.Module, wide: bool) -> Iterator[Shape]:
    if isinstance(module, FusedLayer):
        yield from module.linear_shapes()
    elif isinstance(module, Linear):
        yield from module.shapes(wide=wide)
    else:
        for child in module.children():
            yield from _linear_shapes(child, wide)
