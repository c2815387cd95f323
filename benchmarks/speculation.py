"""What speculation gains on SmolLM2: tokens a step, and speed against the same engine without it.

`python -m benchmarks.speculation [MODEL [DRAFT]]` takes other sizes of SmolLM2.
"""

import inspect
import shlex
import statistics
import sys
import time

import torch
from transformers import AutoTokenizer

from colab_llm.generation import Sampling
from tests.gptq_writer import SMOL
from tests.local_engine import job, start, steps_of, tokens

CODE = inspect.getsource(shlex.quote) + "\n" + inspect.getsource(statistics.median)
PROSE = inspect.cleandoc(statistics.median_grouped.__doc__).split("\n\n")[1:3]
DOCUMENT = " ".join(" ".join(PROSE).split())
RENAMED = CODE.replace("(s", "(text")[:30]
# A question, and the start of its answer: left alone, a model this small would do something else.
WORK = {
    "edit code": (f"Rename s to text in this code:\n```\n{CODE}```", f"```\n{RENAMED}"),
    "quote a document": (f"{DOCUMENT}\n\nRepeat the text above word for word.", DOCUMENT[:25]),
    "write a story": ("Write a story about a lighthouse keeper.", ""),
    "explain": ("Why is the sky blue, and why are sunsets red?", ""),
}
ROUNDS, TOKENS = 5, 96


@torch.inference_mode()
def main(repo_id=SMOL, draft=None):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    options = {"speculate": False}, {"draft_model": draft}
    engines = [start(repo_id, dtype="auto", **each)[0] for each in options]
    engines[0].runner.model.kernels.use_threads(torch.get_num_threads())
    print("| Work | Temperature | Tokens a step | Speed against none | Same answer |")
    for name, (question, opening) in WORK.items():
        asked = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        prompt, temperature = tokenizer.encode(text + opening), 0 if opening else 0.7
        ratios, made, steps, same = [], 0, 0, True
        for seed in range(ROUNDS + 1):  # the first fills the prefix cache
            each = job(0, prompt, TOKENS, Sampling(temperature, seed=seed), end_tokens={2})
            (plain, _, before), (answer, count, after) = (timed(e, each) for e in engines)
            if seed:
                ratios.append(len(answer) / after / (len(plain) / before))
                made, steps, same = made + len(answer), steps + count, same and answer == plain
        speed = statistics.median(ratios)
        print(f"| {name} | {temperature} | {made / steps:.2f} | {speed:.2f} | {same} |", flush=True)


def timed(engine, each):
    began = time.perf_counter()
    [outputs], steps = steps_of(engine, each)
    return tokens(outputs), steps, time.perf_counter() - began


if __name__ == "__main__":
    main(*sys.argv[1:])
