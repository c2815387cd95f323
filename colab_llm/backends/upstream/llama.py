"""llama.cpp's server. We choose its slots, so that no caller runs on another's cached prefix."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from colab_llm.backends.upstream import llama_grammar, wire
from colab_llm.backends.upstream.answer import events_of
from colab_llm.backends.upstream.conversations import prefixes
from colab_llm.backends.upstream.llama_scores import score
from colab_llm.backends.upstream.llama_tokens import LlamaTokens
from colab_llm.backends.upstream.peer import OURS_ALONE, Peer
from colab_llm.backends.upstream.refusals import Json, UpstreamError
from colab_llm.chat.thinking import HARMONY, USUAL_EFFORTS, channels_in, nearest_effort
from colab_llm.errors import RequestError
from colab_llm.generation import (
    Chat,
    Event,
    Finish,
    JsonSchema,
    OneOf,
    Request,
    Sampling,
    Text,
    Tool,
    Usage,
)

_OUR_ORDER = ("penalties", "temperature", "top_k", "top_p", "min_p", "typ_p")
_INFILL_TOKENS = {"prompt": 1536, "suffix": 510}  # it cuts each to its share of a batch of 2048
_DEFAULTS = "default_generation_settings"


class _Defaults(BaseModel):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class _Properties(BaseModel):
    total_slots: int
    context: int = Field(validation_alias=AliasPath(_DEFAULTS, "n_ctx"))
    sampling: _Defaults = Field(validation_alias=AliasPath(_DEFAULTS, "params"))
    chat_template: str = ""
    sees: bool = Field(False, validation_alias=AliasPath("modalities", "vision"))


class _Rendered(BaseModel):
    prompt: str


@dataclass(eq=False)
class _Slot:
    id: int
    caller: str | None = None  # whose tokens it is known to hold
    prefixes: frozenset[int] = frozenset()


class LlamaServer(Peer):
    kind = "llama-server"
    lacks = OURS_ALONE | {"regex"}
    tells_slots = takes_images_in_results = True
    _has_channels = False
    _tokens: LlamaTokens
    _count: int  # of its slots, of which we may use fewer
    _free: list[_Slot]  # the longest unused first

    async def learn(self, listed: Any) -> None:
        told = await self.link.ask(f"{self.link.root}/props", _Properties)
        self.context, self.slots, self.tokenizes = told.context, told.total_slots, True
        self.sampling = Sampling(**{name: round(value, 6) for name, value in told.sampling})
        self.sees = told.sees
        self._has_channels = channels_in(told.chat_template) is HARMONY
        self._count, self._free = self.slots, [_Slot(number) for number in range(self.slots)]
        self._tokens = LlamaTokens(self.link, listed.vocabulary)
        await self._tokens.learn()

    def check(self, request: Request) -> None:
        super().check(request)
        prompt, constraint = request.prompt, request.constraint
        self._tokens.check(list(request.sampling.logit_bias), "logit_bias")
        if isinstance(constraint, JsonSchema):
            for keyword in llama_grammar.passed_over(constraint.schema):
                raise self.refusal("response_format", f"hold an answer to a schema's {keyword}")
        if isinstance(prompt, tuple):
            self._tokens.check(prompt, "prompt")
        elif isinstance(prompt, Chat):
            if wire.offered(prompt) and (request.logprobs is not None or constraint):
                name = "response_format" if constraint else "logprobs"
                raise self.refusal(name, "combine it with tools")
            if prompt.continues and (wire.offered(prompt) or prompt.thinking):
                raise self.refusal("continue_final_message", "combine it with tools or thinking")
            if prompt.continues and prompt.has_images:
                raise self.refusal("continue_final_message", "combine it with images")
            if prompt.thinking and isinstance(constraint, OneOf):
                raise self.refusal("choice", "combine it with thinking")

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        text = await self._render(prompt) if isinstance(prompt, Chat) else prompt
        return await self._tokens.encode(text)

    async def decode(self, tokens: Sequence[int]) -> str:
        self._tokens.check(tokens, "tokens")
        return b"".join(await self._tokens.visible(tokens)).decode(errors="replace")

    def template_fields(self, chat: Chat) -> dict[str, Any]:
        fields = wire.template_fields(chat)
        effort = chat.effort if chat.thinking else "none"
        if effort and self._has_channels:  # gpt-oss has levels, and no switch
            level = nearest_effort(effort, USUAL_EFFORTS)
            fields["chat_template_kwargs"].setdefault("reasoning_effort", level)
        return fields

    def body(self, request: Request) -> dict[str, Any]:
        sampling, chat = request.sampling, request.prompt
        if isinstance(chat, Chat) and isinstance(tool := chat.tool_choice, Tool):
            # It reads a named choice as "auto".
            chat = replace(chat, tools=(tool,), tool_choice="required", parallel_calls=False)
        # It reports no logprob at all unless it is asked for one of the best.
        logprobs = None if request.logprobs is None else max(request.logprobs, 1)
        penalties = (sampling.presence_penalty, sampling.frequency_penalty)
        window = sampling.repetition_sustain if sampling.repetition_penalty != 1 else -1
        penalized = any(penalties) or sampling.repetition_penalty != 1
        body = super().body(replace(request, prompt=chat, stop=(), logprobs=logprobs)) | {
            "samplers": _OUR_ORDER,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "typical_p": sampling.typical,
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": (self.context if window < 0 else window) if penalized else 0,
            "ignore_eos": sampling.ignore_eos,
            # The counts so far, should we hang up at a stop string or a second call.
            "timings_per_token": bool(request.stop or (isinstance(chat, Chat) and chat.tools)),
        }
        if sampling.seed is not None:
            body["seed"] = sampling.seed % (2**32 - 1)  # the last value stands for a random one
        match request.constraint:
            case OneOf(options):
                body["grammar"] = llama_grammar.one_of(options)
            case JsonSchema(schema) if not isinstance(chat, Chat):
                body["json_schema"] = schema
        return body

    async def answer(self, request: Request) -> AsyncGenerator[Event]:
        prompt = request.prompt
        with self._slot_for(request) as (slot, taken):
            if isinstance(prompt, str) and request.suffix:
                url, body = f"{self.link.root}/infill", await self._infill_body(request, prompt)
            elif isinstance(prompt, Chat) and not prompt.continues:
                url, body = f"{self.link.base}/chat/completions", self.body(request)
            else:
                tokens = prompt if isinstance(prompt, tuple) else await self.tokenize(prompt)
                url = f"{self.link.root}/completion"
                body = self.body(replace(request, prompt=tokens, echo=False))
            start = 0
            if request.echo:
                best = request.logprobs or 0
                scores = tuple([each async for each in score(self._tokens, tokens, best, taken)])
                text = prompt if isinstance(prompt, str) else await self.decode(tokens)
                yield Text(0, text, scores)
                if request.max_tokens == 0:
                    yield Finish(0, "length", Usage(len(tokens), 0))
                    return
                start = len(text)
                taken["cache_prompt"] |= len(tokens) > 1
            chunks = _in_openai_form(self.link.stream(url, body | taken))
            async with aclosing(
                events_of(chunks, replace(request, echo=False), stops_here=True)
            ) as events:
                async for event in events:
                    slot.caller = request.caller
                    yield _shifted(event, start) if start else event

    @contextlib.contextmanager
    def _slot_for(self, request: Request) -> Iterator[tuple[_Slot, dict[str, Any]]]:
        wanted = frozenset(prefixes(request))
        busy = set(range(self._count)) - {each.id for each in self._free}

        def worth(slot: _Slot) -> tuple[int, int]:
            # Only neighbouring slots share a pass through the model.
            return len(slot.prefixes & wanted), len(busy & {slot.id - 1, slot.id + 1})

        slot = max(self._free, key=worth)
        taken = {"id_slot": slot.id, "cache_prompt": slot.caller == request.caller}
        self._free.remove(slot)
        slot.caller, slot.prefixes = None, wanted  # until an answer shows that it has begun
        try:
            yield slot, taken
        finally:
            self._free.append(slot)

    async def _infill_body(self, request: Request, prompt: str) -> dict[str, Any]:
        for name, text in (("prompt", prompt), ("suffix", request.suffix or "")):
            most = _INFILL_TOKENS[name]
            if not request.cut_to_fit and len(await self._tokens.encode(text)) > most:
                raise self.refusal("suffix", f"fill a gap with a {name} of over {most} tokens")
        body = self.body(replace(request, prompt="", suffix=None))
        return body | {"input_prefix": prompt, "input_suffix": request.suffix}

    async def _render(self, chat: Chat) -> str:
        if chat.continues:  # its own way to go on with a message differs from build to build
            opening = replace(chat, messages=chat.messages[:-1], continues=False)
            return await self._render(opening) + chat.messages[-1].text
        url, body = f"{self.link.root}/apply-template", self.body(Request(chat))
        try:
            return (await self.link.ask(url, _Rendered, body)).prompt
        except UpstreamError as error:
            if error.status != 500:  # as it answers for a template's own objection
                raise
            raise RequestError(
                "The model's chat template refuses these messages or tools. Send a simpler "
                "conversation that ends with the user's turn.",
                "messages",
            ) from None


async def _in_openai_form(chunks: AsyncGenerator[Any]) -> AsyncGenerator[Json]:
    """The chunks of its own routes too, and with the usage so far."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if "choices" not in chunk:
                reason = "length" if chunk.get("stop_type") == "limit" else "stop"
                scores = chunk.get("completion_probabilities")
                piece = {
                    "text": chunk.get("content"),
                    "logprobs": scores and {"content": scores},
                    "finish_reason": reason if chunk.get("stop") else None,
                }
                chunk["choices"] = [piece]
            if timings := chunk.get("timings"):
                chunk["usage"] = {
                    "prompt_tokens": timings["prompt_n"] + timings["cache_n"],
                    "completion_tokens": timings["predicted_n"],
                    "prompt_tokens_details": {"cached_tokens": timings["cache_n"]},
                }
            yield chunk


def _shifted(event: Event, start: int) -> Event:
    if not isinstance(event, Text):
        return event
    scores = tuple(replace(each, offset=each.offset + start) for each in event.logprobs)
    return replace(event, logprobs=scores)
