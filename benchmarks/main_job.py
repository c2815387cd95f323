"""`python -m benchmarks.main_job [FOLDER]`: the users' main job, from end to end, on real weights.

SmolLM2 in GPTQ answers the OpenAI SDK through a stand-in tunnel at level `graphs`, and must give
the greedy tokens of the float32 path. With no GPU it runs on the simulated T4, which takes minutes.
"""

import os
import sys
import tempfile
from pathlib import Path

import fire
import openai
import torch

from colab_llm import serve
from tests.gptq_writer import write_smol
from tests.simulated_t4 import engine_environment
from tests.tunnels.stand_ins import install_cloudflared, runs

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def greedy_tokens(url, key):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        stream = client.chat.completions.create(
            model="any", messages=QUESTION, max_tokens=7, temperature=0, logprobs=True, stream=True
        )
        scored = [chunk.choices[0].logprobs for chunk in stream if chunk.choices]
    return [entry.token for logprobs in scored if logprobs for entry in logprobs.content]


def main(folder=None):
    """`folder` holds another checkpoint to serve."""
    with tempfile.TemporaryDirectory() as scratch:
        if not folder:
            write_smol(folder := Path(scratch, "smol-gptq"))
        with serve(folder, port=0, tunnel="none", device="cpu", dtype="float32", quiet=True) as cpu:
            want = greedy_tokens(cpu.url, cpu.api_key)
        print(f"In float32 on the CPU: {want}", flush=True)
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        if not gpu:
            os.environ.update(engine_environment())
        cloudflared = install_cloudflared(scratch)
        tunnel = {"tunnel": "cloudflare", "cloudflared": cloudflared}
        with serve(folder, port=0, max_seq_len=256, quiet=True, **tunnel) as server:
            got = greedy_tokens(runs(cloudflared)[-1].address, server.api_key)
            level = server.state.status.path
    print(f"At level {level} on the {gpu or 'simulated T4'}, through the tunnel: {got}")
    sys.exit(0 if got and got == want and level == "graphs" else "That is not as it should be.")


if __name__ == "__main__":
    fire.Fire(main)
