"""What the engine tries on the user's own GPU before it trusts it with a request."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from colab_llm.engine.cuda_graphs import SIZES, padded_size
from colab_llm.engine.messages import Job, SelfTesting
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.sampler import Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import Sampling
from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.blocks import MAX_SEQUENCES, NULL_BLOCK, Chunk, blocks_for
from colab_llm.kernels.self_tests import require_agreement
from colab_llm.kernels.shapes import Shape
from colab_llm.settings import Level

REPLAY_BLOCKS = 4  # that `check_replay` writes to, the null block included


class SelfTests:
    """Tells the server which level is to blame for a failure, since one may kill this process."""

    def __init__(self, say: Callable[[SelfTesting], None]) -> None:
        self._say, self._current = say, SelfTesting(None)
        self._passed: set[Shape] = set()

    @contextlib.contextmanager
    def blaming(self, level: Level, what: str) -> Iterator[None]:
        """Each test ends by reading a result back, so a GPU fault surfaces within it."""
        outer, self._current = self._current, SelfTesting(level, what)
        self._say(self._current)
        yield
        self._current = outer
        self._say(outer)

    def run(self, kernels: KernelBackend, device: torch.device, shapes: Iterable[Shape]) -> None:
        """A shape that has passed, as during the download, is not tested again."""
        for shape in shapes:
            if shape not in self._passed:
                for level, what, run in kernels.self_tests(shape, device):
                    with self.blaming(level, what):
                        run()
                self._passed.add(shape)


def check_replay(runner: ModelRunner) -> None:
    """Replays against eager steps, on input that the capture has not seen.

    The eager step is padded as the graph is. With fewer rows the kernels would sum in another
    order, and a trained model in float16 can magnify that past the tolerance.
    """
    vocabulary = runner.model.vocabulary
    for position, lengths in ((0, [1]), (1, [1]), (0, [5, 3, SIZES[1]])):
        chunks = [
            # As a draft, a later token leaves any recurrent state as it is for the second run.
            Chunk(
                torch.randint(vocabulary, (length,)).tolist(),
                position,
                [block],
                block,
                drafts=position,
            )
            for block, length in enumerate(lengths, NULL_BLOCK + 1)
        ]
        replayed = runner.hidden_states(chunks).clone()  # first, or it would find the cache filled
        tokens = sum(lengths)
        padding = [Chunk([0], 0, [NULL_BLOCK])] * (padded_size(tokens) - tokens)
        eager = runner.hidden_states(chunks + padding, eager=True)
        require_agreement("a graph replay", replayed, eager[:tokens])


def run_largest_step(runner: ModelRunner, sampler: Sampler, chunk: int, context: int) -> None:
    """A full batch and a prompt's chunk at the end of the context, with the dearest sampling.

    torch keeps the memory that this takes, so what is free afterwards can go to the cache.
    """
    for layer in runner.cache.layers:
        layer[NULL_BLOCK] = 0
    if runner.cache.recurrent is not None:
        runner.cache.recurrent[0] = 0
    blocks, chunk = [NULL_BLOCK] * blocks_for(context), min(chunk, context)
    first, last = Chunk([0], 0, blocks), Chunk([0] * (chunk - 1), context - chunk + 1, blocks)
    # Sequences that keep state have memory set aside for it, so one of them is enough.
    others = [Chunk([0], context - 1, blocks)] + [first] * (MAX_SEQUENCES - 2)
    hidden = runner.hidden_states(
        [first, *(others if runner.model.supports_prefix_cache else ()), last]
    )
    logits = runner.logits(hidden[:1].repeat(MAX_SEQUENCES, 1))
    logprobs = logits.log_softmax(1)
    # The usual kind too: CUDA loads each of torch's kernels into memory when it is first used.
    for sampling in Sampling(typical=0.5, repetition_penalty=1.1), Sampling(top_k=20, top_p=0.9):
        job = Job(0, (0,), replace(sampling, seed=0), 0, 1)
        sampler.sample(logits, [Sequence(job)] * len(logprobs)).read()
