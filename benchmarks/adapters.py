"""How much of its speed a model keeps with a LoRA on all its layers. The target is 85%.

`python -m benchmarks.adapters [--model ID] [--rank 16] [--device cuda] [--quantize 4bit]`
The engines are in this process and take turns, and each figure is a median.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import fire
import torch
from safetensors.torch import save_file

from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.model.tree import empty_tree, layers_of
from colab_llm.settings import Settings
from tests.local_engine import job, run, start

# Users, and the tokens of each one's prompt and answer.
CELLS = {"1 user": (1, 16, 128), "8 users": (8, 16, 64), "a prompt of 512": (1, 512, 1)}


def write_adapter(folder, config, rank):
    path, layers = layers_of(empty_tree(config))
    tensors = {}
    for name, module in layers.named_modules(prefix=f"base_model.model.{path}"):
        if isinstance(module, torch.nn.Linear):
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, module.in_features) * 0.01
            tensors[f"{name}.lora_B.weight"] = torch.randn(module.out_features, rank) * 0.01
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))


def seconds(engine, adapter, users, prompt, answer):
    prompts = torch.randint(100, 1000, (users, prompt)).tolist()
    began = time.perf_counter()
    run(engine, *(job(i, each, answer, adapter=adapter) for i, each in enumerate(prompts)))
    return time.perf_counter() - began


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rank=16, rounds=5, device="cpu", **options):
    options = {"device": device, "dtype": "auto", "speculate": False, **options}
    options.setdefault("cache_tokens", 4096)
    where = Device.select(device)
    level = "graphs" if where.is_gpu else "numba"
    plan = plan_model(Settings.parse(repo_id=model, **options), where, where.dtype("auto"))
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), plan.config, rank)
        engines = {
            "base": (start(model, level, **options)[0], 0),
            "--repo-id": (start(folder, level, base_model=model, **options)[0], 0),
            "--adapters": (start(model, level, adapters={"a": folder}, **options)[0], 1),
        }
    threads = 1 if where.is_gpu else torch.get_num_threads()
    engines["base"][0].runner.model.kernels.use_threads(threads)
    print(f"{model} on the {where.name}, rank {rank}")
    for title, cell in CELLS.items():
        turns = [[seconds(*each, *cell) for each in engines.values()] for _ in range(rounds + 1)]
        times = dict(zip(engines, map(median, zip(*turns[1:], strict=True)), strict=True))
        base = times.pop("base")
        kept = ", ".join(f"{base / own:.0%} with {name}" for name, own in times.items())
        print(f"{title}: {base:.3f} s, and of that speed {kept}")


if __name__ == "__main__":
    fire.Fire(main)
