"""What 4 bits cost a model: `--quantize 4bit` beside plain rounding and bitsandbytes' nf4.

`python -m benchmarks.perplexity [--model ID] [--text FILE] [--windows N]` needs bitsandbytes.
All three take 4.5 bits a weight, leave the embedding and the head alone, and run in float32.
The default text is Python's language reference, as the standard library has it.
"""

from pathlib import Path
from pydoc_data.topics import topics

import fire
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM, AutoTokenizer

from colab_llm.kernels.quantized import PackedCodes
from colab_llm.model.quantization.quantize import quantize

WINDOW = 512


def ours(weight):
    return PackedCodes(quantize(weight)).expand(slice(None), torch.float32)


def nf4(weight):
    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def rounded(weight):
    groups = weight.view(-1, 64)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    return (((groups - low) / step).round() * step + low).view_as(weight)


@torch.no_grad()
def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", text=None, windows=16):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = Path(text).read_text() if text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False).input_ids
    ids = ids[0, : ids.numel() // WINDOW * WINDOW].view(-1, 1, WINDOW).to(device)
    ids = ids[:: max(1, len(ids) // windows)][:windows]
    net = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    layers = [each for each in net.model.modules() if isinstance(each, torch.nn.Linear)]
    originals = [layer.weight.clone() for layer in layers]
    print(f"{model}, {ids.numel()} tokens")
    for name, method in [
        ("unquantized", torch.clone),
        ("--quantize 4bit", ours),
        ("bitsandbytes nf4", nf4),
        ("plain rounding", rounded),
    ]:
        for layer, original in zip(layers, originals, strict=True):
            layer.weight.copy_(method(original))
        losses = torch.stack([net(window, labels=window).loss for window in ids])
        print(f"{name:<18}perplexity {losses.mean().exp():.2f}", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
