"""The images, audio and files of a chat, as what the model can take: images, or notes.

A client sends its whole history with every turn, so to refuse media there, or in a tool's result,
would end the conversation for good. Only the user's question itself is refused.
"""

import hashlib
from dataclasses import replace
from itertools import dropwhile

from cachetools import LRUCache

from colab_llm.backends.images import MOST_IMAGES, read_image
from colab_llm.concurrency import CALLER, on_thread
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Image, Media, Message, Part

_REMEMBERED_BYTES = 64 * 2**20


def as_text(chat: Chat) -> Chat:
    """For a model that reads only text. Raises RequestError."""
    if all(isinstance(message.content, str) for message in chat.messages):
        return chat
    for part in _question(chat):
        if not isinstance(part, str):
            param = part.param if isinstance(part, Media) else "messages"
            raise RequestError(
                f"{param}: This model does not support images, audio or files other than "
                "plain text. Send only text.",
                param,
            )
    messages = tuple(replace(message, content=message.text) for message in chat.messages)
    return replace(chat, messages=messages)


class ImageReader:
    """For a model that sees. It remembers each key's latest images, which come again every turn."""

    def __init__(self) -> None:
        self._read = LRUCache[tuple[str, bytes], Image](
            _REMEMBERED_BYTES, lambda image: len(image.data) + 1024
        )

    async def with_images(self, chat: Chat) -> Chat:
        """With an Image, or else a note, in place of each Media. Raises RequestError."""
        media = [part for each in chat.messages for part in each.parts if isinstance(part, Media)]
        if not media:
            return chat
        if (count := sum(part.kind == "image" for part in media)) > MOST_IMAGES:
            raise RequestError(
                f"messages: They have {count} images, and the limit is {MOST_IMAGES}. "
                "Leave out the older ones, or start a new conversation.",
                "messages",
            )
        asked_about = set(map(id, _question(chat)))
        messages = [await self._message(each, asked_about) for each in chat.messages]
        return replace(chat, messages=tuple(messages))

    async def _message(self, message: Message, asked_about: set[int]) -> Message:
        parts: list[Part] = []
        for part in message.parts:
            if not isinstance(part, Media):
                parts.append(part)
                continue
            try:
                parts.append(await self._image(part))
            except RequestError as error:
                if id(part) in asked_about:
                    raise
                cause = str(error).removeprefix(f"{part.param}: ")
                parts.append(f"[{part.kind} omitted: {cause}]")
        message = replace(message, content=tuple(parts))
        return message if message.images else replace(message, content=message.text)

    async def _image(self, media: Media) -> Image:
        if media.kind != "image":
            raise RequestError(
                f"{media.param}: This model takes only text and images. Send those.", media.param
            )
        digest = await on_thread(lambda: hashlib.sha256(media.source.encode()).digest())
        if not (image := self._read.get(key := (CALLER.get(), digest))):
            image = self._read[key] = await on_thread(read_image, media)
        return image


def _question(chat: Chat) -> tuple[Part, ...]:
    messages = chat.messages[:-1] if chat.continues else chat.messages
    latest_first = [message for message in reversed(messages) if message.role != "system"]
    if not latest_first or latest_first[0].role != "user":
        return ()
    # Agents pass on a tool's image in a user's message, straight after the tool's result.
    before = next(dropwhile(lambda message: message.role == "user", latest_first), None)
    return () if before and before.role == "tool" else latest_first[0].parts
