"""Several users ask at once, and their answers' times become figures."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from colab_llm.bench.client import Endpoint, Measurement, ReplyError
from colab_llm.bench.prompts import Prompter, prompt_of


@dataclass(frozen=True)
class Speed:
    prompt_tokens: int | None  # as the server counts them
    output_tokens: float  # in an answer, on average
    first_token_seconds: float  # the median of the users' waits
    total_tokens_per_second: float  # from the first request to the last token
    decode_tokens_per_second: float | None  # while all users are being answered, if they ever are
    longest_gap_seconds: float  # within any one answer

    @classmethod
    def of(cls, answers: Sequence[Measurement]) -> Self:
        tokens = sum(answer.tokens for answer in answers)
        wall = max(a.arrivals[-1] for a in answers) - min(a.start for a in answers)
        gaps = (later - sooner for a in answers for sooner, later in pairwise(a.arrivals))
        return cls(
            answers[0].prompt_tokens,
            tokens / len(answers),
            statistics.median(answer.wait for answer in answers),
            tokens / wall,
            _decode_rate(answers),
            max(gaps, default=0),
        )


def _decode_rate(answers: Sequence[Measurement]) -> float | None:
    begin, end = max(a.arrivals[0] for a in answers), min(a.arrivals[-1] for a in answers)
    counts = [sum(begin < at <= end for at in answer.arrivals) for answer in answers]
    if not all(counts):
        return None
    # A piece may hold several tokens, so each counts as its answer's average.
    tokens = (n * a.tokens / len(a.arrivals) for n, a in zip(counts, answers, strict=True))
    return sum(tokens) / (end - begin)


@dataclass(frozen=True)
class Load:
    endpoint: Endpoint
    prompter: Prompter

    @classmethod
    def on(cls, endpoint: Endpoint) -> Self:
        """Finds out what the server takes, which also warms it up."""
        # Greedy answers fall into loops, whose draft tokens would all be accepted.
        plain = replace(endpoint.with_a_model(), fields={"temperature": 1.0, **endpoint.fields})
        endpoint = replace(plain, fields={"ignore_eos": True, **plain.fields})
        try:
            endpoint.chat(prompt_of(8), 4).answer()
        except ReplyError as error:
            if error.status not in (400, 422):
                raise
            endpoint = plain  # `ignore_eos` is not OpenAI's own
        return cls(endpoint, Prompter.fitted_to(endpoint))

    def measure(self, users: int, prompt: int, tokens: int, rounds: int = 1) -> Speed:
        """The median round, by total speed."""
        speeds = [Speed.of(self.ask(users, prompt, tokens)) for _ in range(rounds)]
        return sorted(speeds, key=lambda speed: speed.total_tokens_per_second)[(rounds - 1) // 2]

    def ask(self, users: int, prompt: int, tokens: int) -> list[Measurement]:
        prompts = [self.prompter(prompt) for _ in range(users)]
        with ThreadPoolExecutor(users) as pool:
            recordings = list(pool.map(self.endpoint.chat, prompts, [tokens] * users))
        return [recording.answer() for recording in recordings]
