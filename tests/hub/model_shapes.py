"""Repos of real models' shapes, whose weight files have a header and nothing else."""

import json
import math
import re
from itertools import product

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hub.stand_in_hub import Claimed

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_FIELDS += " vocab_size max_position_embeddings head_dim"
_TIED = {"tie_word_embeddings": True}


def shaped(family, *sizes):
    return {"model_type": family, **dict(zip(_FIELDS.split(), sizes, strict=False))}


QWEN3_8B = shaped("qwen3", 4096, 12288, 36, 32, 8, 151936, 40960, 128)
QWEN3_4B = shaped("qwen3", 2560, 9728, 36, 32, 8, 151936, 40960, 128) | _TIED
QWEN3_14B = shaped("qwen3", 5120, 17408, 40, 40, 8, 151936, 40960, 128)
QWEN3_32B = shaped("qwen3", 5120, 25600, 64, 64, 8, 151936, 40960, 128)
QWEN2_7B = shaped("qwen2", 3584, 18944, 28, 28, 4, 152064, 32768)
LLAMA_8B = shaped("llama", 4096, 14336, 32, 32, 8, 128256, 131072)
LLAMA2_13B = shaped("llama", 5120, 13824, 40, 40, 40, 32000, 4096)
MISTRAL_7B = shaped("mistral", 4096, 14336, 32, 32, 8, 32000, 32768) | {"sliding_window": None}
QWEN35_9B = shaped("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, 262144, 256)
SMOLLM2 = shaped("llama", 576, 1536, 30, 9, 3, 49152, 8192) | _TIED
GEMMA3_12B = shaped("gemma3_text", 3840, 15360, 48, 16, 8, 262208, 131072, 256)
GEMMA3_12B |= {"sliding_window": 1024}
GEMMA4_12B = shaped("gemma4_unified_text", 3840, 15360, 48, 16, 8, 262144, 262144, 256)
GEMMA4_12B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
GEMMA4_12B |= {"final_logit_softcapping": 30.0}
GPT_OSS_20B = shaped("gpt_oss", 2880, 2880, 24, 64, 8, 201088, 131072, 64)
GPT_OSS_20B |= {"num_local_experts": 32}
GEMMA4_26B = shaped("gemma4_text", 2816, 2112, 30, 16, 8, 262144, 262144, 256) | _TIED
GEMMA4_26B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 512}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
GEMMA4_26B |= {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0}
GEMMA4_26B |= {"sliding_window": 1024, "final_logit_softcapping": 30.0}
QWEN35_35B = {"model_type": "qwen3_5_moe_text"}  # whose defaults are those of 35B-A3B
# By a part of the repo's name in the catalogue. Those at 4 bits are written as GPTQ or MXFP4.
LISTED = {
    "Qwen3-8B": QWEN3_8B,
    "Qwen3-4B": QWEN3_4B,
    "Qwen3-14B": QWEN3_14B,
    "Qwen2.5": QWEN2_7B,
    "Llama-3.1-8B": LLAMA_8B,
    "Qwen3.5-9B": QWEN35_9B,
    "gemma-4-12B": GEMMA4_12B,
    "gpt-oss-20b": GPT_OSS_20B,
    "SmolLM2": SMOLLM2,
}


def shapes_of(config):
    """transformers' own names and shapes."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    stored, held = set(model.state_dict()), [*model.named_parameters(), *model.named_buffers()]
    return {name: list(each.shape) for name, each in held if name in stored}


def stored_shapes(config, method):
    """GPTQ stores each expert's matrices apart."""
    shapes = {}
    for name, shape in shapes_of(config).items():
        if method != "gptq" or len(shape) != 3 or ".experts." not in name:
            shapes[name] = shape
            continue
        (path, _, stack), (count, n, k) = name.rpartition("."), shape
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, part in product(range(count), parts):
            shapes[f"{path}.{expert}.{part}.weight"] = [n // len(parts), k]
    return shapes


def is_quantized(name, shape):
    """Quantizers leave routers and other small switches as they are."""
    switch = re.search(r"\.(gate|router|shared_expert_gate|in_proj_[ab])\.", name)
    return len(shape) == 2 and ".layers." in name and not switch


def repo(config, method=None, bits=4, more=(), whole=None, group=128):
    tensors = {}
    for name, shape in (stored_shapes(config, method) | dict(more)).items():
        if method == "mxfp4" and len(shape) == 3:  # the experts alone, in blocks of 32
            experts, k, n = shape
            tensors[f"{name}_blocks"] = "U8", [experts, n, k // 32, 16]
            tensors[f"{name}_scales"] = "U8", [experts, n, k // 32]
        elif method not in (None, "mxfp4") and is_quantized(name, shape):
            (n, k), module = shape, name.removesuffix(".weight")
            tensors[f"{module}.qweight"] = "I32", [int(k * bits / 32), n]
            tensors[f"{module}.qzeros"] = "I32", [k // group, n // 8]
            tensors[f"{module}.scales"] = "F16", [k // group, n]
        else:
            tensors[name] = "BF16", shape
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * int(dtype.lstrip("BFIU")) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    quantization = method and {"quant_method": method, "bits": bits, "group_size": group}
    return {
        "config.json": json.dumps(
            (whole or config) | {"quantization_config": quantization}
        ).encode(),
        "model.safetensors": Claimed(len(text).to_bytes(8, "little") + text, 8 + len(text) + end),
        "tokenizer.json": json.dumps({"version": bits}).encode(),
    }


def folder_of(files, folder):
    """With sparse files, which take no room."""
    folder.mkdir()
    for name, content in files.items():
        with (folder / name).open("wb") as file:
            file.write(getattr(content, "start", content))
            file.truncate(getattr(content, "size", None))
    return str(folder)


def written(shape, folder):
    method = None if shape is SMOLLM2 else "mxfp4" if shape["model_type"] == "gpt_oss" else "gptq"
    group = 32 if shape.get("enable_moe_block") else 128  # its sizes are no multiples of 128
    return folder_of(repo(shape, method, group=group), folder / "model")
