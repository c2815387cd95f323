"""What each key has open and has used: bounds the queues, and accounts for each request.

It is written on the server's loop, and may be read from any thread.
"""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from colab_llm.errors import BusyError
from colab_llm.memory import Memory
from colab_llm.team.members import Member
from colab_llm.team.metrics import Metrics
from colab_llm.team.record import RequestRecord
from colab_llm.team.store import Totals

log = logging.getLogger(__name__)

OPEN_PER_KEY = 256  # on any route, idle WebSockets included
QUEUED_PER_KEY = 128  # with the model, running or waiting. A quick tunnel carries 200 in all
CHOICES_PER_KEY = 2048
QUEUED = 512
RESERVED = 128  # of those, for keys that have fewer than FEW
FEW = 4
# A budget is per key. All keys together have SHARES times that, which binds only those keys that
# hold over 1/LIGHT of their own: so heavy users cannot shut the others out.
SHARES, LIGHT = 4, 16
_RATE_SECONDS = 2
_RATE_STEP = 0.1


@dataclass(frozen=True)
class Activity:
    tokens_per_second: float
    running: int
    waiting: int  # for their first token
    memory: Memory | None


@dataclass(frozen=True)
class KeyUsage:
    """Since the key was made. A request counts once it has ended."""

    name: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    open_requests: int
    last_seen: int | None = None  # this and the next are in seconds since the epoch
    expires_at: float | None = None


@dataclass
class _Account:
    open: int = 0
    queued: int = 0
    choices: int = 0
    reserved: Counter[str] = field(default_factory=Counter)  # by budget
    totals: Totals = field(default_factory=Totals)


class Ledger:
    def __init__(self, earlier: Mapping[str, Totals] | None = None) -> None:
        """`earlier` is the usage of earlier runs, by the key's id."""
        self.metrics = Metrics()
        self.most_open = OPEN_PER_KEY  # lowered where the server can hold few connections
        self._accounts = defaultdict[str, _Account](_Account)  # by the key's id
        self._accounts |= {key: _Account(totals=totals) for key, totals in (earlier or {}).items()}
        self._unsaved: dict[str, Totals] = {}
        self._reserved = Counter[str]()  # by budget, over all keys
        self._queue: dict[RequestRecord, str] = {}  # with the key's id, oldest first
        # When each recent step of time began, and the tokens in it.
        self._steps = deque([[0.0, 0.0]], round(_RATE_SECONDS / _RATE_STEP) + 1)

    def enter(self, record: RequestRecord, member: Member) -> None:
        """Raises BusyError."""
        record.member, account = member, self._accounts[member.id]
        account.open += 1
        self._count(member.id, Totals(last_seen=int(time.time())))
        if account.open > (most := min(OPEN_PER_KEY, self.most_open)):
            raise _busy(f"This key has {most} requests open")

    def reserve(self, record: RequestRecord, what: str, amount: int, budget: int) -> None:
        """Count `amount` of the budget named `what` until the request ends. Raises BusyError."""
        assert record.member
        account = self._accounts[record.member.id]
        wanted = account.reserved[what] + amount
        if wanted > budget:
            raise _busy(f"This key's open requests would hold over {budget:,} {what}")
        if wanted > budget // LIGHT and self._reserved[what] + amount > SHARES * budget:
            raise _busy(f"The server's open requests hold too many {what}")
        for held in (record.reserved, account.reserved, self._reserved):
            held[what] += amount

    def enqueue(self, record: RequestRecord, choices: int) -> None:
        """A batch calls this for each of its prompts, and takes one place. Raises BusyError."""
        assert record.member
        account = self._accounts[record.member.id]
        if account.choices + choices > CHOICES_PER_KEY:
            raise _busy(f"This key would have over {CHOICES_PER_KEY} answers under way")
        if record not in self._queue:
            if account.queued >= QUEUED_PER_KEY:
                raise _busy(f"This key has {QUEUED_PER_KEY} requests queued")
            if len(self._queue) >= (QUEUED if account.queued < FEW else QUEUED - RESERVED):
                raise _busy("The server's queue is full")
            self._queue[record] = record.member.id
            account.queued += 1
        account.choices += choices
        record.choices += choices

    def add_tokens(self, count: int) -> None:
        """For the rate alone."""
        if (now := time.monotonic()) - self._steps[-1][0] >= _RATE_STEP:
            self._steps.append([now, 0])
        self._steps[-1][1] += count

    def leave(self, record: RequestRecord) -> None:
        self.metrics.count(record)
        if not record.member:  # strangers would crowd the team out of the log
            return
        account = self._accounts[record.member.id]
        account.open -= 1
        account.reserved -= record.reserved
        self._reserved -= record.reserved
        if self._queue.pop(record, None):
            account.queued -= 1
            account.choices -= record.choices
            requests = int(record.ending != "refused")
            used = Totals(requests, record.prompt_tokens, record.completion_tokens)
            self._count(record.member.id, used)
        if record.method not in ("GET", "HEAD") or record.status >= 400:  # pages and scrapers poll
            log.info("%s", record.log_line())

    def is_generating(self) -> bool:
        return any(record.generates for record in list(self._queue))

    def usage(self, member: Member) -> KeyUsage:
        account = self._accounts.get(member.id) or _Account()
        return KeyUsage(
            member.name,
            open_requests=account.queued,
            expires_at=member.expires_at,
            **asdict(account.totals),
        )

    def take_unsaved(self) -> dict[str, Totals]:
        """The usage since the last call, by the key's id."""
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def _count(self, key: str, more: Totals) -> None:
        self._accounts[key].totals += more
        self._unsaved[key] = self._unsaved.get(key, Totals()) + more

    def queue_place(self, member: Member) -> int | None:
        """Keys take turns, so it is the key's place among those that wait. 1 is next."""
        keys = list(
            dict.fromkeys(key for record, key in self._queue.copy().items() if _waits(record))
        )
        return keys.index(member.id) + 1 if member.id in keys else None

    def activity(self, memory: Memory | None) -> Activity:
        since, records = time.monotonic() - _RATE_SECONDS, list(self._queue)
        tokens = sum(count for began, count in self._steps.copy() if began >= since)
        waiting = sum(map(_waits, records))
        return Activity(tokens / _RATE_SECONDS, len(records) - waiting, waiting, memory)


def _waits(record: RequestRecord) -> bool:
    return record.generates and record.first_token is None


def _busy(cause: str) -> BusyError:
    return BusyError(f"{cause}. Try again when some have finished.")
