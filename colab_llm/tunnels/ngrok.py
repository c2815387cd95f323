"""ngrok's tunnel.

The agent is run here and not by `pyngrok.connect`, which hands it our whole environment, logs the
lines that echo a bad token, and can wait for ever on a thread that nothing can cancel.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from pydantic import AliasChoices, BaseModel, Field, ValidationError
from pyngrok.log import NgrokLog

from colab_llm.errors import TunnelError
from colab_llm.processes.child import redact
from colab_llm.tunnels.agent import Agent, running
from colab_llm.tunnels.programs import find_ngrok
from colab_llm.tunnels.provider import CONNECT_SECONDS, WATCH_SECONDS, Connection, FinalTunnelError

_SET_TOKEN = (
    "Set NGROK_AUTHTOKEN, in the environment or the notebook's secrets, to the token at "
    "https://dashboard.ngrok.com/get-started/your-authtoken."
)
_STOP_OTHER = "Stop the other agent at https://dashboard.ngrok.com/agents."
_OVER_QUOTA = "Use --tunnel cloudflare, or see the plan at https://dashboard.ngrok.com."
_KNOWN_ERRORS = {
    "ERR_NGROK_4018": (FinalTunnelError, "ngrok needs a verified account's token", _SET_TOKEN),
    "ERR_NGROK_105": (FinalTunnelError, "That does not look like an ngrok token", _SET_TOKEN),
    "ERR_NGROK_107": (FinalTunnelError, "The ngrok token is invalid or was reset", _SET_TOKEN),
    "ERR_NGROK_108": (TunnelError, "The ngrok account runs too many agents", _STOP_OTHER),
    "ERR_NGROK_334": (TunnelError, "The ngrok account's URL is already online", _STOP_OTHER),
    "ERR_NGROK_725": (FinalTunnelError, "ngrok's monthly bandwidth is used up", _OVER_QUOTA),
    "ERR_NGROK_727": (FinalTunnelError, "ngrok's monthly requests are used up", _OVER_QUOTA),
}


class _Endpoint(BaseModel):
    url: str = Field(validation_alias=AliasChoices("public_url", "url"), min_length=1)


@dataclass
class Ngrok:
    token: str | None = field(repr=False)
    name = "ngrok"

    async def serve(self, local_url: str, report: Callable[[Connection], None]) -> NoReturn:
        if not self.token:
            raise FinalTunnelError(f"ngrok needs a token. {_SET_TOKEN}")
        program = await find_ngrok()
        output = _AgentLog()
        # The inspector is off because it would keep each request, with its key and its prompt.
        config = (
            f'version: "3"\nagent:\n  authtoken: {json.dumps(self.token)}\n  inspect_db_size: -1\n'
        )
        async with running(
            lambda path: [program.path, "start", "--none", "--log", "stdout", "--config", path],
            config=config,
            hear=output.hear,
            token=self.token,
        ) as agent:
            url = await self._open(agent, output, local_url)
            # The agent mends a lost connection by itself and keeps the URL.
            while url and agent.exit_code is None:
                trouble = (str(output.known_error),) if output.known_error else ()
                report(Connection(url, program.notes + trouble))
                await agent.outlives(WATCH_SECONDS)
            raise output.explain(agent.fate)

    async def _open(self, agent: Agent, output: "_AgentLog", local_url: str) -> str | None:
        async def settled() -> bool:
            if output.known_error:
                return True
            return bool(output.api and output.started and (await agent.ask(output.api)).is_success)

        if not await agent.until(settled, CONNECT_SECONDS) or output.known_error or not output.api:
            return None
        endpoint = {"name": "colab_llm", "upstream": {"url": local_url}}
        answer = await agent.ask(output.api, endpoint, CONNECT_SECONDS)
        try:
            return _Endpoint.model_validate_json(answer.content).url
        except ValidationError:
            output.complain(redact(answer.text, self.token))
            raise output.explain("opened no endpoint") from None


class _AgentLog:
    """What the agent has told so far."""

    def __init__(self) -> None:
        self.api: str | None = None
        self.started = False
        self.known_error: TunnelError | None = None
        self._complaint = ""

    def hear(self, line: str) -> None:
        entry = NgrokLog(line)
        message = entry.msg or ""
        if "starting web service" in message and entry.addr:
            self.api = f"http://{entry.addr}/api/endpoints"
        elif "tunnel session started" in message:
            self.started = True
        elif "client session established" in message:
            self.known_error, self._complaint = None, ""
        elif entry.lvl in ("ERROR", "CRITICAL") or "ERR_NGROK_" in line:
            self.complain(line if entry.err is None else f"{message}: {entry.err}")
        elif entry.lvl == "NOTSET" and not self._complaint:
            self.complain(line)  # a bad flag or config is reported outside the log's format

    def complain(self, text: str) -> None:
        self._complaint = " ".join(text.split())
        for code in _KNOWN_ERRORS.keys() & re.findall(r"ERR_NGROK_\d+", text):
            kind, reason, next_step = _KNOWN_ERRORS[code]
            self.known_error = kind(f"{reason} ({code}). {next_step}")

    def explain(self, fate: str) -> TunnelError:
        last_words = f" ({self._complaint[:400]})" if self._complaint else ""
        return self.known_error or TunnelError(
            f"ngrok {fate}{last_words}. Check that this machine can reach ngrok and that the "
            "agent is up to date, or use --tunnel cloudflare."
        )
