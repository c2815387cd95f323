"""`Request.best_of` for any backend that gives logprobs."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from statistics import fmean

from colab_llm.backends.backlog import Backlog
from colab_llm.errors import RequestError
from colab_llm.generation import Event, Finish, Request, Text

Generate = Callable[[Request], Awaitable[AsyncGenerator[Event]]]


async def best_of(generate: Generate, request: Request) -> AsyncGenerator[Event]:
    """The `n` choices of highest mean log probability, best first, once all have ended."""
    made = request.best_of or request.n
    if made < request.n:
        raise RequestError("best_of is less than n. Raise it, or leave it out.", "best_of")
    if made == request.n:
        return await generate(replace(request, best_of=None))
    wider = replace(request, n=made, best_of=None, logprobs=request.logprobs or 0)
    return _winners(await generate(wider), request)


async def _winners(events: AsyncGenerator[Event], request: Request) -> AsyncGenerator[Event]:
    choices: dict[int, list[Event]] = defaultdict(list)
    backlog = Backlog()
    async with aclosing(events):
        async for event in events:
            backlog.add(event)
            choices[event.choice].append(event)
    ranked = sorted((choices[number] for number in sorted(choices)), key=_likelihood, reverse=True)
    losers = [event for choice in ranked[request.n :] for event in choice]
    unseen = sum(event.usage.completion_tokens for event in losers if isinstance(event, Finish))
    for number, choice in enumerate(ranked[: request.n]):
        for event in choice:
            if isinstance(event, Finish):  # the first choice bears the cost of the losers
                spent, unseen = event.usage.completion_tokens + unseen, 0
                event = replace(event, usage=replace(event.usage, completion_tokens=spent))
            elif isinstance(event, Text) and request.logprobs is None:
                if not event.text:
                    continue
                event = replace(event, logprobs=())
            yield replace(event, choice=number)


def _likelihood(choice: list[Event]) -> float:
    """Of the answer alone: an echoed prompt comes first, and its first token has no score."""
    texts = (event for event in choice if isinstance(event, Text))
    scores = [scored.token.logprob for text in texts for scored in text.logprobs]
    [finish] = (event for event in choice if isinstance(event, Finish))
    is_echoed = scores[:1] == [None]
    answer = scores[finish.usage.prompt_tokens :] if is_echoed else scores
    return fmean([logprob or 0 for logprob in answer]) if answer else -float("inf")
