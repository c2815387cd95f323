"""The three routes of HELM's HTTP model and tokenizer."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from fastapi import APIRouter, Response
from pydantic import AliasChoices, ConfigDict, Field

from colab_llm.api.dialects.openai.chat_request import ChatMessage, Conversation
from colab_llm.api.fields.logprobs import best_by_text, logprob
from colab_llm.api.fields.sampling import Index, MaxTokens, Options, TopLogprobs
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.api.http.streaming import Json, JsonReply
from colab_llm.backends.base import Inference
from colab_llm.concurrency import on_thread
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Event, Request, Sampling, Text

_GREEDY = 1e-7  # the client's spelling of a temperature of 0


class ProcessRequest(Options):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "temperature": 0}]}
    )

    prompt: str
    max_new_tokens: MaxTokens = 100
    """0, with `echo_prompt`, scores the prompt."""
    num_return_sequences: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    """The reply is the first. Above 1, its `sequences` has them all."""
    echo_prompt: bool = False
    top_k_per_token: TopLogprobs = 1

    def request(self) -> Request:
        # Not the model's defaults: a benchmark's scores must not rest on filters that it never set.
        request = self.request_for(self.prompt, Sampling(), self.max_new_tokens)
        if request.sampling.temperature <= _GREEDY:
            request = replace(request, sampling=replace(request.sampling, temperature=0))
        n, best = self.num_return_sequences, self.top_k_per_token
        return replace(request, n=n, logprobs=best, echo=self.echo_prompt)


class TokenizeRequest(Conversation):
    text: str | None = Field(
        None,
        max_length=limits.TOKENIZED_CHARACTERS,
        validation_alias=AliasChoices("text", "prompt", "content"),
    )
    """Also `prompt`, as in vLLM, or `content`, as in llama.cpp."""
    messages: list[ChatMessage] = Field([], max_length=limits.MESSAGES, fail_fast=True)
    """In place of `text`, as in vLLM: a chat, with its tools and options."""
    truncation: bool = False
    max_length: int = Field(2048, ge=0, le=limits.INT64)
    """With `truncation`, only this many first tokens are given."""

    def prompt(self) -> Chat | str:
        if (self.text is None) != bool(self.messages):
            raise RequestError("text: Send either text or messages.", "text")
        return self.chat() if self.text is None else self.text


class DecodeRequest(Body):
    tokens: list[Index] = Field(fail_fast=True)


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["HELM"], route_class=JsonRoute)

    @router.post("/process")
    async def process(body: ProcessRequest) -> Response:
        """The new text, with each token's log probability and their sum."""
        start, request = time.perf_counter(), body.request()

        async def whole(events: AsyncIterator[Event]) -> Json:
            texts: list[list[Text]] = [[] for _ in range(request.n)]
            async for event in events:
                if isinstance(event, Text):
                    texts[event.choice].append(event)
            sequences = await on_thread(list, map(_sequence, texts))
            others = {"sequences": sequences} if request.n > 1 else {}
            return _timed(start, **sequences[0], **others)

        return JsonReply(await backend.generate(request), whole)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Json:
        """The text's token ids, with BOS where the model has one."""
        start = time.perf_counter()
        tokens = await backend.tokenize(await on_thread(body.prompt))
        return _timed(start, tokens=tokens[: body.max_length] if body.truncation else tokens)

    @router.post("/decode")
    async def decode(body: DecodeRequest) -> Json:
        """The text of token ids, less control tokens."""
        start = time.perf_counter()
        return _timed(start, text=await backend.decode(body.tokens))

    return router


def _sequence(texts: Sequence[Text]) -> Json:
    # HELM adds logprobs up, so it takes 0 for a prompt's first token, which has none.
    tokens: list[Json] = [
        {
            "text": scored.token.text,
            "logprob": logprob(scored.token) or 0.0,
            "top_logprob": best_by_text(scored) or {},
        }
        for text in texts
        for scored in text.logprobs
    ]
    total = sum(token["logprob"] for token in tokens)
    return {"text": "".join(text.text for text in texts), "tokens": tokens, "logprob": total}


def _timed(start: float, **fields: object) -> Json:
    return {**fields, "request_time": time.perf_counter() - start}
