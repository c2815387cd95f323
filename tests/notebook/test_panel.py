"""The panel's parts with no kernel. test_run_all.py presses its buttons through a real one."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import ipywidgets
import pytest

from colab_llm.backends.base import Status
from colab_llm.errors import BusyError, ContextLengthError, EngineError
from colab_llm.generation import Text
from colab_llm.memory import Memory
from colab_llm.notebook import cell, view
from colab_llm.notebook.messages import reworded
from colab_llm.notebook.plot import Plot
from colab_llm.notebook.view import NotebookView
from colab_llm.team.ledger import Activity
from tests.api.live import KEY, LiveServer
from tests.api.scripted import MODEL, Pause, ScriptedBackend, finish
from tests.clients import wait_for
from tests.notebook.test_card import SERVING


class Panel:
    def __init__(self, server):
        self.view = NotebookView(server)
        self.view(SERVING)

    def widgets(self, parent=None):
        for child in getattr(parent or self.view._panel, "children", ()):
            yield child
            yield from self.widgets(child)

    def press(self, label):
        [button] = [each for each in self.widgets() if getattr(each, "description", "") == label]
        button.click()

    def enter(self, placeholder, text, label):
        fields = [each for each in self.widgets() if isinstance(each, ipywidgets.Text)]
        next(each for each in fields if each.placeholder.startswith(placeholder)).value = text
        self.press(label)

    @property
    def text(self):
        return "".join(str(getattr(each, "value", "")) for each in self.widgets())


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def server(backend):
    with LiveServer(backend) as live:
        handle = Mock(local_url=live.url, api_key=KEY, state=SERVING)
        handle.activity.return_value = Activity(0, 0, 0, None)
        handle.teammates.return_value = []
        yield handle


@pytest.fixture
def panel(server):
    yield (panel := Panel(server))
    panel.view(replace(SERVING, status=Status("stopped")))


def test_the_chat_box_keeps_a_conversation_as_text_and_forgets_it_at_the_end(panel, backend):
    backend.script = [Text(0, "**Yes** <img src=x> ![a](https://a.invalid/b.png)"), Pause()]
    panel.enter("Message", "<i>Private</i>", "Send")
    wait_for(lambda: "<strong>Yes</strong>" in panel.text)
    assert "<img" not in panel.text and "<i>" not in panel.text
    panel.press("Stop")

    backend.script = [Text(0, "Half"), EngineError("The engine died.")]
    panel.enter("Message", "Again", "Send")
    wait_for(lambda: "Half" in panel.text and "The engine died." in panel.text)
    assert [each.role for each in backend.requests[-1].prompt.messages] == [
        "user",
        "assistant",
        "user",
    ]
    assert backend.comes_to_run(0)

    backend.script, backend.status = [finish()], Status("loading")
    panel.enter("Message", "Now?", "Send")
    wait_for(lambda: "The model is loading" in panel.text)
    panel.view(replace(SERVING, status=Status("stopped")))
    assert "Private" not in panel.text and "sk-" not in panel.text


@pytest.mark.parametrize(
    ("key_is_new", "label", "key"),
    [
        (True, "Show owner's key", SERVING.api_key),
        (True, "Show keys", SERVING.guest_key),
        (False, "Show keys", SERVING.guest_key),
    ],
)
def test_keys_are_in_a_widget_only_after_a_click_and_hide_by_themselves(
    panel, monkeypatch, key_is_new, label, key
):
    monkeypatch.setattr(view, "time", clock := SimpleNamespace(monotonic=lambda: 1000))
    panel.view(replace(SERVING, key_is_new=key_is_new))
    assert SERVING.api_key not in panel.text and SERVING.guest_key not in panel.text
    panel.press(label)
    assert key in panel.text and (SERVING.api_key in panel.text) == (key == SERVING.api_key)
    clock.monotonic = lambda: 1120
    wait_for(lambda: key not in panel.text)


def test_the_model_is_switched_without_waiting_and_a_refusal_is_shown(panel, server):
    panel.enter("A repo id", " some/other ", "Switch")
    server.switch_model.assert_called_once_with("some/other", wait=False)
    server.switch_model.side_effect = BusyError("Still <loading>.")
    panel.enter("A repo id", "a/third", "Switch")
    assert "Still &lt;loading&gt;." in panel.text and "a/third" in panel.text


def test_a_failed_switch_is_an_error_at_the_field_which_keeps_its_text(panel):
    failure = "The model was not changed. Check --revision."
    failed = replace(SERVING, status=Status("ready", notes=(failure,)), switch_failure=failure)
    for _ in range(2):
        panel.enter("A repo id", "no/such", "Switch")
        panel.view(failed)
        assert 'role="alert">The model was not changed. Check the `revision` field.' in panel.text
        assert panel.text.count("was not changed") == 1 and "no/such" in panel.text
    panel.enter("A repo id", "a/good", "Switch")
    panel.view(replace(SERVING, switching_to="a/good"))
    panel.view(SERVING)
    assert "was not changed" not in panel.text and "a/good" not in panel.text


def test_clear_can_be_undone_and_a_full_context_leaves_old_turns_out(panel, backend, monkeypatch):
    async def two_turns_at_most(request, generate=backend.generate):
        if len(request.prompt.messages) > 3:
            raise ContextLengthError("Shorten it.")
        return await generate(request)

    monkeypatch.setattr(backend, "generate", two_turns_at_most)
    for question in ("One", "Two", "Three"):
        panel.enter("Message", question, "Send")
        wait_for(lambda: not any(turn.is_open for turn in panel.view._chat._turns))
        panel.press("Clear")
        panel.press("Undo clear")
    assert "oldest turns were left out" in panel.text and "One" in panel.text
    assert backend.requests[-1].prompt.messages[0].content == "Two"


def test_a_picker_appears_with_a_second_language_model(panel, backend, monkeypatch):
    [picker] = [each for each in panel.widgets() if isinstance(each, ipywidgets.Dropdown)]
    wait_for(lambda: picker.value == MODEL.name)
    assert picker.layout.display == "none"
    cards = [{"id": name, "max_model_len": 9} for name in (MODEL.name, "pirate")]
    listing = httpx.Response(200, json={"data": [*cards, {"id": "an-embedder"}]}, request=Mock())
    monkeypatch.setattr(httpx, "get", lambda **_: listing)
    panel.view._chat.list_models()
    assert (picker.options, picker.layout.display) == ((MODEL.name, "pirate"), None)
    picker.value = "pirate"
    panel.enter("Message", "Ahoy", "Send")
    wait_for(lambda: backend.requests)
    assert backend.request.model == "pirate"


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Pick another with --port.", "Pick another with the `port` argument."),
        ("Add --tunnel cloudflare, or drop it.", 'Add `tunnel="cloudflare"`, or drop it.'),
        ("Try --max-seq-len 4096.", "Try `max_seq_len=4096`."),
        ("Check --repo-id and pip --user.", "Check the `model` field and pip --user."),
        ("--state keeps links.", "The `state` argument keeps links."),
        ("GET /health shows the progress.", "The panel shows the progress."),
    ],
)
def test_messages_name_the_notebooks_options(message, shown):
    assert reworded(message) == shown


def test_the_plot_gives_the_figures_and_stands_still_on_an_idle_server():
    plot, memory = Plot(), Memory(6 * 2**30, 15 * 2**30)
    busy = plot.add(Activity(1234, 8, 3, memory), "Tesla T4")
    assert all(fact in busy for fact in ("1,234", "<b>3</b>", "8 running", "6.0", "of 15.0 GB"))
    *_, one, next_one = (plot.add(Activity(0, 0, 0, memory), "Tesla T4") for _ in range(121))
    assert one == next_one


def test_a_saved_run_on_kaggle_that_nobody_can_reach_is_stopped(monkeypatch, capsys):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(cell, "_latest", None)
    server = cell.run_cell(lambda: Mock(state=SERVING))
    server.stop.assert_called_once()
    assert "nobody could get a key" in capsys.readouterr().out
