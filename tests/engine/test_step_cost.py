"""What a decode step launches and reads at real models' sizes, on the T4 that only counts.

A launch is taken to read each of its operands once. Of the experts' buffer that is the share of its
jobs, and of a cache or state the sequence's own. `test_reads.py` checks those on the emulator.
"""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from colab_llm.kernels.blocks import NULL_BLOCK, Chunk, blocks_for
from colab_llm.model.layers.fused import FusedLayer
from tests.conftest import HAS_GPU
from tests.hub import model_shapes as shapes
from tests.hub.test_plan_on_a_t4 import hollow_t4  # noqa: F401
from tests.local_engine import start_on_gpu
from tests.simulated_t4.memory import tensors_in

triton = pytest.importorskip("triton")
pytestmark = [
    *(pytest.mark.once, pytest.mark.slow),
    pytest.mark.skipif(HAS_GPU, reason="it needs the simulated T4"),
]
CONTEXT = 512
# Packing thousands of experts takes minutes here. Twice the chosen ones launch and read the same.
MODELS = {
    "Qwen3.5-9B": (shapes.QWEN35_9B, 14, 1),
    "Gemma 4 12B": (shapes.GEMMA4_12B, 14, 1),
    "Gemma 4 26B-A4B": (shapes.GEMMA4_26B | {"num_experts": 10}, 18, 8 / 10),
    "gpt-oss-20b": (shapes.GPT_OSS_20B | {"num_local_experts": 8}, 18, 4 / 8),
    "Qwen3.5-35B-A3B": (shapes.QWEN35_35B | {"num_experts": 10}, 18, 8 / 10),
}


class Meter(TorchDispatchMode):
    """Counts torch's launches by itself, and Triton's when it is told of them."""

    def __init__(self):
        super().__init__()
        self.launches, self.bytes = [], 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        name, result = operation.overloadpacket.__name__, operation(*args, **(kwargs or {}))
        written = tensors_in(result)
        given = {each.untyped_storage()._cdata for each in tensors_in(args)}
        is_view = all(each.untyped_storage()._cdata in given for each in written)
        if "empty" not in name and (operation._schema.is_mutable or not is_view):
            self.launches.append(name)
            self.bytes += sum(
                t.nbytes for t in (written if name == "embedding" else tensors_in(args))
            )
        return result

    def triton(self, kernel, *args, grid, **_):
        given = dict(zip(kernel.arg_names, args, strict=True))
        self.launches.append(kernel.__name__)
        if (directory := given.get("DIRECTORY")) is not None and kernel.__name__ == "_matmul":
            # The buffer holds the scales too, and the bias is stacked like it.
            weights = given["W"].nbytes + given["BIAS"].nbytes
            self.bytes += weights * grid[0] / len(directory) + given["X"].nbytes
            return
        apart = ("CACHE", "STATE")
        self.bytes += sum(
            t.nbytes for t in tensors_in([v for k, v in given.items() if k not in apart])
        )
        if kernel.__name__ == "_attend":
            keys = min(CONTEXT, given["WINDOW"] or CONTEXT)
            self.bytes += keys * given["CACHE"][0, :, :, 0].nbytes
        if kernel.__name__ == "_delta_rule":
            self.bytes += given["STATE"][0].nbytes


def needed_bytes(config, share, cache):
    """The checkpoint's bytes that a token uses, and one sequence's cache and state."""
    method = "mxfp4" if config["model_type"] == "gpt_oss" else "gptq"
    group = 32 if config.get("enable_moe_block") else 128
    stored, total = shapes.stored_shapes(config, method), 0
    for name, shape in stored.items():
        if "embed_tokens" in name and "lm_head.weight" in stored:
            continue
        is_packed = method == "gptq" and shapes.is_quantized(name, shape)
        bits = 4 + 16 / group if is_packed else 4.25 if ".experts." in name and shape[2:] else 16
        total += math.prod(shape) * bits / 8 * (share if ".experts." in name else 1)
    total += sum(CONTEXT * layer[0, :, :, 0].nbytes for layer in cache.layers)
    return total + (0 if cache.recurrent is None else cache.recurrent[0].nbytes)


@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_a_decode_step_is_one_short_graph_that_reads_little_more_than_it_needs(
    hollow_t4,  # noqa: F811
    tmp_path,
    name,
):
    config, most, share = MODELS[name]
    engine, ready = start_on_gpu(shapes.written(config, tmp_path), max_seq_len=1024)
    assert ready.level == "graphs"
    runner, meter = engine.runner, Meter()
    chunks = [Chunk([0], CONTEXT - 1, [NULL_BLOCK] * blocks_for(CONTEXT))]
    triton.JITFunction.run = lambda *x, **how: meter.triton(*x, **how)  # the device restores it
    hollow_t4.stream.waits.clear()
    runner.hidden_states(chunks)
    assert not meter.launches and not hollow_t4.stream.waits

    for layer in runner.model.layers:  # the dearer way, which real weights may need
        assert isinstance(layer, FusedLayer)
        layer.wide_mixer = layer.wide_mlp = True
    counts = []

    def note(*_):
        counts.append(len(meter.launches))

    for layer in runner.model.layers:
        layer.register_forward_pre_hook(note)
        layer.register_forward_hook(note)
    hollow_t4.watcher = meter
    runner.logits(runner.hidden_states(chunks, eager=True))
    by_layer = [end - start for start, end in zip(counts[::2], counts[1::2], strict=True)]
    assert len(by_layer) == runner.model.depth and 9 <= min(by_layer) <= max(by_layer) <= most
    assert len(meter.launches) - sum(by_layer) <= 24, "the embedding, the ropes and the head"
    assert 0.95 < meter.bytes / needed_bytes(config, share, runner.cache) <= 1.15
