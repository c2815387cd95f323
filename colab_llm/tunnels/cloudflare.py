"""Cloudflare's tunnels: a quick one with no account, or the named one that a token stands for."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from pydantic import AliasPath, BaseModel, Field, ValidationError

from colab_llm.errors import TunnelError
from colab_llm.tunnels.agent import Agent, running
from colab_llm.tunnels.programs import find_cloudflared
from colab_llm.tunnels.provider import (
    CONNECT_SECONDS,
    WATCH_SECONDS,
    Connection,
    FinalTunnelError,
    RateLimitError,
)

# cloudflared mends a lost connection by itself, and a restart would cost a quick tunnel its name.
RECONNECT_SECONDS = 60.0
ROUTES_SECONDS = 3.0  # a named tunnel's routes arrive after it has connected
_FRESH_NAME = (
    "A new trycloudflare.com name can take half a minute to resolve. "
    "A client that tries sooner may remember 'no such host' for a while."
)


class _QuickTunnel(BaseModel):
    hostname: str


class _Route(BaseModel):
    hostname: str = ""
    path: str | None = None
    service: str = ""

    def leads_to(self, local_url: str) -> bool:
        local = urlsplit(local_url)
        hosts = (local.netloc, f"localhost:{local.port}")
        whole_site = not self.path and "*" not in self.hostname
        return whole_site and self.service.rstrip("/") in {f"http://{host}" for host in hosts}


class _Config(BaseModel):
    routes: list[_Route] = Field(validation_alias=AliasPath("config", "ingress"))


@dataclass
class Cloudflare:
    program: Path | None
    token: str | None = field(repr=False)
    name = "cloudflare"

    async def serve(self, local_url: str, report: Callable[[Connection], None]) -> NoReturn:
        program = await find_cloudflared(self.program)
        output = _CloudflaredLog()

        def command(config_path: str) -> list[str]:
            return [
                *(program.path, "tunnel", "--config", config_path, "--no-autoupdate"),
                *("--protocol", "http2", "--metrics", "127.0.0.1:0", "--grace-period", "1s"),
                *("--url", local_url),
                *(["run"] if self.token else []),
            ]

        async with running(
            command,
            config="{}\n",  # or the owner's ~/.cloudflared/config.yml would apply
            hear=output.hear,
            token=self.token,
            variables={"TUNNEL_TOKEN": self.token} if self.token else None,
        ) as agent:
            look = partial(self._look, agent, output, local_url)
            link = await agent.until(look, CONNECT_SECONDS)
            if link and not link.url:
                await agent.until(partial(look, need_url=True), ROUTES_SECONDS)
                link = await agent.until(look, CONNECT_SECONDS)
            while link and agent.exit_code is None:
                report(Connection(link.url, program.notes + link.notes))
                output.complaints.clear()  # what it got over does not explain a later end
                await agent.outlives(WATCH_SECONDS)
                link = await agent.until(look, RECONNECT_SECONDS)
            raise self._explain(agent, output)

    async def _look(
        self, agent: Agent, output: "_CloudflaredLog", local_url: str, need_url: bool = False
    ) -> Connection | None:
        """The tunnel as it stands, or None while it is not connected."""
        if not output.metrics or not (await agent.ask(f"{output.metrics}/ready")).is_success:
            return None
        answer = await agent.ask(f"{output.metrics}/{'config' if self.token else 'quicktunnel'}")
        link = _named_link(answer.content, local_url) if self.token else _quick_link(answer.content)
        return None if link and need_url and not link.url else link

    def _explain(self, agent: Agent, output: "_CloudflaredLog") -> TunnelError:
        said = " ".join(output.complaints)
        new_token = "Copy the tunnel's token from Cloudflare's dashboard, or unset TUNNEL_TOKEN."
        if self.token and agent.exit_code == 255:
            return FinalTunnelError(f"cloudflared says that TUNNEL_TOKEN is not valid. {new_token}")
        if self.token and "Unauthorized" in said:
            # Not final: a tunnel made a moment ago is refused until Cloudflare's edge knows it.
            return TunnelError(f"Cloudflare refused TUNNEL_TOKEN. {new_token}")
        if re.search(r"code: 1015|429 Too Many|status(_code=\"?| )429", said):
            return RateLimitError(
                "Cloudflare is rate-limiting quick tunnels from this address (429). Wait a few "
                "minutes, or set TUNNEL_TOKEN for a named tunnel or NGROK_AUTHTOKEN for ngrok."
            )
        if refusal := re.search(r"provisioning failed with status (\d+)", said):
            return TunnelError(
                f"The request for a quick tunnel was answered with HTTP {refusal[1]}, by "
                "Cloudflare or a proxy. Try later, or set TUNNEL_TOKEN for a named tunnel or "
                "NGROK_AUTHTOKEN for ngrok."
            )
        last_words = f" ({output.complaints[-1][:300]})" if output.complaints else ""
        return TunnelError(
            f"cloudflared {agent.fate}{last_words}. Check that this machine can reach Cloudflare "
            "on ports 443 and 7844, or use --tunnel ngrok."
        )


class _CloudflaredLog:
    """What cloudflared's log has told so far."""

    def __init__(self) -> None:
        self.metrics: str | None = None
        self.complaints: deque[str] = deque(maxlen=10)

    def hear(self, line: str) -> None:
        if started := re.search(r"Starting metrics server on (\S+)/metrics", line):
            self.metrics = self.metrics or f"http://{started[1]}"
        # Its last words come with no level, so the quiet levels are the ones to name.
        elif not re.match(r"(\S+ )?(DBG|INF|WRN) |See 'cloudflared", line):
            self.complaints.append(re.sub(r"^\S+ ERR ", "", line))


def _quick_link(answer: bytes) -> Connection | None:
    # The name is not read from the log, where errors mention api.trycloudflare.com.
    try:
        hostname = _QuickTunnel.model_validate_json(answer).hostname.removeprefix("https://")
    except ValidationError:
        return None
    return Connection(f"https://{hostname}", (_FRESH_NAME,)) if hostname else None


def _named_link(answer: bytes, local_url: str) -> Connection:
    try:
        routes = [route for route in _Config.model_validate_json(answer).routes if route.hostname]
    except ValidationError:
        routes = []
    # The dashboard's routes override --url. A name that leads elsewhere is not offered as ours,
    # for clients would send the key there.
    for route in routes:
        if route.leads_to(local_url):
            return Connection(f"https://{route.hostname}")
    others = "".join(f" {r.hostname}{r.path or ''} goes to {r.service}." for r in routes)
    note = (
        f"The named tunnel is connected, but reports no public hostname for this server.{others} "
        f"In Cloudflare's dashboard, give it a hostname whose service is {local_url}, and use that."
    )
    return Connection(None, (note,))
