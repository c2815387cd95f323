"""vLLM, and the servers that have taken up its additions to OpenAI's protocol."""

import hashlib
import io
import re
import secrets
from collections.abc import Sequence
from typing import Any

import PIL.Image
from pydantic import AliasChoices, BaseModel, Field

from colab_llm.backends.upstream import wire
from colab_llm.backends.upstream.peer import BEYOND_VLLM, Peer
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Image, Message, OneOf, Regex, Request, Sampling

_SALT = secrets.token_bytes(32)
_CONTROL = re.compile(r"<[|\uff5c][^<>]+>|</?s>|<[be]os>|<\w+_of_turn>")


class Tokens(BaseModel):
    tokens: tuple[int, ...]


class Decoded(BaseModel):
    text: str = Field(validation_alias=AliasChoices("text", "prompt"))


class _Me(BaseModel):
    owner: bool  # only the owner's key may split its cache by salt
    sampling: Sampling | None = None
    lacks: frozenset[str] = frozenset()  # it may stand before another engine itself
    sees: bool = False


class _Health(BaseModel):
    path: str | None = None


class Extended(Peer):
    takes_images_in_results = True

    async def learn(self, listed: Any) -> None:
        self.slots, self.keeps_callers_apart = 32, True

    def template_fields(self, chat: Chat) -> dict[str, Any]:
        return wire.template_fields(chat)

    def body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        salt = hashlib.blake2b(request.caller.encode(), key=_SALT, digest_size=16)
        body = super().body(request) | {
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "ignore_eos": sampling.ignore_eos,
            "cache_salt": salt.hexdigest(),
        }
        match request.constraint:
            case Regex(pattern):
                body["structured_outputs"] = {"regex": pattern}
            case OneOf(options):
                body["structured_outputs"] = {"choice": options}
        return body

    def tokenize_body(self, prompt: Chat | str) -> dict[str, Any]:
        if isinstance(prompt, Chat):
            return {"model": self.model, **wire.chat_fields(prompt), **wire.template_fields(prompt)}
        return {"model": self.model, "prompt": prompt}

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        if not self.tokenizes:
            raise self.no_tokenizer("tokenize")
        url = f"{self.link.root}/tokenize"
        return (await self.link.ask(url, Tokens, self.tokenize_body(prompt))).tokens


class VLLM(Extended):
    kind = "vLLM"
    lacks = BEYOND_VLLM  # it has a beam search, but cannot stream one
    _framing: frozenset[int] = frozenset()

    async def learn(self, listed: Any) -> None:
        await super().learn(listed)
        self.tokenizes = True
        try:
            self._framing = frozenset(await self.tokenize(""))
        except UpstreamError as error:
            if not error.status:
                raise
            self.tokenizes = False  # a gateway may pass /v1 alone
        else:
            self.sees = await self._tokenizes_an_image()

    async def _tokenizes_an_image(self) -> bool | None:
        """No route tells whether its model sees."""
        PIL.Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "png")
        image = Image(file.getvalue(), "image/png", b"")
        try:
            await self.tokenize(Chat((Message("user", (image, "x")),)))
        except RequestError:
            return False
        except UpstreamError:
            return None
        return True

    async def decode(self, tokens: Sequence[int]) -> str:
        if not self.tokenizes:
            raise self.no_tokenizer("decode")
        if tokens and (min(tokens) < 0 or not await self._detokenize([max(tokens)])):
            # It would pass over such an id.
            raise RequestError("A token id is out of this model's range. Remove it.", "tokens")
        # It keeps control tokens, and no route tells which they are.
        hidden = set(self._framing)
        for name in list(dict.fromkeys(_CONTROL.findall(await self._detokenize(tokens))))[:64]:
            if len(found := set(await self.tokenize(name)) - self._framing) == 1:
                hidden |= found
        return await self._detokenize([token for token in tokens if token not in hidden])

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        body = {"model": self.model, "tokens": tokens}
        return (await self.link.ask(f"{self.link.root}/detokenize", Decoded, body)).text


class SGLang(Extended):
    kind = "SGLang"
    lacks = BEYOND_VLLM | {"suffix"}

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        match request.constraint:
            case Regex(pattern):
                body["regex"] = pattern
            case OneOf(options):
                body["regex"] = "|".join(re.escape(option) for option in options)
        return body


class ColabLLM(Extended):
    kind = "colab_llm"
    lacks = frozenset[str]()

    async def learn(self, listed: Any) -> None:
        await super().learn(listed)
        me = await self.link.ask(f"{self.link.root}/me", _Me)
        self.tokenizes, self.keeps_callers_apart, self.link.is_discreet = True, me.owner, True
        self.path = (await self.link.ask(f"{self.link.root}/health", _Health)).path
        self.sampling, self.lacks = me.sampling or Sampling(), me.lacks
        self.sees = me.sees

    def body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        body = super().body(request) | {
            "typical": sampling.typical,
            "token_repetition_penalty_sustain": sampling.repetition_sustain,
            "token_repetition_penalty_decay": sampling.repetition_decay,
            "n": request.n,
            "num_beams": request.beams,
        }
        if request.dola_layers is not None:
            body["dola_layers"] = request.dola_layers
        return body if isinstance(request.prompt, Chat) else body | {"prompt_format": "none"}

    def tokenize_body(self, prompt: Chat | str) -> dict[str, Any]:
        return {"text": prompt} if isinstance(prompt, str) else super().tokenize_body(prompt)

    async def decode(self, tokens: Sequence[int]) -> str:
        return (await self.link.ask(f"{self.link.root}/decode", Decoded, {"tokens": tokens})).text
