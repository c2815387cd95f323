"""Fill in the middle: a prompt of the code before and after a gap."""

from dataclasses import dataclass
from typing import Self

from colab_llm.chat.vocabulary import BREAK, ControlTokens, Vocabulary

# Before the prefix, the suffix and the gap; then whatever else ends an answer.
_MARKERS = (
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>"  # Qwen Coder, CodeGemma
    " <|endoftext|> <|fim_pad|> <|file_sep|> <|repo_name|> <|file_separator|>",
    "<fim_prefix> <fim_suffix> <fim_middle> <|endoftext|> <fim_pad> <file_sep>",  # StarCoder
    "▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>",  # CodeLlama
    "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜> <|EOT|>",  # DeepSeek  # noqa: RUF001
)


@dataclass(frozen=True)
class Infill:
    vocabulary: Vocabulary
    controls: ControlTokens
    markers: tuple[int, ...]  # the first three frame the prompt, and any of them ends an answer

    @classmethod
    def of(cls, vocabulary: Vocabulary, model_tokens: int) -> Self | None:
        """CodeLlama 34B's tokenizer has the markers, but the model has no rows for them."""
        for words in map(str.split, _MARKERS):
            found = {w: t for w in words if (t := vocabulary.token(w)) is not None}
            found = {word: token for word, token in found.items() if token < model_tokens}
            if list(found)[:3] == words[:3]:
                special = [
                    w for w, token in vocabulary.added.items() if token in vocabulary.special
                ]
                return cls(vocabulary, ControlTokens([*special, *found]), tuple(found.values()))
        return None

    def as_text(self, prefix: str, suffix: str) -> tuple[str, str]:
        """Source files do mention these tokens. CodeLlama has a space before the prefix alone."""
        space = BREAK + " " if self.vocabulary.pads_text else ""
        return space + self.controls.as_text(prefix), BREAK + self.controls.as_text(suffix)

    def frame(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before, after, gap = self.markers[:3]
        return [*self.vocabulary.opening, before, *prefix, after, *suffix, gap]
