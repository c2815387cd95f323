"""A chat's images as the placeholder tokens that the model's processor writes for them."""

import io
import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import PIL.Image

from colab_llm.chat.image_marks import MARK
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import RequestError
from colab_llm.generation import Image, PromptImage
from colab_llm.model.image_processing import VISION_FAMILIES, read_processor

CONTEXT_SHARE = 4  # an image is scaled down until it takes at most this fraction of the context


class _Layout(NamedTuple):
    size: tuple[int, int]  # that the image is given to the processor in
    text: str
    placeholders: int


class ImageLayouts:
    def __init__(
        self, folder: Path, family: str, token: int, vocabulary: Vocabulary, context: int
    ) -> None:
        """`token` is the placeholder that an image's embeddings replace."""
        self.markup = VISION_FAMILIES[family].markup
        self._processor = read_processor(folder, VISION_FAMILIES[family], vocabulary.tokenizer)
        self._token, self._most = token, context // CONTEXT_SHARE
        self._tokenizing = threading.Lock()
        self._layout_at = lru_cache(1024)(self._fitted)
        self._layout_at((64, 64))  # a processor that does not work fails now, and not on a request

    def expand(self, text: str, images: Sequence[Image]) -> str:
        """With each mark's placeholders in its place."""
        return MARK.sub(lambda mark: self._layout(images[int(mark[1])]).text, text)

    def place(
        self, text: str, images: Sequence[Image], tokens: Sequence[int]
    ) -> tuple[PromptImage, ...]:
        """Where the marks of `text` have come to lie among the `tokens` of its expansion."""
        found, placed, taken = [at for at, each in enumerate(tokens) if each == self._token], [], 0
        for image in (images[int(index)] for index in MARK.findall(text)):
            size, _, count = self._layout(image)
            placed.append(PromptImage(image, size, tuple(found[taken : taken + count])))
            taken += count
        if taken != len(found):
            raise RequestError(
                "messages: The text spells the model's own token for images. Remove it.", "messages"
            )
        return tuple(placed)

    def _layout(self, image: Image) -> _Layout:
        try:
            return self._layout_at(PIL.Image.open(io.BytesIO(image.data)).size)
        except (ValueError, ZeroDivisionError, RuntimeError):
            raise RequestError(
                "messages: The model cannot take an image of this shape. Make it less narrow.",
                "messages",
            ) from None

    def _fitted(self, size: tuple[int, int]) -> _Layout:
        """Some families give any image the same number of tokens, and then it stays as it is."""
        layout = whole = self._processed(size)
        while layout.placeholders > self._most and min(layout.size) > 64:
            scale = min(0.9, math.sqrt(self._most / layout.placeholders))
            width, height = (max(1, int(side * scale)) for side in layout.size)
            layout = self._processed((width, height))
        return layout if layout.placeholders <= self._most else whole

    def _processed(self, size: tuple[int, int]) -> _Layout:
        """The placeholders depend on the size alone."""
        given = {"text": [self.markup[1]], "images": [[PIL.Image.new("RGB", size)]]}
        with self._tokenizing:
            [tokens] = self._processor(**given, add_special_tokens=False, padding=False)[
                "input_ids"
            ]
        text = self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if not (count := list(tokens).count(self._token)):
            raise ValueError("no placeholder")
        return _Layout(size, text, count)
