"""The Chat tab. It calls the local API as any client does, so it needs no tunnel."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

import httpx
import ipywidgets

from colab_llm.api.http.errors import TOO_LONG
from colab_llm.errors import BusyError, ContextLengthError, EngineError
from colab_llm.notebook.entry import Entry
from colab_llm.notebook.markup import render, set_visible
from colab_llm.server import Server

_DRAW_SECONDS = 0.15  # each drawing sends the whole conversation
_CUT_OFF = "The server closed the connection before the answer ended."
_LEFT_OUT = "The context is full, so the oldest turns were left out."


@dataclass
class _Turn:
    question: str
    answer: str = ""
    reasoning: str = ""
    footnote: str = "…"
    error: str = ""
    is_open: bool = True
    is_left_out: bool = False
    connection: socket.socket | None = None


class ChatBox:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._turns: list[_Turn] = []
        self._cleared: list[_Turn] = []  # for Undo, until the next question
        self._lock = threading.Lock()
        self._shown = ipywidgets.HTML()
        self._stop = ipywidgets.Button(description="Stop")
        self._stop.on_click(lambda _: self._end(self._turns[-1:], "Stopped"))
        self._clear = ipywidgets.Button()
        self._clear.on_click(lambda _: self._clear_or_undo())
        self._picker = ipywidgets.Dropdown(layout={"display": "none", "width": "12em"})
        field = ipywidgets.Text(placeholder="Message the model")
        self._entry = Entry(field, "Send", self._ask, self._stop, self._clear, self._picker)
        self.widget = ipywidgets.VBox([self._shown, self._entry.widget])
        self._draw()

    def forget(self) -> None:
        ended, self._turns, self._cleared = self._turns, [], []
        self._entry.field.value = ""
        self._end(ended, "")

    def list_models(self) -> None:
        """Shows a picker if there are several, such as adapters. It blocks, and may raise."""
        listing = httpx.get(**self._call("models")).raise_for_status().json()["data"]
        names = tuple(card["id"] for card in listing if card.get("max_model_len"))
        if names != self._picker.options:
            chosen, self._picker.options = self._picker.value, names
            self._picker.value = chosen if chosen in names else names[0]
        set_visible(self._picker, len(names) > 1)

    def _call(self, route: str) -> dict[str, Any]:
        return {
            "url": f"{self._server.local_url}/v1/{route}",
            "headers": {"Authorization": f"Bearer {self._server.api_key}"},
            "timeout": 60,  # the server sends a keep-alive every 15 s
            "trust_env": False,
        }

    def _clear_or_undo(self) -> None:
        self._turns, self._cleared = self._cleared, self._turns
        self._end(self._cleared, "Stopped")

    def _ask(self, question: str) -> None:
        if any(turn.is_open for turn in self._turns):
            raise BusyError("Wait for the answer, or stop it.")
        earlier = [turn for turn in self._turns if turn.answer and not turn.is_left_out]
        self._turns.append(turn := _Turn(question))
        self._cleared = []
        self._draw()
        threading.Thread(target=self._answer, args=(turn, earlier), daemon=True).start()

    def _answer(self, turn: _Turn, earlier: list[_Turn]) -> None:
        footnote = failure = ""
        try:
            footnote = self._answer_to_fit(turn, earlier)
        except (ContextLengthError, EngineError) as error:
            failure = str(error)
        except httpx.HTTPError:
            failure = _CUT_OFF
        self._end([turn], footnote, failure)

    def _answer_to_fit(self, turn: _Turn, earlier: list[_Turn]) -> str:
        """Leaves the older half of the turns out until the rest fit. Returns the footnote."""
        messages = [
            {"role": role, "content": content}
            for each in earlier
            for role, content in (("user", each.question), ("assistant", each.answer))
        ]
        messages.append({"role": "user", "content": turn.question})
        body = {"model": self._picker.value, "messages": messages, "stream": True}
        try:
            with httpx.stream("POST", json=body, **self._call("chat/completions")) as response:
                return self._read(response, turn)
        except ContextLengthError:
            if not earlier:
                raise
        half = (len(earlier) + 1) // 2
        footnote = self._answer_to_fit(turn, earlier[half:])
        for each in earlier[:half]:
            each.is_left_out = True
        return footnote or _LEFT_OUT

    def _read(self, response: httpx.Response, turn: _Turn) -> str:
        """Fills in `turn`, and returns its footnote."""
        if response.is_error:
            error = json.loads(response.read())["error"]
            kind = ContextLengthError if error["code"] == TOO_LONG else EngineError
            raise kind(error["message"])
        turn.connection = response.extensions["network_stream"].get_extra_info("socket")
        due = 0.0
        for line in response.iter_lines():
            if not turn.is_open:
                return ""
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise EngineError(chunk["error"]["message"])
            [choice] = chunk["choices"]
            turn.answer += choice["delta"].get("content") or ""
            turn.reasoning += choice["delta"].get("reasoning_content") or ""
            if finish := choice["finish_reason"]:
                return "Reached the length limit" if finish == "length" else ""
            if time.monotonic() >= due:  # else a drawing that is still to come will show this
                due = time.monotonic() + _DRAW_SECONDS
                threading.Timer(_DRAW_SECONDS, self._draw).start()
        raise EngineError(_CUT_OFF)

    def _end(self, turns: list[_Turn], footnote: str, error: str = "") -> None:
        for turn in turns:
            if turn.is_open:
                turn.is_open, turn.footnote, turn.error = False, footnote, error
                if turn.connection:  # close() would not wake the thread that waits on it
                    with contextlib.suppress(OSError):
                        turn.connection.shutdown(socket.SHUT_RDWR)
        self._entry.show_error(None)  # there is no answer to wait for any more
        self._draw()

    def _draw(self) -> None:
        with self._lock:
            self._shown.value = render("chat", turns=self._turns)
            busy = any(turn.is_open for turn in self._turns)
            self._stop.disabled = not busy  # never in Send's place, where a double click would land
            self._clear.description = "Undo clear" if self._cleared else "Clear"
