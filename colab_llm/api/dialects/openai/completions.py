"""POST /v1/completions, and its twin for Copilot clients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, cast

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from colab_llm.api.dialects.openai.answer import Answer, ChoicePart
from colab_llm.api.dialects.openai.fields import SharedFields
from colab_llm.api.fields.logprobs import best_by_text, logprob
from colab_llm.api.fields.sampling import Index, MaxTokens, TopLogprobs
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import JsonRoute, should_be
from colab_llm.api.http.streaming import Json
from colab_llm.backends.base import Inference
from colab_llm.backends.merge import generate_all
from colab_llm.errors import RequestError
from colab_llm.generation import Request, Sampling

_NOT_EMPTY = Field(min_length=1, fail_fast=True)
_TokenIds = Annotated[list[Index], _NOT_EMPTY]
_Batch = Annotated[list[str | _TokenIds], _NOT_EMPTY, Field(max_length=limits.CHOICES)]
_Prompt = Annotated[
    str | _TokenIds | _Batch,
    should_be(f"a string, a list of token ids, or a list of 1 to {limits.CHOICES} of those"),
]
# Some clients send chat's flag here, and false would otherwise be read as a count of 0.
_FalseIsUnset = BeforeValidator(lambda value: None if value is False else value)


class CompletionRequest(SharedFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 16}]}
    )

    prompt: _Prompt
    max_tokens: MaxTokens = Field(16, validation_alias=AliasChoices("max_tokens", "max_new_tokens"))
    """Also `max_new_tokens`. 0, with `echo` and `logprobs`, scores the prompt."""
    logprobs: Annotated[TopLogprobs | None, _FalseIsUnset] = None

    def requests(self, defaults: Sampling, cut_to_fit: bool) -> list[Request]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts = cast(Sequence[str | list[int]], [self.prompt] if is_one else self.prompt)
        if len(prompts) * max(self.n, self.best_of, self.num_beams) > limits.CHOICES:
            raise RequestError(
                f"prompt: The prompts times n, best_of or num_beams come to over {limits.CHOICES}. "
                "Send smaller batches.",
                "prompt",
            )
        each = replace(
            self.request_for("", defaults, self.max_tokens),
            logprobs=self.logprobs,
            echo=self.echo,
            suffix=self.suffix or None,
            cut_to_fit=cut_to_fit,
        )
        return [replace(each, prompt=p if isinstance(p, str) else tuple(p)) for p in prompts]


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def content(self, part: ChoicePart) -> Json:
        scores = None
        if part.logprobs:
            scores = {
                "tokens": [scored.token.text for scored in part.logprobs],
                "token_logprobs": [logprob(scored.token) for scored in part.logprobs],
                "top_logprobs": [best_by_text(scored) for scored in part.logprobs],
                "text_offset": [scored.offset for scored in part.logprobs],
            }
        return {"text": part.text, "logprobs": scores}


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["OpenAI"], route_class=JsonRoute)

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest) -> Response:
        """OpenAI's text completion, or with `stream` its chunks as server-sent events."""
        return await answer(body, cut_to_fit=False)

    @router.post("/v1/engines/{engine}/completions")
    async def create_copilot_completion(engine: str, body: CompletionRequest) -> Response:
        """The same for Copilot clients. A prompt that is too long loses its start."""
        return await answer(body, cut_to_fit=True)

    async def answer(body: CompletionRequest, cut_to_fit: bool) -> Response:
        model = backend.model.named(body.model)
        events = await generate_all(backend, body.requests(model.sampling, cut_to_fit))
        return CompletionAnswer(body, model.name).reply(events)

    return router
