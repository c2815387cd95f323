"""The Model tab: the catalogue, and a switch to another model."""

import ipywidgets

from colab_llm.hub import catalogue
from colab_llm.notebook.entry import Entry
from colab_llm.notebook.markup import render
from colab_llm.server import Server
from colab_llm.server.state import State


class Switcher:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._is_switching = False
        self._failure: str | None = None
        self._cancel = ipywidgets.Button(description="Cancel switch")
        self._cancel.on_click(lambda _: server.cancel_switch())
        repos = [model.repo for model in catalogue.MODELS]
        field = ipywidgets.Combobox(options=repos, placeholder="A repo id, Hub URL or folder")
        self._entry = Entry(field, "Switch", self._switch, self._cancel, clears=False)
        about = render(
            "catalogue", heading=catalogue.HEADING, rows=catalogue.rows(), note=catalogue.NOTE
        )
        self.widget = ipywidgets.VBox([self._entry.widget, ipywidgets.HTML(about)])

    def show(self, state: State) -> None:
        """The field keeps its text until the new model answers."""
        has_ended = self._is_switching and not state.switching_to
        self._is_switching = state.switching_to is not None
        self._cancel.disabled = not self._is_switching
        if has_ended or state.switch_failure != self._failure:
            self._failure = state.switch_failure
            self._entry.show_error(self._failure)
        if has_ended and not self._failure:
            self._entry.field.value = ""

    def _switch(self, repo_id: str) -> None:
        self._server.switch_model(repo_id, wait=False)
        self._failure = None  # so that the same failure is shown again
