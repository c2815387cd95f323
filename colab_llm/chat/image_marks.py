"""Marks that hold the images' places while a conversation is repaired and rendered as text."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from colab_llm.generation import Image, Message

_SECRET = secrets.token_hex(8)  # so that no client can type a mark
MARK = re.compile(f"@{_SECRET}:([0-9]+)@")


def mark(index: int) -> str:
    return f"@{_SECRET}:{index}@"


def marked(messages: Sequence[Message]) -> tuple[list[Message], list[Image]]:
    """The messages as text alone, and the images that their marks number."""
    images: list[Image] = []

    def as_text(message: Message) -> Message:
        text = ""
        for is_image, parts in groupby(message.parts, lambda part: isinstance(part, Image)):
            run = replace(message, content=tuple(parts))
            for image in run.images:
                text += mark(len(images))
                images.append(image)
            text += "" if is_image else run.text
        return replace(message, content=text)

    return [as_text(each) if each.images else each for each in messages], images


def pieces(text: str) -> list[str | int]:
    """The runs of text, and between them the number of each mark."""
    return [int(each) if at % 2 else each for at, each in enumerate(MARK.split(text)) if each]


def unmarked(message: Message, images: Sequence[Image]) -> Message:
    parts = tuple(each if isinstance(each, str) else images[each] for each in pieces(message.text))
    return replace(message, content=parts) if MARK.search(message.text) else message
