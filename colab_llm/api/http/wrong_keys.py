"""The rate limit on wrong keys.

It is one limit for everybody, because behind a tunnel all clients come from loopback and the
headers that name their addresses can be forged. That is safe since a valid key never meets it.
"""

import logging
import math
import time
from collections import Counter

from colab_llm.errors import BusyError

log = logging.getLogger(__name__)

WINDOW_SECONDS = 60
DIFFERENT_KEYS = 20
REPEATS = 60  # of one key. Counted apart, so that a client with a stale key uses up only its own


class WrongKeyLimit:
    def __init__(self) -> None:
        self._until = 0.0
        self._tries = Counter[int]()
        self._logged = False

    def count(self, keys: tuple[bytes, ...]) -> None:
        """`keys` are one request's. Raises BusyError past the limit."""
        if (now := time.monotonic()) >= self._until:
            self._until, self._tries, self._logged = now + WINDOW_SECONDS, Counter(), False
        guess = hash(keys)
        if guess in self._tries or len(self._tries) < DIFFERENT_KEYS:
            self._tries[guess] += 1
            if self._tries[guess] <= REPEATS:
                return
        if not self._logged:
            self._logged = True
            log.warning("Many requests have a wrong key. Valid keys are not affected.")
        raise BusyError(
            "The API key is wrong or revoked, and too many such have been tried. "
            "A valid key works at once.",
            math.ceil(self._until - now),
        )
