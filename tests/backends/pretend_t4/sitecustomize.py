"""On PYTHONPATH, makes the engine process take the CPU for a T4, with the faults in FAULTS.

The interpreter would be slow, so the twins stand in for the kernels.
"""

import os
import signal
import sys
from dataclasses import replace


def pretend(faults):
    import torch

    from colab_llm.engine import graphs
    from colab_llm.kernels.batch import Span
    from colab_llm.kernels.device import Device
    from colab_llm.kernels.linear import JoinedLinear, PlainLinear
    from colab_llm.kernels.reference import attention, norm
    from colab_llm.kernels.triton import attention as attention_triton
    from colab_llm.kernels.triton import norm as norm_triton
    from colab_llm.kernels.triton.linear import TiledLinear
    from colab_llm.model.layers.fused import FusedLayer
    from tests.engine.rerunner import Rerunner

    Device.select = lambda _: Device(torch.device("cpu"), "Tesla T4", (7, 5), has_triton=True)
    Device.free_bytes, Device.cache_bytes = lambda _: 15 * 10**9, lambda *_: 10_000_000

    graphs.Recorder = Rerunner
    pack = TiledLinear.__init__

    def pack_with_twin(layer, parts, bias, gated, fused):
        pack(layer, parts, bias, gated, fused)
        twin = JoinedLinear([PlainLinear(part, None, False) for part in parts], gated)
        twin.bias, layer.twin = bias, twin.project

    def project(layer, x, residual=None):
        return layer.twin(x, residual)

    def wrong_if_fused(layer, *given):
        return project(layer, *given).flip(1) if layer.fused else project(layer, *given)

    def attend(qkv, cache, batch, *how):
        spans = batch.spans or [Span(row, 1, at) for row, at in enumerate(batch.positions.tolist())]
        batch = replace(batch, spans=spans, memo={})
        return attention.attend(qkv, cache, batch, *how)

    TiledLinear.__init__, TiledLinear.project = pack_with_twin, project
    attention_triton.attend = attend
    norm_triton.rms_norm = norm.rms_norm
    attention_triton.rotate_and_store = attention.rotate_and_store

    def illegal_address(*_):
        os.kill(os.getpid(), signal.SIGSEGV)

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    def deadly_if_fused(layer, _):
        if layer.qkv.fused:
            illegal_address()

    def stale(_, step):
        result = step()
        return lambda: result

    for fault in faults:
        setattr(
            *{
                "stale graph": (Rerunner, "record", stale),
                "wrong matmul": (TiledLinear, "project", wrong_if_fused),
                "deadly attention": (attention_triton, "attend", illegal_address),
                "deadly weights": (FusedLayer, "widen_where_needed", deadly_if_fused),
                "no compiler": (TiledLinear, "project", no_compiler),
            }[fault]
        )


if "colab_llm.engine" in sys.orig_argv:
    pretend(filter(None, os.environ["FAULTS"].split(",")))
