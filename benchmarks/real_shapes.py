"""Hybrids and mixtures of experts at their real sizes, with random weights that are quick to write.

Tensors of one role and shape share their random values, so the time goes to the disk alone.
"""

import contextlib
import json
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import random_model
from tests.hub import model_shapes

DTYPES = {torch.float16: "F16", torch.int32: "I32", torch.uint8: "U8"}
ROWS = 4096  # of a plain matrix that are drawn. The others repeat them
SMALL = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512, "num_hidden_layers": 6}


class RealShape(NamedTuple):
    config: dict
    method: str | None = None
    group: int = 0
    llama_cpp: int = 0  # tokens/s on an H100 SXM for one user in Q4_K_M (pavlokhmel.com, June 2026)

    def small(self):
        experts = {name: 8 for name in ("num_experts", "num_local_experts") if name in self.config}
        return self._replace(config=self.config | SMALL | experts)


MODELS = {
    "qwen3.5": RealShape(model_shapes.QWEN35_9B, "gptq", 128, 190),
    "gpt-oss": RealShape(model_shapes.GPT_OSS_20B, "mxfp4", 32, 286),
    "gemma4": RealShape(model_shapes.GEMMA4_26B, "gptq", 32, 181),
}


@contextlib.contextmanager
def written(shape):
    """A folder that holds such a model."""
    with tempfile.TemporaryDirectory() as scratch:
        write(shape, Path(scratch))
        yield Path(scratch)


def write(shape, folder):
    config = AutoConfig.for_model(**shape.config)
    with torch.device("meta"):
        tree = AutoModelForCausalLM.from_config(config)
    _save(dict(_tensors(shape)), folder / "model.safetensors")
    stated = {"architectures": [type(tree).__name__]}
    if shape.method:
        sizes = {"bits": 4, "group_size": shape.group, "sym": True}
        stated["quantization_config"] = {"quant_method": shape.method} | sizes
    else:  # in full, for llama.cpp's converter
        stated = config.to_dict() | stated
    (folder / "config.json").write_text(json.dumps(shape.config | stated))
    random_model.write_tokenizer(folder, config.vocab_size)


def _tensors(shape):
    torch.manual_seed(0)
    drawn = cache(lambda role, size: _draw(role, size, shape))
    for name, size in model_shapes.stored_shapes(shape.config, shape.method).items():
        role = re.sub(r"\d+\.", "", name)
        for ending, tensor in drawn(role, tuple(size)).items():
            yield name.removesuffix("weight") + ending if ending else name, tensor


def _draw(role, size, shape):
    """The tensors that stand for one weight, by the endings of their names."""
    if shape.method == "mxfp4" and len(size) == 3:
        experts, k, n = size
        one = torch.randint(256, (1, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.full((experts, n, k // 32), 119, dtype=torch.uint8)
        return {"_blocks": one.repeat(experts, 1, 1, 1), "_scales": scales}
    if shape.method == "gptq" and model_shapes.is_quantized(role, size):
        return random_model.gptq(*size, shape.group)
    if len(size) == 1:  # Gemma 4 has no other scale on its scores than that of the keys
        value = 0 if role.endswith(("bias", "A_log")) else 0.1 if "k_norm" in role else 1
        return {"": torch.full(size, value).half()}
    rows = (torch.randn(min(size[0], ROWS), *size[1:]) / size[-1] ** 0.5).half()
    return {"": rows if size[0] <= ROWS else rows[torch.arange(size[0]) % ROWS]}


def _save(tensors, path):
    """safetensors' own writer refuses tensors that share memory."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.numpy().data for tensor in tensors.values())
