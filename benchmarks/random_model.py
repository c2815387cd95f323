"""Models of a real one's shape with random weights, which time like real ones."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from colab_llm.bench.prompts import WORDS

GROUP = 128


class Shape(NamedTuple):
    family: str
    hidden: int
    inner: int
    layers: int
    kv_heads: int
    vocabulary: int
    head: int = 128


MISTRAL_7B = Shape("llama", 4096, 14336, 32, 8, 32000)
QWEN3_8B = Shape("qwen3", 4096, 12288, 36, 8, 151936)
INSTANT = Shape("llama", 32, 32, 1, 1, 512, head=32)


def small(shape):
    return shape._replace(hidden=256, inner=512, layers=2, kv_heads=1, vocabulary=512)


def _words(*shape):
    """Of odd 4-bit codes alone, so that they centre on the zero point of 8."""
    return (torch.randint(256, (*shape[:-1], 4 * shape[-1]), dtype=torch.uint8) | 0x11).view(
        torch.int32
    )


def _filled(byte, *shape):
    return torch.full((*shape[:-1], 4 * shape[-1]), byte, dtype=torch.uint8).view(torch.int32)


def _scales(n, k, group=GROUP):
    return ((torch.rand(k // group, n) + 0.5) * 0.15 / k**0.5).half()


def _plain(n, k):
    return {"weight": (torch.randn(n, k) / k**0.5).half()}


def gptq(n, k, group=GROUP):
    return {
        "qweight": _words(k // 8, n),
        "qzeros": _filled(0x77, k // group, n // 8),
        "scales": _scales(n, k, group),
        "g_idx": (torch.arange(k) // group).int(),
    }


def _awq(n, k):
    zeros = _filled(0x88, k // GROUP, n // 8)
    return {"qweight": _words(k, n // 8), "qzeros": zeros, "scales": _scales(n, k)}


def _exl2(n, k):
    groups = [(4, group * GROUP // 8) for group in range(k // GROUP)]  # bits, and the first row
    return {
        "q_weight": _words(k // 8, n),
        "q_groups": torch.tensor(groups, dtype=torch.int16).flatten(),
        "q_scale": _words(k // GROUP, n // 8),
        "q_scale_max": torch.full((k // GROUP,), 0.3 / k**0.5).half(),
        # The converter gives projections of one input the same order.
        "q_invperm": torch.randperm(k, generator=torch.Generator().manual_seed(k)).int(),
    }


def _exl3(n, k):
    return {
        "trellis": torch.randint(-(2**15), 2**15, (k // 16, n // 16, 64), dtype=torch.int16),
        "suh": (torch.randn(k).sign() * 0.6 / k**0.5).half(),
        "svh": torch.randn(n).sign().half(),
        "mul1": torch.tensor(0x83DCD12D - 2**32, dtype=torch.int32),
    }


_FORMATS = {
    "plain": (_plain, None),
    "gptq": (gptq, {"group_size": GROUP, "desc_act": False, "sym": True}),
    "awq": (_awq, {"group_size": GROUP, "version": "gemm", "zero_point": True}),
    "exl2": (_exl2, {"head_bits": 4}),
    "exl3": (_exl3, {"head_bits": 4, "codebook": "mul1"}),
}


@contextlib.contextmanager
def written(shape, method):
    """A folder that holds such a model."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, (linear, options) = Path(scratch), _FORMATS[method]
        head = linear if method.startswith("exl") else _plain
        save_file(_tensors(shape, linear, head), folder / "model.safetensors", {"format": "pt"})
        quantization = options and {
            "quantization_config": {"quant_method": method, "bits": 4} | options
        }
        (folder / "config.json").write_text(json.dumps(_config(shape) | (quantization or {})))
        write_tokenizer(folder, shape.vocabulary)
        yield folder


def _tensors(shape, linear, head):
    torch.manual_seed(0)
    hidden, inner = shape.hidden, shape.inner
    matrices = {
        **{f"self_attn.{x}_proj": (hidden, hidden) for x in "qo"},
        **{f"self_attn.{x}_proj": (shape.kv_heads * shape.head, hidden) for x in "kv"},
        **{f"mlp.{x}_proj": (inner, hidden) for x in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if shape.family == "qwen3":
        norms |= {f"self_attn.{x}_norm": shape.head for x in "qk"}
    modules = {
        "model.embed_tokens": {"weight": torch.randn(shape.vocabulary, hidden).half()},
        "model.norm": {"weight": torch.ones(hidden).half()},
        "lm_head": head(shape.vocabulary, hidden),
    }
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        modules |= {
            f"{layer}.{name}": {"weight": torch.ones(n).half()} for name, n in norms.items()
        }
        modules |= {f"{layer}.{name}": linear(*sizes) for name, sizes in matrices.items()}
    return {f"{name}.{part}": t for name, parts in modules.items() for part, t in parts.items()}


def _config(shape):
    return {
        "architectures": [f"{shape.family.capitalize()}ForCausalLM"],
        "model_type": shape.family,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.hidden // shape.head,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head,
        "vocab_size": shape.vocabulary,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "hidden_act": "silu",
    }


def write_tokenizer(folder, vocabulary):
    """A word a token, so that each token is one piece of a stream."""
    names = ["a", *WORDS, *(f"w{index}" for index in range(vocabulary - len(WORDS) - 1))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
