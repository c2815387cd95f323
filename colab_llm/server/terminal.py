"""Shows a server's progress, links and keys: a banner on a terminal, or plain lines in a pipe."""

import time
from collections.abc import Iterator

import segno
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.rule import Rule
from rich.text import Text

from colab_llm.server.state import State

Fact = tuple[str, str]
_STYLES = {"Note": "yellow", "Expires": "yellow", "Owner key": "red"}
_BANNER_ONLY = ("API key", "Owner key", "Teammate", "Model", "Kernels")
_KEYS_ARE_HIDDEN = (
    "not printed, as output is saved with a notebook. server.link and server.invites() give the "
    "links, and with ipywidgets installed a panel shows them."
)
_BLOCKS = {(0, 0): " ", (1, 0): "▀", (0, 1): "▄", (1, 1): "█"}


class TerminalView:
    """Prints each fact when it is new. Lines never wrap, so a link or key can be copied whole."""

    def __init__(self, console: Console | None = None, shows_keys: bool = True) -> None:
        self._shows_keys = shows_keys
        self._console = console or Console(force_jupyter=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("")
        self._printed: list[Fact] = []
        self._bannered: str | None = None  # the link that the last banner had

    def __call__(self, state: State) -> None:
        if state.waiting_for:
            stage, done = state.waiting_for
            self._bar.update(self._task, description=stage, total=1, completed=done or 0)
            self._bar.start()
        elif not self._bar.disable:
            self._bar.stop()
        if state.status.stage in ("failed", "stopped"):
            return
        facts = list(self._facts(state))
        has_banner = self._console.is_terminal and self._shows_keys
        if has_banner and state.settled and state.link != self._bannered:
            self._bannered = state.link
            self._print_banner(state, facts)
        else:
            # On a terminal the keys wait for the banner. The link shows the progress meanwhile.
            held = _BANNER_ONLY if has_banner and not self._bannered else ()
            self._print([f for f in facts if f not in self._printed and f[0] not in held])
        self._printed = facts

    def _facts(self, state: State) -> Iterator[Fact]:
        status, tunnel = state.status, state.tunnel
        yield "Local URL", state.local_url
        if tunnel and tunnel.url:
            yield "Public URL", tunnel.url
        if tunnel and state.expires_at:
            yield "Expires", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(state.expires_at))
        if not self._shows_keys:
            yield "Link", _KEYS_ARE_HIDDEN
        else:
            if not (tunnel and tunnel.stage == "opening"):
                yield "Link", state.link
                yield from (("Teammate", f"{each.name}  {each.link}") for each in state.invites)
            yield "API key", state.guest_key
            yield "Owner key", state.shown_key or "the one that you gave"
        yield from (("Note", note) for note in state.notes)
        if state.switching_to:
            yield "Switching", f"to {state.switching_to}"
        if model := state.model:
            yield "Model", f"{model.name} on the {model.device}, {model.context} tokens"
            if status.path:
                yield "Kernels", status.path
            if state.settled:
                yield "Ready", f"open the link, or point an OpenAI client at {state.url}/v1"
        elif self._bar.disable:
            tenths = int((status.progress or 0) * 10) if status.stage == "downloading" else 0
            yield "Stage", f"{status.stage} {tenths}0%" if tenths else status.stage

    def _print_banner(self, state: State, facts: list[Fact]) -> None:
        """With no frame at the sides, which would break a long link into lines."""
        console = self._console
        console.print(Rule("colab_llm", style="green"))
        code = _qr_code(state.link)
        # A phone cannot reach loopback, and a code that wraps or lacks its blocks cannot be read.
        reachable = not state.url.startswith(("http://127.", "http://[::1]"))
        if reachable and len(code[0]) <= console.width and not console.options.ascii_only:
            for line in code:
                console.print(Text(line, "#000000 on #ffffff"))
            console.print()
        self._print([fact for fact in facts if fact[0] != "Owner key"])
        console.print(Rule("keep this to yourself", style="red"))
        self._print([fact for fact in facts if fact[0] == "Owner key"])

    def _print(self, facts: list[Fact]) -> None:
        for label, value in facts:
            # A model's name or a program's error must not be able to steer the terminal.
            text = "".join(char if char.isprintable() else " " for char in value)
            heading = (f"{label + ':':<12}", f"bold {_STYLES.get(label, 'green')}")
            self._console.print(Text.assemble(heading, text), soft_wrap=True)


def _qr_code(link: str) -> list[str]:
    """Two rows of modules a line, dark on light."""
    rows = [list(row) for row in segno.make_qr(link, error="l").matrix_iter(border=2)]
    rows.append([0] * len(rows))
    pairs = zip(rows[::2], rows[1::2], strict=True)
    return ["".join(map(_BLOCKS.__getitem__, zip(*pair, strict=True))) for pair in pairs]
