"""From a config and a checkpoint to a model: fills transformers' module tree, layer by layer."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedConfig

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import BLOCK_SIZE, NULL_BLOCK, Chunk
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.self_tests import agree
from colab_llm.kernels.shapes import AttentionShape, LinearShape, Shape
from colab_llm.model.base import Model
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.fused import FusedModel
from colab_llm.model.layers.attention import PAGED, Step
from colab_llm.model.layers.fused import FAMILIES, FusedLayer, Norm, attention_shape
from colab_llm.model.layers.longrope import swap_longrope
from colab_llm.model.layers.norms import fuse_norms
from colab_llm.model.layers.swaps import fill
from colab_llm.model.paged import PagedModel
from colab_llm.model.paths import fastest_path
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.tree import empty_tree, layers_of, use_attention
from colab_llm.model.weights import Weights


def load_model(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    reader: Reader | None,
    kernels: KernelBackend,
    report: Callable[[float], None] = lambda _: None,
    quantize: bool = False,
    self_test: Callable[[Iterable[Shape]], None] = lambda _: None,
) -> Model:
    """`self_test` is given the shapes of the kernels before they first run."""
    tree = empty_tree(config)
    weights, (path, layers) = Weights(tree, checkpoint, reader, quantize), layers_of(tree)
    embedding, head = tree.get_input_embeddings(), tree.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    # Before the layers, since the head needs the most room to load.
    fill(tree, "", weights, kernels, done={path})
    longrope = swap_longrope(tree, weights.device)
    attention = None
    if tree.config.model_type in FAMILIES:
        attention = _fused_attention(tree, Weights(tree, checkpoint, reader))  # never quantized
    build = FusedLayer if attention else fill
    for index, layer in enumerate(layers):
        layers[index] = build(layer, f"{path}.{index}", weights, kernels)
        report((index + 1) / len(layers))
    weights.require_all_read()
    self_test(_linear_shapes(tree, wide=not attention))
    common: dict[str, Any] = {"tree": tree, "kernels": kernels, "tied": tied, "longrope": longrope}
    common["vocabulary"] = embedding.weight.shape[0]
    model: Model
    if attention:
        if kernels.dtype == torch.float16:
            for each, shape in zip(cast(list[FusedLayer], list(layers)), attention, strict=True):
                each.widen_where_needed(shape)
            self_test(tree.lm_head.linear.shapes(wide=True))  # DoLa gives the head float32
            self_test(_linear_shapes(tree, wide=False))
        use_attention(tree, PAGED)
        tree.model.norm = Norm(tree.model.norm, "model.norm", weights, kernels)
        model = FusedModel(**common, attention=attention)
    else:
        unfused = fastest_path(PagedModel(**common, backbone=tree))
        model = replace(unfused, norms=fuse_norms(tree, kernels))
    self_test(model.shapes())
    return model


def _linear_shapes(module: nn.Module, wide: bool) -> Iterator[LinearShape]:
    if isinstance(module, FusedLayer):
        yield from module.shapes()
    elif isinstance(module, Linear):
        yield from module.shapes(wide=wide)
    else:
        for child in module.children():
            yield from _linear_shapes(child, wide)


def _fused_attention(tree: Any, weights: Weights) -> list[AttentionShape] | None:
    """None unless the fused layer computes what it would replace. It does not for, say, a GELU."""
    exact, device, first = EXACT, weights.device, tree.model.layers[0]
    packed, spans = pack([Chunk([0] * 4, 0, [NULL_BLOCK])], 4)
    batch = Batch.view(torch.from_numpy(packed).to(device), 4, spans)
    x = torch.randn(1, 4, tree.config.hidden_size, device=device)
    angles = tree.model.rotary_emb(x, batch.positions[None])
    shapes = [attention_shape(layer.self_attn, angles[0].shape[-1]) for layer in tree.model.layers]
    cache = x.new_empty(1, 2, shapes[0].kv_heads, BLOCK_SIZE, shapes[0].size)

    def change(build: Callable[[Any, str, Weights, KernelBackend], nn.Module]) -> torch.Tensor:
        layer = copy.deepcopy(first)
        use_attention(layer, PAGED)
        step = Step(batch, iter([(shapes[0], cache)]), {}, exact)
        built = build(layer, "model.layers.0", weights, exact)
        output: torch.Tensor = built(x, position_embeddings=angles, step=step)
        return output - x

    # Qwen2's large biases magnify rounding.
    return shapes if agree(change(FusedLayer), change(fill), tolerance=5e-3) else None
