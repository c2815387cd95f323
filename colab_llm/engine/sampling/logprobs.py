"""Log probabilities of sampled tokens, and of a prompt's own."""

import math

import numpy as np
from torch import Tensor

from colab_llm.engine.messages import Output, Score
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.transfer import send

SCORING_ROWS = 64  # at a time: a long prompt's logits would not fit at once


def score(logprobs: Tensor, tokens: list[int], best: list[int]) -> list[Score]:
    """For each row, the log probability of its token and its `best` likeliest tokens."""
    chosen = logprobs.gather(1, send(tokens, np.int64, logprobs.device)[:, None])[:, 0].tolist()
    values, ids = (t.tolist() for t in logprobs.topk(min(max(best), logprobs.shape[1])))
    return [
        Score(chosen[row], list(zip(ids[row], values[row], strict=True))[:count])
        for row, count in enumerate(best)
    ]


def score_prompt(runner: ModelRunner, sequence: Sequence, hidden: Tensor) -> Output:
    """`hidden` is that of the chunk from `sequence.computed` on."""
    job, scores = sequence.job, []
    hidden = hidden[sequence.scored - sequence.computed :][: sequence.unscored]
    for start in range(0, len(hidden), SCORING_ROWS):
        logprobs = runner.logits(hidden[start : start + SCORING_ROWS]).log_softmax(1)
        first = sequence.scored + 1
        targets = list(job.prompt[first : first + len(logprobs)])
        scores += score(logprobs, targets, [job.logprobs or 0] * len(targets))
        sequence.scored += len(targets)
    if not all(math.isfinite(each.logprob) for each in scores):
        return Output(job.id, None, finish="overflow")
    return Output(job.id, None, prompt_scores=scores)
