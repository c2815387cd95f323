"""Draft tokens from a sequence's own text: what followed the last time that it ended like this."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from operator import mul

from colab_llm.engine.speculation.cost_model import AcceptanceRate

# A match of at least so many tokens is at first trusted this much.
_LENGTHS, _FIRST_RATES = (1, 2, 3, 5, 8, 16), (0.15, 0.3, 0.5, 0.7, 0.85, 0.93)
_RESUMES_WITHIN = 24  # tokens past the place where a quotation broke off
_RESUMING_CREDIT = 3  # tokens of match that being found there is worth


class NgramProposer:
    """It learns from every token, verified as a draft or not, so a poor rate costs no steps."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character a token, for str's fast search
        self._source = 0  # where the next token is expected to be found
        self._matched = 0  # how many tokens before that place are those at the end
        self._credit = 0
        self._broke_off: int | None = None
        self._rates = [AcceptanceRate(chance) for chance in _FIRST_RATES]

    def follow(self, tokens: Sequence[int]) -> None:
        for token in tokens[len(self._text) :]:
            self._text += chr(token)
            if self._matched:
                right = self._text[self._source] == self._text[-1]
                self._rate_at(self._matched).observe(right)
                if not right and self._matched + self._credit > _RESUMING_CREDIT:
                    self._broke_off = self._source
                self._source, self._matched = self._source + 1, (self._matched + 1) * right
        if self._matched < _LENGTHS[-1]:
            self._search()

    def chances(self, most: int) -> list[float]:
        """That the first draft token is accepted, that the first two are, and so on."""
        lengths = range(self._matched, self._matched + most) if self._matched else ()
        return list(accumulate((self._rate_at(length).value for length in lengths), mul))

    def propose(self, count: int) -> list[int]:
        """A source that runs into the end goes on in a loop."""
        return list(map(ord, islice(cycle(self._text[self._source :][:count]), count)))

    def _rate_at(self, matched: int) -> AcceptanceRate:
        return self._rates[bisect(_LENGTHS, matched + self._credit) - 1]

    def _search(self) -> None:
        """The longest match, and of those the one that resumes a quotation, else the latest."""
        text, before = self._text, self._matched
        end = len(text) - 1
        while self._matched < _LENGTHS[-1]:
            at = text.rfind(text[-self._matched - 1 :], 0, end)
            if at < 0:
                break
            self._matched += 1
            self._source = end = at + self._matched
        if self._matched > before:
            self._credit = 0
            if self._broke_off is not None:
                end = min(len(text) - 1, self._broke_off + _RESUMES_WITHIN)
                start = max(0, self._broke_off + 1 - self._matched)
                if (at := text.find(text[-self._matched :], start, end)) >= 0:
                    self._source, self._credit = at + self._matched, _RESUMING_CREDIT
