from dataclasses import replace
from html.parser import HTMLParser
from unittest.mock import MagicMock

import pytest
import segno

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.generation import Sampling
from colab_llm.notebook.card import notes, render_card, render_header
from colab_llm.notebook.markup import render
from colab_llm.server.state import State
from colab_llm.tunnels.supervisor import TunnelStatus

MARKUP = """"'></pre><img src=x>\\{{ 7 * 7 }}"""
SERVING = State(
    "http://127.0.0.1:8000",
    "sk-the-owners",
    key_is_new=True,
    guest_key="sk-the-key",
    status=Status("ready", 1, "eager", ("Stepped down from graphs.",)),
    model=ModelInfo("some/model", "Tesla T4", 4096, Sampling(), 0),
    tunnel=TunnelStatus("open", "cloudflare", "https://name.invalid", ("Slow to resolve.",)),
)


class Card(HTMLParser):
    def __init__(self, state):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(render_header(state) + render("notes", notes=notes(state), error=state.error))
        self.feed(render_card(state))
        self.text = "".join(self.texts.values())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.texts[self.lasttag] = self.texts.get(self.lasttag, "") + data


def client_made_by_the_snippet(state, monkeypatch):
    client = MagicMock()
    monkeypatch.setattr("openai.OpenAI", client)
    exec(Card(state).texts["pre"], {})
    return client


def test_the_card_names_the_model_device_kernels_tunnel_and_notes():
    text = Card(SERVING).text
    for fact in ("some/model", "Tesla T4", "4,096", "eager", "cloudflare", "Stepped down", "Slow"):
        assert fact in text


def test_the_snippet_calls_the_public_url_with_the_guest_key(monkeypatch):
    client = client_made_by_the_snippet(SERVING, monkeypatch)
    client.assert_called_once_with(base_url="https://name.invalid/v1", api_key="sk-the-key")


def test_the_qr_code_is_of_the_guests_link_and_the_owners_key_stands_apart():
    link = "https://name.invalid/#key=sk-the-key"
    card = render_card(SERVING, with_owner_key=True)
    assert segno.make_qr(link, error="l").svg_inline(omitsize=True, light="#fff") in card
    assert card.index("Owner's key") < card.index(SERVING.api_key)
    assert SERVING.api_key not in render_card(
        replace(SERVING, key_is_new=False), with_owner_key=True
    )


def test_markup_from_outside_stays_text_in_the_card_and_a_string_in_the_snippet(monkeypatch):
    state = replace(
        SERVING,
        status=Status("ready", 1, MARKUP, (MARKUP,)),
        model=replace(SERVING.model, name=MARKUP, device=MARKUP),
        tunnel=TunnelStatus("open", MARKUP, MARKUP, (MARKUP,)),
    )
    assert Card(state).tags == Card(SERVING).tags
    client = client_made_by_the_snippet(state, monkeypatch)
    assert client.call_args.kwargs["base_url"] == f"{MARKUP}/v1"
    assert client().chat.completions.create.call_args.kwargs["model"] == MARKUP


def test_a_failed_server_shows_its_error_as_text():
    card = Card(replace(SERVING, status=Status("failed"), model=None, tunnel=None, error=MARKUP))
    assert MARKUP in card.text


def test_a_tunnel_that_failed_leaves_the_local_url_and_its_reason():
    text = Card(replace(SERVING, tunnel=TunnelStatus("failed", "ngrok", notes=("No token.",)))).text
    assert all(
        fact in text for fact in ("http://127.0.0.1:8000/v1", "no tunnel is open", "No token.")
    )


def test_the_url_and_key_stay_while_the_engine_restarts():
    text = Card(replace(SERVING, status=Status("loading", 0.5), model=None)).text
    assert all(fact in text for fact in ("Starting", "https://name.invalid/v1", "sk-the-key"))


@pytest.mark.parametrize(
    ("hosted", "device", "told"), [(True, "CPU", True), (True, "L4", False), (False, "CPU", False)]
)
def test_a_colab_runtime_without_a_gpu_is_told_where_to_get_one(monkeypatch, hosted, device, told):
    if hosted:
        monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    text = Card(replace(SERVING, model=replace(SERVING.model, device=device))).text
    assert ("Change runtime type" in text) is told
