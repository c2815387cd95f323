"""Adapters as peft makes them, with random weights in place of training."""

import copy

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conftest import CHECKPOINTS
from tests.local_engine import job, run
from tests.model.tiny_models import prompts, random_model


def with_tokenizer(folder):
    """A tiny chat model and its tokenizer, saved in `folder` and loaded from there."""
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS / "gptq-4bit-g128-sym")
    tokenizer.save_pretrained(folder)
    random_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder), tokenizer


def tuned(base, folder, seed=1, **config):
    """A copy of `base` with a LoRA, which is also saved in `folder`."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", **config)
    )
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * (0.02 if "lora_A" in name else 0.05)
    model.save_pretrained(folder)
    return model.eval()


def assert_scores(engine, references, tolerance=2e-3, length=20):
    """In one batch, each model by its adapter's number: a prompt's scores and an answer's."""
    [prompt] = prompts(length)
    jobs = [
        job(number, prompt, 3, logprobs=0, score_prompt=True, adapter=number)
        for number in references
    ]
    for model, outputs in zip(references.values(), run(engine, *jobs), strict=True):
        text = torch.tensor([prompt + [each.token for each in outputs if each.token is not None]])
        scores = [x for each in outputs for x in each.prompt_scores or [each.score] if x]
        with torch.no_grad():
            logprobs = model(input_ids=text, use_cache=False).logits[0, :-1].log_softmax(1)
        got, want = torch.tensor([x.logprob for x in scores]), logprobs.gather(1, text.T[1:])[:, 0]
        torch.testing.assert_close(got, want, atol=tolerance, rtol=0)
