"""Writes a transformers model as a 4-bit GPTQ (v1) checkpoint, by rounding to nearest.

`python -m tests.gptq_writer FOLDER` writes SmolLM2-135M-Instruct.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pack(values):
    """Each run of eight 4-bit values along the last axis as one word, first value lowest."""
    return (values.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def quantize(weight, group, shuffle):
    """GPTQ's tensors for an [out, in] weight, and the weight that they stand for."""
    inputs = weight.shape[1]
    g_idx = (torch.randperm(inputs) if shuffle else torch.arange(inputs)) // group
    bounds, index = weight.new_zeros(len(weight), -(-inputs // group)), g_idx.expand_as(weight)
    low, high = (bounds.scatter_reduce(1, index, weight, how) for how in ("amin", "amax"))
    scale = ((high - low) / 15).clamp(min=1e-4).half().float()
    zero = (-low / scale).round().clamp(1, 15)
    codes = ((weight / scale[:, g_idx]).round() + zero[:, g_idx]).clamp(0, 15)
    tensors = {
        "qweight": pack(codes).T,
        "qzeros": pack(zero.T - 1),
        "scales": scale.T.half(),
        "g_idx": g_idx.int(),
    }
    return tensors, (codes - zero[:, g_idx]) * scale[:, g_idx]


@torch.no_grad()
def write_gptq(model, folder, group=32, shuffle=False, suffix="_proj.weight"):
    """The float32 `model` is left holding the very weights that the checkpoint stands for."""
    stored = model.state_dict()
    saved = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    for name, weight in model.float().named_parameters():  # a tied head is left out
        weight.copy_(weight.half())
        if name.endswith(suffix):
            tensors, decoded = quantize(weight, group, shuffle)
            saved |= {name.removesuffix("weight") + k: v.contiguous() for k, v in tensors.items()}
            weight.copy_(decoded)
        else:
            saved[name] = weight.half()
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": shuffle}
    quantization["sym"] = False
    config = json.loads(model.config.to_json_string()) | {"quantization_config": quantization}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    model.generation_config.save_pretrained(folder)


def write_smol(folder):
    write_gptq(AutoModelForCausalLM.from_pretrained(SMOL), folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


if __name__ == "__main__":
    write_smol(Path(sys.argv[1]))
