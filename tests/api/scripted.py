"""A Backend that plays a script, and records what it was asked."""

import asyncio
import time
from dataclasses import dataclass

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.errors import NotReadyError, RequestError
from colab_llm.generation import Finish, Reasoning, Sampling, Text, ToolCallDelta, Usage

MODEL = ModelInfo("acme/tiny", "cpu", 2048, Sampling(temperature=0.6, top_k=20), 1_700_000_000)
PIECES = (" Hello", ",", " wörld", " 🦩")
ANSWER = " Hello, wörld 🦩"


@dataclass(frozen=True)
class Pause:
    seconds: float = 3600


def finish(choice=0, reason="stop"):
    return Finish(choice, reason, Usage(prompt_tokens=7, completion_tokens=4, cached_tokens=3))


TWO_CALLS = [
    Reasoning(0, "Let me"),
    Reasoning(0, " see."),
    Text(0, "I will"),
    Text(0, " look."),
    ToolCallDelta(0, 0, "", "call_a", "weather"),
    ToolCallDelta(0, 0, '{"city": "Os'),
    ToolCallDelta(0, 0, 'lo"}'),
    ToolCallDelta(0, 1, "{}", "call_b", "ping"),
    finish(reason="tool_calls"),
]


def greeting(request):
    choices = range(request.n)
    yield from (Text(choice, piece) for piece in PIECES for choice in choices)
    yield from map(finish, choices)


class ScriptedBackend:
    """`script` is a list of steps, or makes one from a request: events, Pauses, an exception."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.status = Status("ready", None, "torch")
        self.info = MODEL
        self.script = greeting
        self.refusals = {}  # by prompt, what `generate` raises
        self.requests = []
        self.tokenized = []
        # Held, so that only the code under test can close them, and not the garbage collector.
        self.streams = []
        self.running = set()

    @property
    def model(self):
        if self.status.stage != "ready":
            raise NotReadyError(f"The model is {self.status.stage}. Try again shortly.")
        return self.info

    @property
    def request(self):
        [only] = self.requests
        return only

    async def generate(self, request):
        _ = self.model
        if isinstance(request.prompt, str) and request.prompt in self.refusals:
            raise self.refusals[request.prompt]
        self.requests.append(request)
        self.streams.append(self._play(request))
        return self.streams[-1]

    async def tokenize(self, prompt):
        """A token a character, or for a chat a token a message."""
        _ = self.model
        self.tokenized.append(prompt)
        return tuple(map(ord, prompt) if isinstance(prompt, str) else range(len(prompt.messages)))

    async def decode(self, tokens):
        _ = self.model
        if any(token > 255 for token in tokens):
            raise RequestError("No such token.", "tokens")
        return "".join(map(chr, tokens))

    async def _play(self, request):
        self.running.add(mark := object())
        try:
            for step in self.script(request) if callable(self.script) else self.script:
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, Pause):
                    await asyncio.sleep(step.seconds)
                else:
                    await asyncio.sleep(0)
                    yield step
        finally:
            self.running.discard(mark)

    def comes_to_run(self, count):
        """Whether just `count` streams are being read, within a minute."""
        deadline = time.monotonic() + 60
        while len(self.running) != count and time.monotonic() < deadline:
            time.sleep(0.002)
        return len(self.running) == count
