"""What `--kv-cache 8bit` costs in perplexity, through the engine's own prompt scoring.

`python -m benchmarks.kv_cache [--model ID] [--windows N] [--device cuda --dtype auto]`
The text is Python's language reference, as the standard library has it.
"""

import math
from pydoc_data.topics import topics
from statistics import fmean

import fire
from transformers import AutoTokenizer

from tests.local_engine import job, run, start

WINDOW = 512


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", windows=8, **options):
    ids = AutoTokenizer.from_pretrained(model).encode("\n".join(topics.values()), verbose=False)
    stride = (len(ids) - WINDOW) // windows
    jobs = [
        job(i, ids[i * stride :][:WINDOW], 0, logprobs=0, score_prompt=True) for i in range(windows)
    ]
    print(f"{model}, {windows * WINDOW} tokens")
    for kv_cache in ("auto", "8bit"):
        engine, _ = start(model, kv_cache=kv_cache, **options)
        outputs = [output for outputs in run(engine, *jobs) for output in outputs]
        loss = -fmean(score.logprob for output in outputs for score in output.prompt_scores or ())
        size = engine.runner.block_bytes // 16
        print(f"--kv-cache {kv_cache}: perplexity {math.exp(loss):.3f}, {size:,} bytes a token")


if __name__ == "__main__":
    fire.Fire(main)
