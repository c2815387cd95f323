"""An upstream of which we know only that it speaks OpenAI's protocol. Other kinds build on it."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from pydantic import BaseModel

from colab_llm.backends.upstream import wire
from colab_llm.backends.upstream.answer import events_of
from colab_llm.backends.upstream.client import UpstreamClient
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Event, Request, Sampling

# By `wire.needs`' names, what only our own engine does.
OURS_ALONE = frozenset({"repetition_decay", "num_beams", "dola_layers"})
BEYOND_VLLM = OURS_ALONE | {"typical", "repetition_sustain"}
BEYOND_OPENAI = BEYOND_VLLM | {
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "regex", "choice"),
    *("continue_final_message", "chat_template_kwargs"),
}
_AS_SENT = {
    "repetition_sustain": "token_repetition_penalty_sustain",
    "repetition_decay": "token_repetition_penalty_decay",
}
_WHAT = {"echo": "score a prompt", "prompt": "take token ids"}


@dataclass(eq=False)
class Peer:
    kind: ClassVar[str] = "OpenAI-compatible"
    # Such servers pass over a field that they do not know, so we refuse it for them.
    lacks = BEYOND_OPENAI
    tells_slots: ClassVar[bool] = False
    takes_images_in_results: ClassVar[bool] = False

    link: UpstreamClient
    model: str
    context: int | None = None
    slots: int = 16  # answers at once
    sampling: Sampling = field(default_factory=Sampling)
    tokenizes: bool = False
    keeps_callers_apart: bool = False  # in its prefix cache
    path: str | None = None  # our own engine's kernel level
    sees: bool | None = None  # None if it does not tell: it is then sent images, and may refuse

    async def learn(self, listed: Any) -> None:
        """Fill in what it tells of itself. `listed` is its entry in /v1/models."""

    def check(self, request: Request) -> None:
        for name in wire.needs(request):
            if name in self.lacks:
                raise self.refusal(_AS_SENT.get(name, name), _WHAT.get(name, "do what it asks"))

    def refusal(self, name: str, what: str) -> RequestError:
        return RequestError(
            f"{name}: The engine behind this URL ({self.kind}) cannot {what}. Leave it out.",
            name,
        )

    def body(self, request: Request) -> dict[str, Any]:
        if isinstance(request.prompt, Chat) and not self.takes_images_in_results:
            request = replace(request, prompt=wire.images_after_results(request.prompt))
        body = wire.openai_body(request, self.model)
        if isinstance(chat := request.prompt, Chat):
            body |= self.template_fields(chat)
        return body

    def template_fields(self, chat: Chat) -> dict[str, Any]:
        if chat.thinking is None:
            return {}
        return {"reasoning_effort": "medium" if chat.thinking else "none"}

    def answer(self, request: Request) -> AsyncGenerator[Event]:
        """`echo` is set only to score the prompt, and `n` is 1 but for a beam search."""
        route = "chat/completions" if isinstance(request.prompt, Chat) else "completions"
        return events_of(self.link.stream(f"{self.link.base}/{route}", self.body(request)), request)

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        raise self.no_tokenizer("tokenize")

    async def decode(self, tokens: Sequence[int]) -> str:
        raise self.no_tokenizer("decode")

    def no_tokenizer(self, verb: str) -> RequestError:
        return RequestError(
            f"The engine behind this URL ({self.kind}) cannot {verb}. Do that on your side."
        )


class _Shown(BaseModel):
    capabilities: list[str]


class Ollama(Peer):
    kind = "Ollama"
    lacks = BEYOND_OPENAI | {"logit_bias", "tool_choice", "echo", "prompt"}

    async def learn(self, listed: Any) -> None:
        self.slots = 1  # OLLAMA_NUM_PARALLEL's default
        with contextlib.suppress(UpstreamError, RequestError):  # a gateway may pass /v1 alone
            shown = await self.link.ask(f"{self.link.root}/api/show", _Shown, {"model": self.model})
            self.sees = "vision" in shown.capabilities

    def check(self, request: Request) -> None:
        super().check(request)
        if request.constraint and not isinstance(request.prompt, Chat):
            raise self.refusal("response_format", "constrain a text completion")
