"""A message's content, which every chat dialect gives as a string or as a list of parts."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated

from pydantic import Field

from colab_llm.api.http.bodies import Body, should_be
from colab_llm.errors import RequestError
from colab_llm.generation import Message

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class PartField(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = Annotated[
    str | Annotated[list[PartField], Field(fail_fast=True)],
    should_be("a string or a list of parts"),
]


def text_of(content: str | Sequence[PartField], param: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        text = part.text if part.type in _TEXT_TYPES else part.refusal
        if text is None:
            raise RequestError(
                f"{param}: This server does not support images, audio or files. "
                "Send only text, in parts that have a `type` and a `text`.",
                param,
            )
        texts.append(text)
    return "\n".join(texts)


def as_turns(pieces: Iterable[Message]) -> list[Message]:
    """Each run of the assistant's thinking, text and calls as the one message that it was."""
    turns = []
    for role, grouped in groupby(pieces, lambda piece: piece.role):
        run = list(grouped)
        if role == "assistant":
            text = "\n".join(piece.text for piece in run if piece.text)
            thinking = "\n".join(piece.reasoning for piece in run if piece.reasoning)
            calls = tuple(call for piece in run for call in piece.tool_calls)
            run = [Message(role, text, calls, thinking)]
        turns += run
    return turns
