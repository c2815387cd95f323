"""A notebook's secrets, on a stand-in that raises the errors of google.colab.userdata."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from colab_llm import serve
from colab_llm.errors import ColabLLMError, SettingsError
from colab_llm.hosting import Secrets
from colab_llm.notebook import cell


class NotebookAccessError(Exception):
    pass


class SecretNotFoundError(Exception):
    pass


class TimeoutException(Exception):
    pass


@pytest.fixture
def colab(monkeypatch):
    def get(name):
        colab.asked.append(name)
        if isinstance(answer := colab.secrets.get(name, colab.otherwise), str):
            return answer
        raise answer(name)

    colab = SimpleNamespace(secrets={}, otherwise=SecretNotFoundError, asked=[], drive=Mock())
    colab.userdata = SimpleNamespace(get=get)
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "any")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    return colab


def test_a_secret_is_trimmed_and_an_absent_one_needs_no_note(colab):
    colab.secrets["HF_TOKEN"] = " hf_x\n"
    secrets = Secrets()
    assert (secrets.get("HF_TOKEN"), secrets.get("TUNNEL_TOKEN")) == ("hf_x", None)
    assert secrets.notes == ()


def test_a_withheld_token_is_named(colab):
    colab.secrets["HF_TOKEN"] = NotebookAccessError
    secrets = Secrets()
    assert secrets.get("HF_TOKEN") is None
    assert "HF_TOKEN" in secrets.notes[0] and "Notebook access" in secrets.notes[0]


def test_a_withheld_owners_key_stops_the_start(colab):
    colab.secrets["COLAB_LLM_API_KEY"] = NotebookAccessError
    with pytest.raises(SettingsError, match="no access to the secret COLAB_LLM_API_KEY"):
        serve(port=0, tunnel="none")


def test_a_timeout_is_waited_for_once_and_named_in_the_error_that_it_may_have_caused(colab):
    colab.otherwise = TimeoutException
    with pytest.raises(ColabLLMError, match=r"timed out.*COLAB_LLM_API_KEY.*HF_TOKEN"):
        serve("/absent/m.gguf", port=0, tunnel="none", quiet=True)
    assert colab.asked == ["COLAB_LLM_API_KEY"]


@pytest.fixture
def tick_drive(colab, monkeypatch):
    monkeypatch.setattr(cell, "_latest", None)
    monkeypatch.setattr(cell, "_see_out", lambda server: None)
    return lambda: cell.run_cell(lambda **options: options, keep_links_on_drive=True)


def test_one_tick_mounts_drive_and_keeps_the_store_there(colab, tick_drive):
    colab.secrets["COLAB_LLM_API_KEY"] = "the-owners-own-key"
    assert str(tick_drive()["state"]) == "/content/drive/MyDrive/colab_llm"
    colab.drive.mount.assert_called_once_with("/content/drive")


def test_the_tick_is_refused_without_an_owners_key_that_lasts(colab, tick_drive):
    with pytest.raises(SettingsError, match="COLAB_LLM_API_KEY"):
        tick_drive()
    colab.drive.mount.assert_not_called()


def test_a_drive_that_is_not_mounted_stops_the_start(colab, tick_drive):
    colab.secrets["COLAB_LLM_API_KEY"] = "the-owners-own-key"
    colab.drive.mount.side_effect = ValueError("mount failed")
    with pytest.raises(SettingsError, match=r"not mounted \(mount failed\)"):
        tick_drive()
