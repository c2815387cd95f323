"""What the engine tries on the user's own GPU before it trusts it with a request."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from colab_llm.engine.graphs import SIZES
from colab_llm.engine.messages import Job
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import Sampling
from colab_llm.kernels import checks
from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.batch import Chunk
from colab_llm.kernels.blocks import FLAT_TOKENS, SCRATCH_PAGE, pages_for
from colab_llm.kernels.linear_checks import Variant, check_variant, variants_of
from colab_llm.model.decoder import Decoder
from colab_llm.model.loader import Linears
from colab_llm.settings import Level

Trial = Callable[[Level, str], AbstractContextManager[None]]  # names who is to blame for a failure
REPLAY_PAGES = 4  # that `check_replay` writes to, the scratch page included


def check_linears(
    kernels: Kernels, device: torch.device, trying: Trial, layers: Linears, wide: bool
) -> None:
    if kernels.int4 in ("tensor cores", "dequantize"):
        for variant in variants_of(layers):
            check_matmul(kernels, device, trying, variant, wide)


def check_matmul(
    kernels: Kernels, device: torch.device, trying: Trial, variant: Variant, wide: bool
) -> None:
    """The plainest level first, so that a failure rules out all that it should at once."""
    with trying("dequantize", "the dequantize kernel"):
        check_variant(variant, replace(kernels, int4="dequantize"), device, wide)
    if kernels.int4 == "tensor cores":
        with trying("eager", "the quantized matmul"):
            check_variant(variant, kernels, device, wide)


def check_kernels(decoder: Decoder, trying: Trial) -> None:
    kernels, device = decoder.kernels, decoder.device
    if kernels.int4 != "tensor cores":
        return
    with trying("eager", "the norm kernel"):
        for size in decoder.norms:
            checks.check_norm(
                size, kernels.dtype if decoder.fused else torch.float32, kernels, device
            )
    check_attentions(decoder.attention, kernels, decoder.cache_dtype, device, trying)


def check_attentions(
    shapes: Iterable[checks.AttentionShape],
    kernels: Kernels,
    cache: torch.dtype,
    device: torch.device,
    trying: Trial,
) -> None:
    with trying("eager", "the attention kernel"):
        for shape in {replace(each, reuses=None) for each in shapes}:
            checks.check_attention(shape, kernels, device, cache)


def check_replay(runner: Runner) -> None:
    """Replays against eager steps, on input that the capture has not seen."""
    vocabulary = runner.decoder.vocabulary
    for position, lengths in ((0, [1]), (1, [1]), (0, [5, 3, SIZES[1]])):
        chunks = [
            Chunk(torch.randint(vocabulary, (length,)).tolist(), position, [page])
            for page, length in enumerate(lengths, SCRATCH_PAGE + 1)
        ]
        replayed = runner.hidden_states(chunks).clone()  # first, or it would find the cache filled
        checks.require_agreement(
            "a graph replay", replayed, runner.hidden_states(chunks, eager=True)
        )


def run_largest_step(runner: Runner, sampler: Sampler, chunk: int, context: int) -> None:
    """A full batch and a prompt's chunk at the end of the context, with the dearest sampling.

    torch keeps the memory that this takes, so what is free afterwards can go to the cache.
    """
    for layer in runner.cache.pages:
        layer[SCRATCH_PAGE] = 0
    pages, chunk = [SCRATCH_PAGE] * pages_for(context), min(chunk, context)
    first, last = Chunk([0], 0, pages), Chunk([0] * (chunk - 1), context - chunk + 1, pages)
    # Sequences that keep state have memory set aside for it, so one of them is enough.
    others = [Chunk([0], context - 1, pages)] + [first] * (FLAT_TOKENS - 2)
    hidden = runner.hidden_states([first, *(others if runner.decoder.rewinds else ()), last])
    logits = runner.logits(hidden[:1].repeat(FLAT_TOKENS, 1))
    logprobs = logits.log_softmax(1)
    # The usual kind too: CUDA loads each of torch's kernels into memory when it is first used.
    for sampling in Sampling(typical=0.5, repetition_penalty=1.1), Sampling(top_k=20, top_p=0.9):
        job = Job(0, (0,), replace(sampling, seed=0), 0, 1)
        sampler.sample(logits, [Sequence(job)] * len(logprobs))
