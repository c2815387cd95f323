"""Log probabilities as JSON, in the two forms that the dialects use."""

from colab_llm.api.http.streaming import Json
from colab_llm.generation import ScoredToken, Token

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(_LEAST, token.logprob)


def entry(scored: ScoredToken) -> Json:
    return {**_described(scored.token), "top_logprobs": [_described(each) for each in scored.best]}


def _described(token: Token) -> Json:
    return {"token": token.text, "logprob": logprob(token), "bytes": list(token.utf8)}


def best_by_text(scored: ScoredToken) -> Json | None:
    """The best tokens and, as at OpenAI, the chosen one. Of two spelt alike, the likelier stays."""
    if scored.token.logprob is None:
        return None
    best: Json = {}
    for token in (*scored.best, scored.token):
        best.setdefault(token.text, logprob(token))
    return best
