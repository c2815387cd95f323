"""`python -m benchmarks.cpu_families COMMAND`: a hybrid, a Gemma and a mixture, on two cores."""

import math
from pathlib import Path

from benchmarks import real_shapes, targets
from benchmarks.cpu import side_by_side
from benchmarks.targets import figure
from tests.hub.model_shapes import shaped, shapes_of

TIED = {"tie_word_embeddings": True}
BYTES_A_WEIGHT = 4.5 / 8
CONFIGS = {
    "llama": shaped("llama", 2048, 8192, 12, 32, 8, 32000, 8192) | TIED,
    "qwen3.5": shaped("qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, 8192, 256)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | TIED,
    "gemma4": shaped("gemma4_text", 1536, 6144, 12, 8, 1, 262144, 8192, 256)
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
    | TIED,
    "moe": shaped("qwen3_moe", 1024, 3072, 16, 16, 4, 151936, 8192, 128)
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | TIED,
}


def write(folder):
    """Writes each model in 16 bits, with random weights, for `throughput` and for llama.cpp."""
    for name, config in CONFIGS.items():
        Path(folder, name).mkdir(parents=True)
        real_shapes.write(real_shapes.RealShape(config), Path(folder, name))


def throughput(llama_server, folder, rounds=3):
    """Tokens/s at 4 bits beside llama-server, and one user's reads beside the dense Llama's.

    Args:
        llama_server: the program, built for this CPU.
        folder: that of `write`, where each model also has a NAME.gguf, all in Q4_0.
    """
    reads = {}
    for name, config in CONFIGS.items():
        print(name)
        model, cells = Path(folder, name), {"1 user": (1, 32, 32), "8 users": (8, 32, 32)}
        decode = side_by_side(llama_server, f"{model}.gguf", model, "4bit", cells, rounds, 1)
        reads[name] = decode * _weights_a_token(config) * BYTES_A_WEIGHT
        figure("One user reads weights at", reads[name] / 1e9, "GB/s")
        figure("  beside the Llama", reads[name] / reads["llama"], at_least=0.8)


def _weights_a_token(config):
    chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    return sum(
        math.prod(shape) * (chosen if ".experts." in name else 1)
        for name, shape in shapes_of(config).items()
    )


if __name__ == "__main__":
    targets.main({"write": write, "throughput": throughput})
