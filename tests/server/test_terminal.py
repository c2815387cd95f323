import io
import re
from dataclasses import replace

import segno
from rich.console import Console

from colab_llm.backends.base import Status
from colab_llm.server.state import State
from colab_llm.server.terminal import TerminalView
from colab_llm.team.members import Invite
from colab_llm.tunnels.supervisor import TunnelStatus
from tests.api.scripted import MODEL

URL = "https://a-rather-long-name-of-four-words.trycloudflare.invalid"
GUEST = "sk-" + "g" * 32
LINK = f"{URL}/#key={GUEST}"
READY = State(
    "http://127.0.0.1:8000",
    "sk-of-the-owner",
    key_is_new=True,
    status=Status("ready", 1, "graphs", notes=("[red]Odd\x1b[2J\nname",)),
    model=MODEL,
    tunnel=TunnelStatus("open", "cloudflare", URL),
    guest_key=GUEST,
    invites=(Invite("ana", "sk-ana", f"{URL}/#key=sk-ana"),),
    expires_at=1_800_000_000,
)
LOADING = replace(READY, status=Status("loading"), model=None)


def shown(*states, terminal, width=60, **options):
    screen = io.StringIO()
    view = TerminalView(Console(file=screen, force_terminal=terminal, width=width), **options)
    for state in states:
        view(state)
    return (
        re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", screen.getvalue()) if terminal else screen.getvalue()
    )


def test_a_pipe_gets_each_fact_once_on_a_whole_plain_line():
    lines = shown(LOADING, READY, READY, terminal=False).splitlines()
    facts = dict(re.split(": +", line, maxsplit=1) for line in lines)
    assert len(facts) == len(lines) and all(line.isprintable() for line in lines)
    assert (facts["Link"], facts["API key"], facts["Owner key"]) == (LINK, GUEST, READY.api_key)
    assert facts["Teammate"] == f"ana  {URL}/#key=sk-ana"
    assert facts["Expires"].startswith("2027-01-15") and facts["Note"] == "[red]Odd [2J name"


def test_output_that_may_be_saved_with_a_notebook_has_no_key():
    for terminal in (False, True):
        output = shown(LOADING, READY, terminal=terminal, shows_keys=False)
        assert "sk-" not in output and URL in output and "server.link" in output


def test_a_terminal_gets_the_same_facts_and_a_qr_code_of_the_guests_link():
    banner = shown(LOADING, READY, terminal=True).partition(" colab_llm ")[2].splitlines()
    assert set(shown(READY, terminal=False).splitlines()) < set(banner)
    assert banner[-1].startswith("Owner key:") and "keep this to yourself" in banner[-2]
    code = [line for line in banner if re.fullmatch("[ ▀▄█]+", line)]
    rows = [[char in dark for char in line[2:-2]] for line in code for dark in ("▀█", "▄█")]
    assert rows[2:-3] == [list(row) for row in segno.make_qr(LINK, error="l").matrix]


def test_no_qr_code_is_drawn_where_it_could_not_be_used():
    assert "█" not in shown(READY, terminal=True, width=30)
    assert "█" not in shown(replace(READY, tunnel=None), terminal=True)


def test_a_key_that_the_owner_gave_is_never_shown():
    for terminal in (True, False):
        assert READY.api_key not in shown(replace(READY, key_is_new=False), terminal=terminal)
