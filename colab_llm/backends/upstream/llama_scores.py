"""A prompt's logprobs from llama-server, which gives them only for tokens that it generates.

So it is made to generate the prompt: a request a token, each on the cache of the one before.
The logprobs that it reports are from before the bias that forces the token.
"""

import codecs
from collections.abc import AsyncGenerator
from dataclasses import replace

from pydantic import BaseModel

from colab_llm.backends.upstream.chunks import LogprobEntry, spelt
from colab_llm.backends.upstream.llama_tokens import LlamaTokens
from colab_llm.backends.upstream.refusals import Json, UpstreamError
from colab_llm.generation import ScoredToken


class _Step(BaseModel):
    completion_probabilities: tuple[LogprobEntry]


async def score(
    vocabulary: LlamaTokens, tokens: tuple[int, ...], best: int, slot: Json
) -> AsyncGenerator[ScoredToken]:
    text, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    pieces, shown = await vocabulary.pieces(tokens), await vocabulary.visible(tokens)
    for at, piece in enumerate(pieces):
        scored = ScoredToken(spelt(piece, None), (), offset)
        if at:
            step = {**slot, "prompt": tokens[:at], "cache_prompt": slot["cache_prompt"] or at > 1}
            whole = not scored.token.text.startswith("bytes:")
            logprob, others = await _next(vocabulary, step, tokens[at], whole, best)
            ranked = tuple(each.described() for each in others[:best])
            scored = ScoredToken(replace(scored.token, logprob=logprob), ranked, offset)
        yield scored
        offset += len(text.decode(shown[at]))


async def _next(
    vocabulary: LlamaTokens, step: Json, token: int, whole: bool, best: int
) -> tuple[float | None, list[LogprobEntry]]:
    """Part of a character is never reported as generated, so it is looked for among the best."""
    link, forced = vocabulary.link, token if whole else vocabulary.plain
    for width in [max(best, 1)] if whole else [256, 8192, vocabulary.size]:
        body = {
            **step,
            "n_predict": 1,
            "temperature": 0,
            "samplers": ["temperature"],
            "logit_bias": [[forced, 1e6]],
            "n_probs": width,
            "response_fields": ["completion_probabilities"],
        }
        [entry] = (await link.ask(f"{link.root}/completion", _Step, body)).completion_probabilities
        others = entry.top_logprobs or []
        for each in (entry, *others):
            if each.id == token:
                return each.logprob, others
    raise UpstreamError("could not score a token")
