"""Names, and the keys that follow from them.

A key is a function of the owner's key, a name and a serial, which is a random value in the store.
Changing that function would break every link that has been sent.
"""

import base64
import hashlib
import hmac
import re
import unicodedata
from dataclasses import dataclass, field

from colab_llm.errors import RequestError

OWNER, GUEST = "owner", "guest"
NAME_CHARACTERS = 64


@dataclass(frozen=True)
class Invite:
    name: str
    key: str = field(repr=False)
    link: str = field(repr=False)
    expires_at: float | None = None  # in seconds since the epoch


@dataclass(frozen=True)
class Member:
    name: str  # as it was typed
    serial: str = field(repr=False)  # tells this name's keys apart
    key: str = field(repr=False)
    expires_at: float | None = None

    @property
    def is_owner(self) -> bool:
        return self.name == OWNER

    @property
    def id(self) -> str:
        return OWNER if self.is_owner else f"{self.name.casefold()}:{self.serial[:12]}"

    def invite(self, url: str) -> Invite:
        return Invite(self.name, self.key, link_to(url, self.key), self.expires_at)


def link_to(url: str, key: str) -> str:
    """A browser sends the part after # to no server, and so to no server's log."""
    return f"{url}/#key={key}"


def parse_name(given: str) -> str:
    name = " ".join(unicodedata.normalize("NFKC", given).split())
    if re.search(r": ?\d+$", name):
        raise RequestError(
            "A name takes no number: write ana, not ana:2. For a new key, revoke the name and add "
            "it again.",
            "name",
        )
    if not (
        name[:1].isalnum()
        and len(name) <= NAME_CHARACTERS
        and all(unicodedata.category(char)[0] in "LMN" or char in " ._-+@" for char in name)
    ):
        raise RequestError(
            f"A name has 1 to {NAME_CHARACTERS} letters, digits, spaces or any of . _ - + @, "
            "and starts with a letter or digit.",
            "name",
        )
    if name.casefold() == OWNER:
        raise RequestError(
            "The name owner is taken. That key changes with COLAB_LLM_API_KEY alone.", "name"
        )
    return GUEST if name.casefold() == GUEST else name


class KeyMaker:
    def __init__(self, owner_key: str) -> None:
        # Slow on purpose: with a key of their own, a teammate can test guesses at the owner's.
        self._secret = hashlib.scrypt(owner_key.encode(), salt=b"colab_llm", n=2**14, r=8, p=1)

    def member(self, name: str, serial: str, expires_at: float | None) -> Member:
        digest = self._digest(f"key:{name.casefold()}:{serial}")
        key = "sk-" + base64.b32encode(digest[:20]).decode().lower()
        return Member(name, serial, key, expires_at)

    def tag(self, name: str) -> str:
        """Stands for this owner's teammate in the names of the store's files."""
        return self._digest(f"tag:{name.casefold()}")[:16].hex()

    def _digest(self, text: str) -> bytes:
        return hmac.digest(self._secret, text.encode(), "sha256")
