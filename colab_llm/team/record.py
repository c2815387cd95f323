"""One HTTP request or WebSocket, as far as it is counted. It holds nothing that a client wrote."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from colab_llm.team.members import Member

Ending = Literal["complete", "cancelled", "failed", "revoked", "refused"]


@dataclass(eq=False)
class RequestRecord:
    member: Member | None = None  # None until a valid key is shown
    method: str = "WS"
    route: str = "other"  # the route's pattern, never the path
    status: int = 0  # HTTP's, or a WebSocket's close code; 0 if the client left before either
    fault: Ending | None = None
    choices: int = 0  # asked of the model; each embedding call is one
    unfinished: int = 0  # of those
    generates: bool = False
    reserved: Counter[str] = field(default_factory=Counter)  # of the ledger's budgets
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None  # seconds after `began`

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def ending(self) -> Ending:
        if self.fault:
            return self.fault
        if 400 <= self.status < 500 or self.status in (503, 1007, 1008, 1013):
            return "refused"
        if self.status in (500, 1011):
            return "failed"
        return "cancelled" if self.unfinished or not self.status else "complete"

    def log_line(self) -> str:
        name = json.dumps(self.member and self.member.name, ensure_ascii=False)
        first = "-" if self.first_token is None else f"{self.first_token:.3f}"
        return (
            f"{self.method} {self.route} key={name} status={self.status} ending={self.ending} "
            f"prompt_tokens={self.prompt_tokens} cached_tokens={self.cached_tokens} "
            f"completion_tokens={self.completion_tokens} "
            f"first_token_seconds={first} seconds={self.seconds:.3f}"
        )
