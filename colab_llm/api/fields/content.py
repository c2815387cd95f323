"""A message's content, which every chat dialect gives as a string or as a list of parts."""

import base64
import mimetypes
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated

from pydantic import BeforeValidator, Field

from colab_llm.api.fields.schemas import as_json
from colab_llm.api.http.bodies import Body, should_be
from colab_llm.errors import RequestError
from colab_llm.generation import Media, Message, Part

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_PART_TYPES = (
    *_TEXT_TYPES,
    *(
        "image",
        "image_url",
        "input_image",
        "computer_screenshot",
        "audio",
        "audio_url",
        "input_audio",
    ),
    *("video_url", "file", "input_file", "document", "search_result", "tool_reference"),
)
_TEXT_FORMATS = ("json", "xml", "yaml", "toml", "javascript", "x-sh", "sql")


def as_parts(given: object) -> object:
    """Some clients send one part with no list around it, or bare strings in the list."""
    if isinstance(given, dict):
        return [given]
    if not isinstance(given, list):
        return given
    return [{"text": each} if isinstance(each, str) else each for each in given]


class ImageSource(Body):
    """OpenAI's `image_url`, or Anthropic's `source`."""

    url: str = ""
    data: str = ""


class TextField(Body):
    type: str = "text"
    text: str | None = None
    image_url: ImageSource | str = ""
    source: ImageSource | str = ""
    data: str = ""
    """An image's base64, as MCP tools give it."""

    def read(self, param: str) -> Iterator[Part]:
        if "image" in self.type or "screenshot" in self.type:
            given = self.image_url or self.source or self.data
            yield Media(
                "image", param, given if isinstance(given, str) else given.url or given.data
            )
        elif self.type not in _TEXT_TYPES:
            yield Media("audio" if "audio" in self.type else "file", param)
        elif self.text is None:
            raise RequestError(f"{param}: A part of text needs a `type` and a `text`.", param)
        else:
            yield self.text


class AttachedFile(Body):
    """OpenAI's form of a file."""

    filename: str = ""
    file_data: str = ""

    def read_file(self, param: str) -> list[Part]:
        header, _, data = self.file_data.rpartition(",")
        media_type = header.removeprefix("data:").partition(";")[0]
        if media_type in ("", "application/octet-stream"):
            media_type = mimetypes.guess_type(self.filename)[0] or "text/plain"
        if text := _decoded(data, media_type):
            return _titled(self.filename, [text])
        return [_undecoded(data, media_type, param)]


class DocumentSource(ImageSource):
    """Anthropic's form of a file."""

    type: str = ""
    media_type: str = ""
    content: str | Annotated[list[TextField], Field(fail_fast=True)] = ""

    def read(self, param: str) -> Iterator[Part]:
        if self.type == "content":
            yield from parts_of(self.content, param)
        elif self.type == "text":
            yield self.data
        else:
            yield _decoded(self.data, self.media_type) or _undecoded(
                self.data, self.media_type, param
            )


class PartField(TextField, AttachedFile):
    refusal: str | None = None
    file: AttachedFile | None = None
    title: str = ""
    source: DocumentSource | str = ""
    content: str | Sequence[TextField] = ""

    def read(self, param: str) -> Iterator[Part]:
        if self.refusal is not None:
            yield self.refusal
        elif self.type in ("file", "input_file"):
            yield from (self.file or self).read_file(param)
        elif self.type == "document" and isinstance(self.source, DocumentSource):
            yield from _titled(self.title, self.source.read(param))
        elif self.type == "search_result":
            yield from _titled(self.title, parts_of(self.content, param))
        else:
            yield from super().read(param)


Content = Annotated[
    str | Annotated[list[PartField], Field(fail_fast=True)],
    BeforeValidator(as_parts),
    should_be("a string or a list of parts"),
]


def result_as_content(result: object) -> object:
    """A tool may return any JSON value. One that is neither text nor parts becomes its JSON."""
    if result is None or isinstance(result, str):
        return result
    items = result if isinstance(result, list) else [result]
    has_parts = any(isinstance(each, dict) and each.get("type") in _PART_TYPES for each in items)
    return result if has_parts or not items else as_json(result)


def parts_of(content: str | Sequence[TextField], param: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for field in content for part in field.read(param)]


def joined(parts: Iterable[Part]) -> str | tuple[Part, ...]:
    """As a Message holds them: one string, unless some are not text."""
    parts = tuple(parts)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def content_of(content: str | Sequence[TextField], param: str) -> str | tuple[Part, ...]:
    return joined(parts_of(content, param))


def as_turns(pieces: Iterable[Message]) -> list[Message]:
    """Each run of the assistant's thinking, text and calls as the one message that it was."""
    turns = []
    for role, grouped in groupby(pieces, lambda piece: piece.role):
        run = list(grouped)
        if role == "assistant":
            content = joined(part for piece in run for part in piece.parts if part)
            thinking = "\n".join(piece.reasoning for piece in run if piece.reasoning)
            calls = tuple(call for piece in run for call in piece.tool_calls)
            run = [Message(role, content, calls, thinking)]
        turns += run
    return turns


def _titled(title: str, parts: Iterable[Part]) -> list[Part]:
    return [f"{title}:", *parts] if title else list(parts)


def _undecoded(data: str, media_type: str, param: str) -> Media:
    is_image = media_type.strip().lower().startswith("image/")
    return Media("image", param, data) if is_image else Media("file", param)


def _decoded(data: str, media_type: str) -> str | None:
    """A file's text from its base64, or None if it is not plain text."""
    media_type = media_type.strip().lower()
    is_text = media_type.startswith("text/") or (
        media_type.startswith("application/") and media_type.endswith(_TEXT_FORMATS)
    )
    try:
        return base64.b64decode(data).decode("utf-8-sig") if is_text else None
    except ValueError:
        return None
