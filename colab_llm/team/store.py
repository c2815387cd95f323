"""The key store: which keys are live, which were revoked, and what each has used. It holds no key.

Later versions must go on reading this layout. Each owner's key has a folder, `keys/v2/TAG`:

    NAME.SERIAL.key      a live key's JSON: name, origin and expiry. NAME is a tag
    NAME.SERIAL.revoked  empty. It outweighs the `.key` file, which is deleted too
    usage.json           totals by key

A key is derived from its serial, which is random. So damage to the store can lose a key, but
cannot bring one back. Files are written whole and renamed, so servers share a store with no lock.

`keys/v1` has an empty `NAME.NUMBER.revoked` or `.issued` for each fact. Its keys were derived from
those numbers. A key that came from there has its number as its serial, and is revoked there too.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

# Not anchored at the end: Google Drive names a second copy "... (1)".
_V2_FILE = re.compile(r"([0-9a-f]{32})\.([0-9a-f]{32}|[0-9]{1,9})\.(key|revoked)")
_V1_FILE = re.compile(r"([0-9a-f]{32})\.([0-9]{1,9})\.(revoked|issued)")


class KeyId(NamedTuple):
    tag: str  # of the name
    serial: str

    @property
    def v1_number(self) -> int | None:
        return int(self.serial) if len(self.serial) < 32 else None


class Grant(BaseModel):
    """A live key, as it is stored."""

    model_config = ConfigDict(frozen=True)

    name: str
    origin: Literal["listed", "added"]  # a listed key works only while --teammates names it
    expires_at: float | None = None


@dataclass(frozen=True)
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    last_seen: int | None = None  # in seconds since the epoch

    def __add__(self, more: "Totals") -> "Totals":
        return Totals(
            self.requests + more.requests,
            self.prompt_tokens + more.prompt_tokens,
            self.completion_tokens + more.completion_tokens,
            max(self.last_seen or 0, more.last_seen or 0) or None,
        )


_USAGE = TypeAdapter(dict[str, Totals])


class KeyStore:
    """Changes hold in memory at once, and reach the disk with `save`. It is not thread-safe."""

    def __init__(self, state: Path, owner_tag: str) -> None:
        self.folder, self._v1 = state / "keys" / "v2" / owner_tag, state / "keys" / "v1"
        self.grants: dict[KeyId, Grant] = {}
        self.revoked: set[KeyId] = set()
        self.has_v1 = False
        self._v1_highest: dict[tuple[str, str], int] = {}
        self._unsaved_grants: dict[KeyId, Grant] = {}
        self._unsaved_revocations: set[KeyId] = set()
        self._exists = False

    def load(self) -> None:
        """Learn what earlier runs and other servers have stored. Raises OSError."""
        self._load_v1()
        try:
            files = sorted(self.folder.iterdir())
        except FileNotFoundError:  # not made yet, or its disk is away
            return
        self._exists, grants = True, {}
        for file in files:
            if not (found := _V2_FILE.match(file.name)):
                continue
            key = KeyId(found[1], found[2])
            if found[3] == "revoked":
                self.revoked.add(key)
            else:
                with contextlib.suppress(FileNotFoundError, ValidationError):
                    grants[key] = Grant.model_validate_json(file.read_bytes())
        grants |= self._unsaved_grants
        self.grants = {key: grant for key, grant in grants.items() if not self._is_revoked(key)}

    def v1_highest(self, tag: str, fact: Literal["revoked", "issued"]) -> int:
        """The highest key number of which the older store knows `fact`, or 0."""
        return self._v1_highest.get((tag, fact), 0)

    def grant(self, key: KeyId, grant: Grant) -> None:
        self.grants[key] = self._unsaved_grants[key] = grant

    def revoke(self, key: KeyId) -> None:
        self.grants.pop(key, None)
        self._unsaved_grants.pop(key, None)
        self.revoked.add(key)
        self._unsaved_revocations.add(key)

    def save(self) -> None:
        """Raises OSError. What could not be written is tried again by the next call."""
        if not (self._unsaved_grants or self._unsaved_revocations):
            return
        try:
            self._make_folder()
            # First, so that a server that sees the guest's key revoked finds the next one.
            for key, grant in list(self._unsaved_grants.items()):
                self._write(_file_name(key, "key"), grant.model_dump_json().encode())
                del self._unsaved_grants[key]
        finally:
            for key in list(self._unsaved_revocations):
                self._write_revocation(key)
                self._unsaved_revocations.remove(key)

    @property
    def has_unsaved_revocations(self) -> bool:
        return bool(self._unsaved_revocations)

    def usage(self) -> dict[str, Totals]:
        """By a member's id. Raises OSError."""
        try:
            return _USAGE.validate_json((self.folder / "usage.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return {}

    def add_usage(self, more: Mapping[str, Totals]) -> None:
        """Raises OSError."""
        if not more:
            return
        usage = self.usage()
        usage |= {key: usage.get(key, Totals()) + totals for key, totals in more.items()}
        self._write("usage.json", _USAGE.dump_json(usage))

    def _is_revoked(self, key: KeyId) -> bool:
        number = key.v1_number
        return key in self.revoked or bool(number and number <= self.v1_highest(key.tag, "revoked"))

    def _load_v1(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            names, self.has_v1 = [file.name for file in self._v1.iterdir()], True
            for tag, number, fact in (m.groups() for m in map(_V1_FILE.match, names) if m):
                self._v1_highest[tag, fact] = max(int(number), self._v1_highest.get((tag, fact), 0))

    def _make_folder(self) -> None:
        """Only once. If its disk is unmounted later, a new folder would record nothing for long."""
        if not self._exists:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._exists = True

    def _write_revocation(self, key: KeyId) -> None:
        (self.folder / _file_name(key, "key")).unlink(missing_ok=True)  # works on a full disk too
        if key.v1_number and self._v1.exists():  # or a second migration would bring it back
            _mark(self._v1 / _file_name(key, "revoked"))
        _mark(self.folder / _file_name(key, "revoked"))

    def _write(self, name: str, content: bytes) -> None:
        descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=self.folder)  # of mode 0600
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            Path(draft).replace(self.folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)


def _file_name(key: KeyId, kind: str) -> str:
    return f"{key.tag}.{key.serial}.{kind}"


def _mark(path: Path) -> None:
    path.touch(0o600)
    with contextlib.suppress(OSError):  # a network disk may not sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
