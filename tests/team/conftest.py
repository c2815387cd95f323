import pytest

from colab_llm.backends.base import Embeddings
from colab_llm.memory import Memory
from colab_llm.server.logfile import logging_to
from tests.api.live import LiveServer
from tests.api.scripted import ScriptedBackend


class OneNumberEmbedder:
    name, reranker = "acme/embedder", None

    def __init__(self, backend):
        self._backend = backend

    async def embed(self, texts, keep=None):
        """It takes as long as the backend's script does."""
        async for _ in self._backend._play(type("Request", (), {"n": 1})):
            pass
        return Embeddings([bytes(4)] * len(texts), 5)


@pytest.fixture
def backend():
    backend = ScriptedBackend()
    backend.memory = Memory(3, 8, held_pages=2, preemptions=1)
    return backend


@pytest.fixture
def log_file(tmp_path):
    with logging_to(tmp_path / "log"):
        yield tmp_path / "log"


@pytest.fixture
def server(backend, log_file):
    """One for each test, since these count, fill queues and spend tries."""
    with LiveServer(backend, OneNumberEmbedder(backend)) as server:
        yield server


@pytest.fixture
def owner(server):
    with server.client() as client:
        yield client


@pytest.fixture
def ana(server):
    return server.team.add("ana").key
