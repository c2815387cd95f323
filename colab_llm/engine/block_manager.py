"""The pages of the KV cache: who holds each, and which prefixes the full ones spell."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from colab_llm.kernels.blocks import SCRATCH_PAGE


class PagePool:
    def __init__(self, pages: int) -> None:
        self._holders = [0] * pages
        # In order of reuse. A free page keeps its contents, and its name, until it is taken.
        self._free = OrderedDict.fromkeys(page for page in range(pages) if page != SCRATCH_PAGE)
        self._by_name: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return len(self._holders) - 1 - self.free

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages for as long a start of `names` as is cached."""
        found = []
        for name in names:
            if name not in self._by_name:
                break
            found.append(self._by_name[name])
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` pages and `count` new ones, or none if there are too few."""
        if count + sum(page in self._free for page in shared) > self.free:
            return None
        pages = list(shared)
        for page in shared:
            self._free.pop(page, None)
        for _ in range(count):
            page, _ = self._free.popitem(last=False)
            if page in self._name_of:
                del self._by_name[self._name_of.pop(page)]
            pages.append(page)
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, name: bytes) -> None:
        """Offer a page, now full and computed, to later prompts."""
        if self._by_name.setdefault(name, page) == page:
            self._name_of[page] = name

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives its continuations
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._name_of)
