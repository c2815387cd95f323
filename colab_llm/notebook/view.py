"""The panel in a cell's output.

Outputs are saved with a notebook, so no key is printed. Some front ends save widgets too, so a key
is in one only after a click, and for a short while.
"""

import contextlib
import threading
import time

import httpx
import ipywidgets
from IPython.display import display

from colab_llm.errors import ColabLLMError
from colab_llm.notebook.card import has_ended, notes, render_card, render_header, render_notes
from colab_llm.notebook.chatbox import ChatBox
from colab_llm.notebook.clicks import CELLS
from colab_llm.notebook.markup import render, set_visible, style
from colab_llm.notebook.messages import reworded
from colab_llm.notebook.plot import Plot
from colab_llm.notebook.switcher import Switcher
from colab_llm.notebook.teammates import Teammates
from colab_llm.server import Server
from colab_llm.server.state import State
from colab_llm.team.ledger import KeyUsage

_WITHOUT_WIDGETS = "The panel needs ipywidgets. Without it, server.link gives the link and its key."
_HIDDEN = (
    "Press <b>Show keys</b> for the link. A notebook may be saved with its widgets, so keys show "
    "for two minutes at a time."
)
_WAITING = "A cell is running. Clicks here, such as Revoke, may wait until it ends or is stopped."
_SHOWN_SECONDS = 120


class NotebookView:
    """Made on the cell's thread, where a display belongs. Later calls only change the widgets."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._state: State | None = None
        self._usage: list[KeyUsage] = []
        self._has_served = False
        self._shown_until = 0.0
        self._shows_owner_key = False  # with the others, after a click of its own
        self._printed_url = ""
        self._plain_notes: list[str] = []
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._build()
        CELLS.watch()
        display(_either(self._panel, _WITHOUT_WIDGETS), raw=True)
        self._nothing = ipywidgets.Box()
        self._fallback = display(_either(self._nothing, ""), raw=True, display_id=True)

    def __call__(self, state: State) -> None:
        is_first, self._state = self._state is None, state
        self._has_served |= state.settled
        if has_ended(state):
            self._ended.set()
            self._chat.forget()
        self._switcher.show(state)
        self._draw()
        if is_first:
            threading.Thread(target=self._watch, name="colab_llm panel", daemon=True).start()
        if state.settled:
            self._tell_in_text(state)

    def _build(self) -> None:
        self._header = ipywidgets.HTML(layout={"flex": "1 1 24em"})
        self._keys = ipywidgets.Button()
        self._keys.on_click(lambda _: self._toggle_keys())
        self._owner_key = ipywidgets.Button(description="Show owner's key")
        self._owner_key.on_click(lambda _: self._show_owner_key())
        self._stop = ipywidgets.Button(description="Stop server")
        self._stop.on_click(lambda _: self._server.stop())
        self._stage = ipywidgets.Label(layout={"width": "13em", "flex": "none"})
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "auto", "flex": "1"})
        self._progress = ipywidgets.HBox([self._stage, self._bar])
        self._notes, self._plot, self._card = (ipywidgets.HTML() for _ in range(3))
        self._team, self._chat = Teammates(self._server), ChatBox(self._server)
        self._switcher = Switcher(self._server)
        tabs = {
            "Share": self._card,
            "Chat": self._chat.widget,
            "Teammates": self._team.widget,
            "Model": self._switcher.widget,
        }
        self._tabs = ipywidgets.Tab(list(tabs.values()))
        for index, title in enumerate(tabs):
            self._tabs.set_title(index, title)
        buttons = ipywidgets.HBox([self._owner_key, self._keys, self._stop])
        buttons.layout.margin = "0 0 0 auto"
        top = ipywidgets.HBox([self._header, buttons], layout={"flex_flow": "row wrap"})
        self._waiting = ipywidgets.HTML()
        # Notes come last: one that appears must not move another button under the pointer.
        parts = [ipywidgets.HTML(style()), top, self._progress, self._plot, self._tabs]
        parts += [self._waiting, self._notes]
        # Hidden until there is a state: a start can fail before that, on a taken port.
        self._panel = ipywidgets.VBox(parts, layout={"display": "none"})
        self._panel.add_class("colab-llm")

    @property
    def _shows_keys(self) -> bool:
        return time.monotonic() < self._shown_until

    def _toggle_keys(self) -> None:
        self._shown_until = 0 if self._shows_keys else time.monotonic() + _SHOWN_SECONDS
        self._shows_owner_key = False
        self._draw()

    def _show_owner_key(self) -> None:
        self._shown_until, self._shows_owner_key = time.monotonic() + _SHOWN_SECONDS, True
        self._draw()

    def _watch(self) -> None:
        """Activity and usage are not part of the State, so they are polled."""
        plot, listed = Plot(), None
        while not self._ended.wait(1):
            with contextlib.suppress(ColabLLMError, httpx.HTTPError):  # it has stopped since
                if model := self._server.state.model:
                    self._plot.value = plot.add(self._server.activity(), model.device)
                self._usage = self._server.teammates()
                self._draw()
                if model and model != listed:
                    self._chat.list_models()
                    listed = model

    def _draw(self) -> None:
        with self._lock:
            if not (state := self._state):
                return
            runs = not has_ended(state)
            has_url = runs and not (state.tunnel and state.tunnel.stage == "opening")
            # A failure to start is the cell's error, and is not told twice.
            set_visible(self._panel, runs or self._has_served)
            set_visible(self._keys, has_url)
            set_visible(self._stop, runs and self._has_served)
            set_visible(self._plot, runs and self._has_served)
            set_visible(self._tabs, has_url or (runs and self._has_served))
            set_visible(self._owner_key, has_url and self._shows_keys and state.key_is_new)
            self._keys.description = "Hide keys" if self._shows_keys else "Show keys"
            self._header.value = render_header(state)
            error = self._has_served and state.error
            self._notes.value = render_notes(state, error)
            waits = runs and self._has_served and CELLS.one_holds_clicks
            self._waiting.value = render("notes", notes=[_WAITING] if waits else [], error=None)
            self._draw_progress(state)
            self._draw_keys(state, has_url)

    def _draw_progress(self, state: State) -> None:
        set_visible(self._progress, state.waiting_for is not None)
        if state.waiting_for:
            stage, done = state.waiting_for
            self._stage.value = stage.capitalize() + ("…" if done in (None, 1) else f" {done:.0%}")
            self._bar.value = done or 0

    def _draw_keys(self, state: State, has_url: bool) -> None:
        links = {}
        if not has_url:
            self._card.value = ""
        elif self._shows_keys:
            self._card.value = render_card(state, with_owner_key=self._shows_owner_key)
            links = {"guest": state.link} | {each.name: each.link for each in state.invites}
        else:
            self._card.value = _HIDDEN
        self._team.show(self._usage, links)

    def _tell_in_text(self, state: State) -> None:
        """The kernel cannot know whether the front end draws widgets, and so shows the notes."""
        if state.url != self._printed_url:
            self._printed_url = state.url
            print(f"Base URL: {state.url}/v1", flush=True)
        lines = [f"Note:     {reworded(note)}" for note in notes(state)]
        if self._fallback and lines != self._plain_notes:
            self._plain_notes = lines
            self._fallback.update(_either(self._nothing, "\n".join(lines)), raw=True)


def _either(widget: ipywidgets.Widget, text: str) -> dict[str, object]:
    """An output that is `widget` where widgets are drawn, and `text` elsewhere."""
    reference = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    return {"application/vnd.jupyter.widget-view+json": reference, "text/plain": text}
