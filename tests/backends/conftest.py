import pytest

from colab_llm.backends.upstream import fleet


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _quick_to_look_again(monkeypatch):
    monkeypatch.setattr(fleet, "RETRY_SECONDS", 0.02)
