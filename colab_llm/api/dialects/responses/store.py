"""Finished responses, in bounded memory, each for the key that asked for it."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from colab_llm.api.http import limits
from colab_llm.api.http.records import caller
from colab_llm.generation import Media, Message

_OVERHEAD = 256  # bytes, for the objects around a message's or a call's text


@dataclass(frozen=True)
class Stored:
    json: str
    asked: tuple[Message, ...]  # earlier turns too, but no instructions
    output: tuple[Message, ...]  # one for each of its items
    added: bytes  # the tools that its items have brought, pickled, so that their size is known

    @cached_property
    def size(self) -> int:
        """Turns that it shares with other responses count in full, since it may outlive them."""
        size = len(self.json) + len(self.added)
        for message in (*self.asked, *self.output):
            texts = [message.text, message.reasoning, message.answers]
            texts += [part.source for part in message.parts if isinstance(part, Media)]
            for call in message.tool_calls:
                texts += [call.id, call.name, call.arguments]
            size += _OVERHEAD + sum(map(sys.getsizeof, texts))
        return size


class Store:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, Stored]] = defaultdict(dict)  # oldest first
        self._sizes: Counter[str] = Counter()

    def get(self, response_id: str) -> Stored | None:
        return self._by_key[caller().id].get(response_id)

    def put(self, response_id: str, stored: Stored) -> None:
        """Room comes from the key that holds most, so that one key cannot crowd out the rest."""
        key = caller().id
        self._by_key[key][response_id] = stored
        self._sizes[key] += stored.size
        while self._sizes.total() > limits.STORED_BYTES:
            [(largest, _)] = self._sizes.most_common(1)
            self._remove(largest, next(iter(self._by_key[largest])))

    def delete(self, response_id: str) -> None:
        self._remove(caller().id, response_id)

    def _remove(self, key: str, response_id: str) -> None:
        self._sizes[key] -= self._by_key[key].pop(response_id).size
