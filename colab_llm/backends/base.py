"""What the API and the server may ask of any backend."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from colab_llm.generation import Chat, Event, Request, Sampling
from colab_llm.memory import Memory
from colab_llm.processes.supervision import Outage

Stage = Literal[
    "starting",
    "downloading",
    "loading",
    "warming up",
    "ready",
    "switching",
    "restarting",
    "failed",
    "stopped",
]


@dataclass(frozen=True)
class Status:
    stage: Stage = "starting"
    progress: float | None = None  # of this stage, from 0 to 1, where it is known
    path: str | None = None  # the kernel level in use, once it has passed its checks
    notes: tuple[str, ...] = ()  # for the owner alone: why a slower path runs, and the like
    outage: Outage | None = None  # why a server that has answered does not now


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    context: int
    sampling: Sampling  # the defaults in the model's generation config
    created: int  # when it was loaded, in seconds since the epoch
    lacks: frozenset[str] = frozenset()  # fields of Sampling that this engine refuses
    sees: bool = False  # a Chat may hold Images
    thinks: bool = False  # as far as is known
    adapters: tuple["ModelInfo", ...] = ()  # served beside it

    def named(self, name: str | None) -> "ModelInfo":
        """The adapter of that name, in any letter case or with Ollama's tag. Else the base."""
        wanted = (name or "").strip().casefold()
        spellings = wanted, wanted.removesuffix(":latest")
        return next((each for each in self.adapters if each.name.casefold() in spellings), self)


class Inference(Protocol):
    """What a dialect may ask for."""

    @property
    def model(self) -> ModelInfo:
        """The model being served. Raises NotReadyError unless the stage is `ready`."""

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        """Check `request`, raising RequestError or NotReadyError, and return its events.

        Work starts with the first read, and closing the generator cancels it. Each choice ends
        with one Finish, unless the generator raises EngineError.
        """

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        """The tokens that the model would be given, even if they are too many for it."""

    async def decode(self, tokens: Sequence[int]) -> str:
        """Their text, less control tokens. Raises RequestError for an id out of range."""


class Backend(Inference, Protocol):
    @property
    def status(self) -> Status: ...

    @property
    def memory(self) -> Memory | None:
        """None where it is not known."""

    async def run(self) -> None:
        """Load the model and serve until cancelled. It may be run again after it has ended.

        Raises ColabLLMError if the model cannot be loaded, or its engine dies.
        """


class Embeddings(NamedTuple):
    vectors: list[bytes]  # little-endian float32
    tokens: int


class Scores(NamedTuple):
    scores: list[float]
    tokens: int


class EmbeddingInference(Protocol):
    """What a dialect may ask for."""

    name: str | None  # of the embedding model, if there is one
    reranker: str | None  # likewise

    async def score(self, query: str, documents: Sequence[str], keep: int | None = None) -> Scores:
        """Of each document's first `keep` tokens, if given. Raises NotReadyError."""

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        """Of each text's first `keep` tokens, if given. Raises RequestError or NotReadyError."""


class Embedder(EmbeddingInference, Protocol):
    outage: Outage | None

    async def run(self) -> None:
        """Serve until cancelled. Raises ColabLLMError only if the first load fails."""
