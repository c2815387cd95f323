"""llama-server's tokenizer, through its routes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from colab_llm.backends.upstream.client import UpstreamClient
from colab_llm.backends.upstream.extended import Tokens
from colab_llm.errors import RequestError

_LOOKS_LIKE_CONTROL = re.compile(rb"[<\[].+[>\]]")


class _Piece(BaseModel):
    id: int
    piece: str | list[int]


class _Pieces(BaseModel):
    tokens: list[_Piece]


@dataclass
class LlamaTokens:
    link: UpstreamClient
    size: int
    pads_text: bool = False  # SentencePiece puts a space before a text
    plain: int = 0  # a token that is a whole character
    _is_control: dict[int, bool] = field(default_factory=dict)

    async def learn(self) -> None:
        tokens = await self._tokenize("a", add_special=False)
        self.plain = tokens[-1]
        self.pads_text = b"".join(await self.pieces(tokens)) == b" a"

    def check(self, tokens: Sequence[int], name: str) -> None:
        """llama-server passes over some such ids, and fails on others."""
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise RequestError(
                f"This model's token ids run from 0 to {self.size - 1}. "
                f"Remove the others from {name}.",
                name,
            )

    async def encode(self, text: str) -> tuple[int, ...]:
        tokens = await self._tokenize(text, add_special=True)
        doubled = len(tokens) > 1 and tokens[:1] == tokens[1:2] == await self.encode("")
        return tokens[1:] if doubled else tokens  # the text brought its own BOS

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        body = {"content": list(tokens), "with_pieces": True}
        reply = await self.link.ask(f"{self.link.root}/tokenize", _Pieces, body)
        pieces = (each.piece for each in reply.tokens)
        return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]

    async def visible(self, tokens: Sequence[int]) -> list[bytes]:
        """What each token adds to the text: nothing for a control token."""
        shown, padded = [], self.pads_text
        for token, piece in zip(tokens, await self.pieces(tokens), strict=True):
            if _LOOKS_LIKE_CONTROL.fullmatch(piece) and await self._controls(token, piece):
                piece = b""
            elif padded:
                piece, padded = piece.removeprefix(b" "), False
            shown.append(piece)
        return shown

    async def _controls(self, token: int, piece: bytes) -> bool:
        """No route tells a token's type, but plain text never gives a control token."""
        if token not in self._is_control:
            text = piece.decode(errors="replace")
            as_text = await self._tokenize(text, parse_special=False)
            self._is_control[token] = token not in as_text and token in await self._tokenize(text)
        return self._is_control[token]

    async def _tokenize(self, text: str, **options: bool) -> tuple[int, ...]:
        url = f"{self.link.root}/tokenize"
        return (await self.link.ask(url, Tokens, {"content": text, **options})).tokens
