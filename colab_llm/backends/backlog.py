"""A bound on the events that one request makes the server hold."""

from colab_llm.errors import RequestError
from colab_llm.generation import Event, Text

# Tokens and logprobs. Each takes about 300 bytes until its answer has been sent.
HELD_ENTRIES = 1_000_000


def entries_per_token(logprobs: int | None) -> int:
    return 1 if logprobs is None else 1 + max(logprobs, 1)


def too_much_held() -> RequestError:
    return RequestError(
        f"This answer has over {HELD_ENTRIES:,} tokens and logprobs waiting to be sent. Lower n, "
        "best_of, max_tokens or logprobs, or stream it and read it as it comes."
    )


class Backlog:
    def __init__(self) -> None:
        self._entries = 0

    def add(self, event: Event) -> None:
        """Raises RequestError past the limit."""
        self._entries += _entries(event)
        if self._entries > HELD_ENTRIES:
            raise too_much_held()

    def remove(self, event: Event) -> None:
        self._entries -= _entries(event)


def _entries(event: Event) -> int:
    if isinstance(event, Text) and event.logprobs:
        return sum(entries_per_token(len(scored.best)) for scored in event.logprobs)
    return 1
