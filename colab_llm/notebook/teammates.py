"""The Teammates tab: a row for each key, with its use, its link and a way to revoke it."""

import time
from collections.abc import Callable, Mapping, Sequence

import ipywidgets

from colab_llm.notebook.entry import Entry
from colab_llm.notebook.markup import render
from colab_llm.server import Server
from colab_llm.team.ledger import KeyUsage


class _Row:
    def __init__(self, name: str, revoke: Callable[[], object]) -> None:
        self.usage = ipywidgets.HTML(layout={"flex": "0 1 19em"})
        self.link = ipywidgets.HTML(layout={"flex": "1", "width": "0"})
        self.button = ipywidgets.Button(
            description="New key" if name == "guest" else "Revoke",
            tooltip="The key stops working at once",
            layout={"width": "7em", "margin": "0 0 0 auto"},
        )
        self.button.on_click(lambda _: revoke())
        self.widget = ipywidgets.HBox([self.usage, self.link, self.button])


class Teammates:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._rows: dict[str, _Row] = {}
        self._list = ipywidgets.VBox()
        field = ipywidgets.Text(placeholder="A name, such as ana")
        self._entry = Entry(field, "Add", server.add_teammate)
        self.widget = ipywidgets.VBox([self._list, self._entry.widget])

    def show(self, usage: Sequence[KeyUsage], links: Mapping[str, str]) -> None:
        """`links` are by name, and need not be there."""
        listed = {each.name: each for each in usage if each.name != "owner"}
        # A row stays in its place, or a second click would land on the next teammate's button.
        for name in self._rows.keys() - listed.keys():
            row = self._rows[name]
            row.usage.value = render("member", name=name, facts=["Revoked or expired"])
            row.link.value, row.button.disabled = "", True
        for name, each in listed.items():
            row = self._rows.get(name) or self._add_row(name)
            row.usage.value = render("member", name=name, facts=_facts(each))
            row.link.value = render("invite", name=name, link=links[name]) if name in links else ""
            row.button.disabled = False
        self._list.children = [row.widget for row in self._rows.values()]

    def _add_row(self, name: str) -> _Row:
        self._rows[name] = _Row(name, lambda: self._entry.attempt(self._revoke, name))
        return self._rows[name]

    def _revoke(self, name: str) -> None:
        if any(each.name == name for each in self._server.teammates()):  # not a second click
            self._server.revoke(name)


def _facts(usage: KeyUsage) -> list[str]:
    facts = [
        f"{usage.requests:,} request{'' if usage.requests == 1 else 's'}",
        f"{usage.prompt_tokens + usage.completion_tokens:,} tokens",
    ]
    if usage.open_requests:
        facts.append(f"{usage.open_requests} open")
    elif usage.last_seen:
        facts.append(f"seen {_span(time.time() - usage.last_seen)} ago")
    if usage.expires_at:
        facts.append(f"expires in {_span(usage.expires_at - time.time())}")
    return facts


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0) / 60:.0f} min"
