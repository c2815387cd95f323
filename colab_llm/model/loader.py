"""From a config and a checkpoint to a decoder: fills transformers' module tree, layer by layer."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedConfig

from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.batch import Batch, Chunk, pack
from colab_llm.kernels.blocks import PAGE, SCRATCH_PAGE
from colab_llm.kernels.checks import AttentionShape, agree
from colab_llm.kernels.linear import Linear
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.decoder import Decoder
from colab_llm.model.layers.attention import PAGED, Step
from colab_llm.model.layers.fused import FAMILIES, FusedLayer, Norm, attention_shape
from colab_llm.model.layers.longrope import swap_longrope
from colab_llm.model.layers.norms import fuse_norms
from colab_llm.model.layers.swaps import fill
from colab_llm.model.paths import fastest_path
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.tree import Halves, empty_tree, layers_of, use_attention
from colab_llm.model.weights import Weights

Linears = list[tuple[Linear, bool]]  # each with whether it is given a residual to add


def load_decoder(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    reader: Reader | None,
    kernels: Kernels,
    report: Callable[[float], None] = lambda _: None,
    quantize: bool = False,
    check: Callable[[Linears, bool], None] = lambda *_: None,
) -> Decoder:
    """`check` is given linear layers before they first run, and whether that is on float32."""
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
    check(linears(tree), not attention)
    decoder = Decoder(
        halves=Halves(tree, tree),
        kernels=kernels,
        vocabulary=embedding.weight.shape[0],
        tied=tied,
        longrope=longrope,
        cache_dtype=kernels.dtype,
    )
    if not attention:
        decoder = fastest_path(decoder)
        return replace(decoder, norms=fuse_norms(tree, kernels))
    if kernels.dtype == torch.float16:
        fused = cast(list[FusedLayer], list(layers))
        wide = {tree.lm_head.linear}  # DoLa gives the head float32
        for each, shape in zip(fused, attention, strict=True):
            each.widen_where_needed(shape)
            wide.update([each.out] * each.wide_attention, [each.gate_up, each.down] * each.wide_mlp)
        check([(each, adds) for each, adds in linears(tree) if each in wide], True)
    use_attention(tree, PAGED)
    tree.model.norm = Norm(tree.model.norm, "model.norm", weights, kernels)
    halves, norms = Halves(tree, tree.model), {tree.config.hidden_size}
    return replace(decoder, halves=halves, attention=attention, norms=norms, fused=True)


def linears(tree: nn.Module) -> Linears:
    fused = [each for each in tree.modules() if isinstance(each, FusedLayer)]
    adding = {linear for layer in fused for linear in (layer.out, layer.down)}
    return [(each, each in adding) for each in tree.modules() if isinstance(each, Linear)]


def _fused_attention(tree: Any, weights: Weights) -> list[AttentionShape] | None:
    """None unless the fused layer computes what it would replace. It does not for, say, a GELU."""
    exact, device, first = Kernels(torch.float32), weights.device, tree.model.layers[0]
    packed, spans = pack([Chunk([0] * 4, 0, [SCRATCH_PAGE])], 4)
    batch = Batch.view(torch.from_numpy(packed).to(device), 4, spans)
    x = torch.randn(1, 4, tree.config.hidden_size, device=device)
    angles = tree.model.rotary_emb(x, batch.positions[None])
    shapes = [attention_shape(layer.self_attn, angles[0].shape[-1]) for layer in tree.model.layers]
    cache = x.new_empty(1, 2, shapes[0].kv_heads, PAGE, shapes[0].size)

    def change(build: Callable[[Any, str, Weights, Kernels], nn.Module]) -> torch.Tensor:
        layer = copy.deepcopy(first)
        use_attention(layer, PAGED)
        step = Step(batch, iter([(shapes[0], cache)]), {}, exact)
        built = build(layer, "model.layers.0", weights, exact)
        output: torch.Tensor = built(x, position_embeddings=angles, step=step)
        return output - x

    # Qwen2's large biases magnify rounding.
    return shapes if agree(change(FusedLayer), change(fill), tolerance=5e-3) else None
