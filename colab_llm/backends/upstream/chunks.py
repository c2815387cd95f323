"""The chunks of an OpenAI stream, as far as we read them, and the tokens that they score."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from colab_llm.generation import ScoredToken, Token


class LogprobEntry(BaseModel):
    id: int | None = None
    token: str
    logprob: float | None
    utf8: list[int] | None = Field(None, alias="bytes")
    top_logprobs: list["LogprobEntry"] | None = None

    def described(self) -> Token:
        if self.utf8 is None:
            return _token(self.token, self.logprob)
        return spelt(bytes(self.utf8), self.logprob)

    def scored(self, best: int, offset: int) -> ScoredToken:
        others = tuple(each.described() for each in (self.top_logprobs or [])[:best])
        return ScoredToken(self.described(), others, offset)


class Logprobs(BaseModel):
    """Chat's form, which Ollama and llama-server use for text too, or the older one."""

    content: list[LogprobEntry] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None

    def scored(self, best: int, offset: int) -> Iterator[ScoredToken]:
        for entry in self.content or []:
            yield entry.scored(best, offset)
            offset += len(entry.token)
        tops = self.top_logprobs or [None] * len(self.tokens)
        for at, text in enumerate(self.tokens):
            ranked = sorted((tops[at] or {}).items(), key=lambda item: -item[1])[:best]
            # SGLang gives -1 for every offset.
            start = (
                self.text_offset[at] if self.text_offset and self.text_offset[at] >= 0 else offset
            )
            others = tuple(_token(*each) for each in ranked)
            yield ScoredToken(_token(text, self.token_logprobs[at]), others, start)
            offset += len(text)


class CallPiece(BaseModel):
    index: int = 0
    id: str | None = None
    name: str | None = Field(None, validation_alias=AliasPath("function", "name"))
    arguments: str | None = Field(None, validation_alias=AliasPath("function", "arguments"))


def _said(*names: str) -> list[AliasPath]:
    """`message` is a whole reply's `delta`."""
    return [AliasPath(part, name) for part in ("delta", "message") for name in names]


class ChunkChoice(BaseModel):
    index: int = 0
    text: str | None = Field(None, validation_alias=AliasChoices("text", *_said("content")))
    reasoning: str | None = Field(None, validation_alias=AliasChoices(*_said("reasoning")))
    thought: str | None = Field(None, validation_alias=AliasChoices(*_said("reasoning_content")))
    calls: list[CallPiece] | None = Field(None, validation_alias=AliasChoices(*_said("tool_calls")))
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop: Any = Field(None, validation_alias=AliasChoices("stop_reason", "matched_stop"))


class Counts(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = Field(
        None, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens")
    )
    reasoning_tokens: int | None = Field(
        None, validation_alias=AliasPath("completion_tokens_details", "reasoning_tokens")
    )


class StreamChunk(BaseModel):
    choices: list[ChunkChoice] | None = None
    usage: Counts | None = None


def spelt(utf8: bytes, logprob: float | None) -> Token:
    try:
        return Token(utf8.decode(), utf8, logprob)
    except UnicodeDecodeError:
        return Token("bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8), utf8, logprob)


def _token(text: str, logprob: float | None) -> Token:
    if re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", text):
        return Token(text, bytes.fromhex(text[6:].replace("\\x", "")), logprob)
    return Token(text, text.encode(), logprob)
