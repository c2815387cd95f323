"""A text field with a button, and room below for what went wrong."""

import threading
from collections.abc import Callable, Mapping

import ipywidgets

from colab_llm.errors import ColabLLMError
from colab_llm.notebook.clicks import CELLS
from colab_llm.notebook.markup import render

_ENTER_SECONDS = 0.3  # a front end sends Enter just before the text
_HELD_BACK_SECONDS = 2.0  # it holds a second change back until the kernel has taken the first


class Entry:
    """Calls `action` with the text, on a click or on Enter. A refused text stays in the field."""

    def __init__(
        self,
        field: ipywidgets.Text,
        verb: str,
        action: Callable[[str], object],
        *buttons: ipywidgets.Widget,
        clears: bool = True,
    ) -> None:
        self.field = field
        self.button = ipywidgets.Button(description=verb, button_style="primary")
        self._action, self._clears = action, clears
        self._error = ipywidgets.HTML()
        self._timer: threading.Timer | None = None
        # One message with the whole text. Sent a letter at a time, it is overtaken by the click.
        field.continuous_update = False
        field.layout = {"flex": "1", "width": "auto", "margin": "0"}
        field.on_msg(self._on_message)  # on_submit is deprecated in ipywidgets 8
        field.observe(self._on_change, "value")
        self.button.on_click(lambda _: self._submit_within(0))
        self.widget = ipywidgets.VBox(
            [ipywidgets.HBox([field, self.button, *buttons]), self._error]
        )

    def attempt(self, action: Callable[[str], object], text: str) -> bool:
        """Whether it worked. If not, the reason is shown."""
        self.show_error(None)
        try:
            action(text)
        except ColabLLMError as error:
            self.show_error(error)
            return False
        return True

    def show_error(self, error: object) -> None:
        self._error.value = render("notes", notes=(), error=error)

    def _on_message(self, _: object, content: Mapping[str, object], __: object) -> None:
        if content.get("event") == "submit":
            self._submit_within(_ENTER_SECONDS)

    def _on_change(self, _: object) -> None:
        self.show_error(None)
        if self._timer:  # this is the text that it waits for
            self._submit()

    def _submit_within(self, seconds: float) -> None:
        if CELLS.one_just_ended or not self.field.value:
            seconds = _HELD_BACK_SECONDS
        if not seconds:
            self._submit()
        elif not self._timer:
            self._timer = threading.Timer(seconds, self._submit)
            self._timer.start()

    def _submit(self) -> None:
        if timer := self._timer:
            timer.cancel()
        self._timer = None
        text = self.field.value.strip()
        if text and self.attempt(self._action, text) and self._clears:
            self.field.value = ""
