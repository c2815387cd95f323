"""What the server and the engine process say to each other, and how it is framed."""

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from colab_llm.errors import ColabLLMError
from colab_llm.generation import DolaLayers, FinishReason, PromptImage, Sampling
from colab_llm.kernels.blocks import EncodedImage
from colab_llm.memory import Memory
from colab_llm.settings import Level, ModelSettings

LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Boot:
    settings: ModelSettings
    failed: Level | None  # use only the levels below this one


@dataclass(frozen=True)
class Job:
    """One choice of a request."""

    id: int
    prompt: tuple[int, ...]
    sampling: Sampling  # with a seed
    choice: int
    max_tokens: int  # prompt and output fit the context
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    score_prompt: bool = False
    caller: str = ""
    grammar: str | None = None  # for llguidance. A GrammarVocabulary comes before the first
    dola_layers: DolaLayers = ()
    beams: int = 1  # above 1, the `best` answers of a search come under this id and the next ones
    best: int = 1
    images: tuple[PromptImage, ...] = ()
    encoded: tuple[EncodedImage, ...] = ()  # the engine puts these in their place
    adapter: int = 0  # from 1, in the order of --adapters, or 0 for the base model


@dataclass(frozen=True)
class GrammarVocabulary:
    """What grammars need to know of the tokenizer."""

    tokenizer: str  # as tokenizer.json would hold it
    size: int
    end_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Cancel:
    id: int


# A list holds the choices of one request. In one pickle they share their prompt and grammar.
ToEngine = list[Job] | Cancel | GrammarVocabulary


@dataclass(frozen=True)
class Progress:
    stage: Literal["downloading", "loading", "warming up"]
    done: float | None = None


@dataclass(frozen=True)
class Located:
    """The small files are there, so the server can load the tokenizer while weights arrive."""

    name: str
    folder: Path
    notes: tuple[str, ...] = ()  # the plan
    fine_tune: Path | None = None  # the adapter of --repo-id, whose base is in `folder`
    adapters: tuple[tuple[str, Path], ...] = ()  # those of --adapters, with their names


@dataclass(frozen=True)
class SelfTesting:
    """If the engine fails now, `level` and those above it are to blame. None ends the test."""

    level: Level | None
    what: str = ""


@dataclass(frozen=True)
class Ready:
    device: str
    level: Level
    context: int
    vocabulary: int
    notes: tuple[str, ...]
    depth: int = 0  # layers that DoLa can contrast
    sees: tuple[str, int] | None = None  # the model's family, and its images' placeholder token


@dataclass(frozen=True)
class Heartbeat:
    """Sent between steps about once a second, busy or not, so that silence means a hang."""

    memory: Memory
    patience: float  # seconds that a step may take here


@dataclass(frozen=True)
class Failed:
    """The engine's last words. An EngineError may be cured by a restart; other errors will not."""

    error: ColabLLMError


class Score(NamedTuple):
    logprob: float
    best: list[tuple[int, float]]


class Output(NamedTuple):
    """A job's next token, its prompt's next scores, or its end."""

    id: int
    token: int | None
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # the next few, from the prompt's second token on
    finish: FinishReason | Literal["overflow", "grammar", "image"] | None = None
    cached_tokens: int = 0


FromEngine = Progress | Located | SelfTesting | Ready | Heartbeat | Failed | list[Output]


def frame(message: object) -> bytes:
    """Pickle is safe here: the socket pair joins two processes of our own and has no address."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
