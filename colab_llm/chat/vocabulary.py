"""A model's tokens as bytes and text."""

import codecs
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, Self

from colab_llm.chat.thinking import ALL_TAGS
from colab_llm.errors import ModelError
from colab_llm.model.files import read_json
from colab_llm.model.tokenizer import read_tokenizer

BREAK = "\udc00"  # no token spans it, and it gives none. No valid text has a lone surrogate

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = frozenset({tokenizer.eos_token_id} - {None})
        self.longest = max(map(len, tokenizer.get_vocab()))  # characters in a token, at most
        added = tokenizer.added_tokens_decoder
        self.added: dict[str, int] = {word.content: token for token, word in added.items()}
        self.special = frozenset(token for token, word in added.items() if word.special)
        thinking = [tag for tags in ALL_TAGS for tag in (tags.open, tags.close)]
        self.hidden = self.special - {self.added.get(tag) for tag in thinking}
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        framed = tokenizer.encode("a")
        # What it puts before a text, such as a BOS. An EOS after it would end the prompt.
        self.opening = tuple(takewhile(lambda token: token not in self._anchor, framed))
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        self.pads_text = self._decode(self._anchor * 2) == "a a"
        self._utf8: dict[int, bytes] = {}

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool) -> Self:
        vocabulary = cls(read_tokenizer(folder, trust_remote_code))
        if vocabulary.decode(vocabulary._anchor) != "a":  # with no files it builds an empty one
            raise ModelError(
                f"{folder} has no tokenizer. Copy the base model's tokenizer.json there."
            )
        for name in ("tokenizer_config.json", "special_tokens_map.json"):  # they may disagree
            end = read_json(folder / name).get("eos_token")
            word = end.get("content") if isinstance(end, dict) else end
            if isinstance(word, str) and word in vocabulary.added:
                vocabulary.end_tokens |= {vocabulary.added[word]}
        return vocabulary

    def tokens_in(self, markup: str) -> list[str]:
        """The added tokens that `markup` spells. They are all in angle or square brackets."""
        found = re.findall(r"<[^<>]+>|\[[^][]+]|\uff5c\w+\uff5c", markup)
        return [word for word in found if word in self.added]

    def token(self, word: str) -> int | None:
        token: int | None = self.tokenizer.convert_tokens_to_ids(word)
        return None if token == self.tokenizer.unk_token_id else token

    def encode(self, text: str) -> list[int]:
        """With no BOS added. A control token in `text` is read as one, unless it has a BREAK."""
        first, *rest = text.split(BREAK)
        tokens = self._encode(first)
        for ids in map(cache(self._encode_within), rest):
            tokens += ids
        return tokens

    def encode_enough(self, text: str, count: int, end: bool = False) -> tuple[list[int], bool]:
        """The tokens and True, or over `count` of those at the start or the `end` and False.

        The work grows with `count`, and not with the text.
        """
        size = 6 * (count + self.longest)
        while size < len(text):
            tokens = self.encode(text[-size:] if end else text[:size])
            if len(tokens) > count + self.longest:  # a token that was cut in two gives several
                return tokens, False
            size *= 2
        return self.encode(text), True

    def opened(self, tokens: list[int], add: bool = True) -> tuple[int, ...]:
        """With `add`, after the tokenizer's opening, unless they bring it. Never with two BOS."""
        if add and tuple(tokens[: len(self.opening)]) != self.opening:
            tokens = [*self.opening, *tokens]
        return tuple(tokens[1:] if tokens[:2] == [self.tokenizer.bos_token_id] * 2 else tokens)

    def _encode(self, text: str) -> list[int]:
        """Past transformers' wrapper, which for CodeLlama rewrites a text that has <FILL_ME>."""
        if not self.tokenizer.is_fast:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        # A batch, since only that lets other threads run.
        [found] = self.tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=False
        )
        return list(found.ids)

    def _encode_within(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        if not self.pads_text:
            return self._encode(text)
        for lead in ("\n", "\u263a"):  # the first may merge with the text
            skipped, tokens = self._encode(lead), self._encode(lead + text)
            if tokens[: len(skipped)] == skipped:
                return tokens[len(skipped) :]
        return self._encode(text)

    def utf8(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if token not in self._utf8:
            text = self._decode([*self._anchor, token])[1:]
            name = self.tokenizer.convert_ids_to_tokens(token) or ""  # none for a padding row
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                self._utf8[token] = bytes.fromhex(byte[1])
            elif "\ufffd" in text and _BYTE_OF.keys() >= set(name):
                self._utf8[token] = bytes(_BYTE_OF[character] for character in name)
            else:
                self._utf8[token] = text.encode()
        return self._utf8[token]

    def spelling(self, token: int) -> str:
        try:
            return self.utf8(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8(token))

    def decode(self, tokens: Sequence[int]) -> str:
        text = Detokenizer(self)
        return "".join(map(text.feed, tokens)) + text.flush()

    def _decode(self, tokens: list[int]) -> str:
        text: str = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text


class Detokenizer:
    """Tokens to text as they come, in whole characters, with control tokens left out."""

    def __init__(
        self, vocabulary: Vocabulary, after: Sequence[int] = (), shown: Collection[str] = ()
    ) -> None:
        """The text continues the tokens `after`, if any. The control tokens `shown` are kept."""
        self._shown = {vocabulary.added.get(word) for word in shown}
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._padded = vocabulary.pads_text
        for token in after[-3:]:  # they may end inside a character
            self.feed(token)

    def feed(self, token: int) -> str:
        if token in self._vocabulary.hidden and token not in self._shown:
            return ""
        utf8 = self._vocabulary.utf8(token)
        if self._padded:
            utf8, self._padded = utf8.removeprefix(b" "), False
        return self._decoder.decode(utf8)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class ControlTokens:
    """Keeps those that were typed into a request as text, by a BREAK inside each.

    transformers' own sanitiser leaves out keys and template options, and gives no text to measure
    before it is tokenized.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        words = {token for token in tokens if len(token) > 1 and not token.isspace()}
        self._pattern = re.compile(_any_of(words) if words else "(?!)")

    def as_text(self, given: Any) -> Any:
        """A copy of a string or of JSON data."""
        if isinstance(given, str):
            count = 1
            while count:  # one may lie inside another
                given, count = self._pattern.subn(lambda m: m[0][0] + BREAK + m[0][1:], given)
        elif isinstance(given, Mapping):
            return {self.as_text(key): self.as_text(value) for key, value in given.items()}
        elif isinstance(given, list | tuple):
            return [self.as_text(item) for item in given]
        return given


def _any_of(words: Collection[str]) -> str:
    """As a tree, since some models have a thousand, which a plain list would try one by one."""
    if "" in words:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(sorted(words), lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else branches[0]
