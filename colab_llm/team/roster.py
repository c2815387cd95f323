"""Who has a key. The key store decides, and every call is safe from any thread."""

import contextlib
import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path

from colab_llm.errors import ColabLLMError, RequestError, SettingsError
from colab_llm.team.members import GUEST, OWNER, Invite, KeyMaker, Member, parse_name
from colab_llm.team.store import Grant, KeyId, KeyStore, Totals

log = logging.getLogger(__name__)


class UnknownTeammateError(RequestError):
    """Nobody of that name has a key."""


class Team:
    def __init__(self, owner_key: str, listed: Iterable[str], state: Path) -> None:
        """`listed` is --teammates, and `state` holds the store. Raises SettingsError."""
        self.owner = Member(OWNER, "", owner_key)
        self.notes: tuple[str, ...] = ()
        self._maker = KeyMaker(owner_key)
        self._store = KeyStore(state, self._maker.tag(OWNER))
        self._listed = {name.casefold(): name for name in (GUEST, *_names(listed))}
        self._changing = threading.Lock()  # held while the disk is used, which may be slow
        self._lock = threading.Lock()  # never held for long: the server's loop takes it
        self._members = {OWNER: self.owner}  # by name, in lower case
        self._by_digest: dict[bytes, Member] = {}
        self._watchers: dict[Callable[[], object], Member] = {}
        self._save_error: OSError | None = None
        try:
            self._store.load()
            self.earlier_usage = self._store.usage()
        except OSError as error:  # to go on would change every link
            raise SettingsError(
                f"Cannot read the key store in {state}: {error.strerror}. "
                "Repair that folder, or give another with --state."
            ) from None
        self._grant_listed()
        self._revoke_expired()
        self._commit()

    @property
    def guest(self) -> Member:
        return self._members[GUEST]

    @property
    def members(self) -> list[Member]:
        """The owner, the guest, then those with a name."""
        return list(self._members.values())

    def invites(self, url: str) -> tuple[Invite, ...]:
        return tuple(m.invite(url) for m in self.members if m.name not in (OWNER, GUEST))

    def identify(self, key: bytes) -> Member | None:
        # By digest, so that the time of the search says nothing about any key.
        member = self._by_digest.get(_digest(key))
        return None if member is None or _has_passed(member.expires_at) else member

    def add(self, given: str, expires: timedelta | None = None) -> Member:
        """The name's live key, else a new one. `expires` counts from now, for either."""
        name = parse_name(given)
        with self._changing:
            self._reload()
            key = next(iter(self._live_keys(name)), None) or self._new_key(name)
            grant = self._store.grants.get(key) or Grant(name=name, origin="added")
            if name.casefold() not in self._listed:
                grant = grant.model_copy(update={"origin": "added"})
            if expires:
                expires_at = time.time() + expires.total_seconds()
                grant = grant.model_copy(update={"expires_at": expires_at})
            if grant != self._store.grants.get(key):
                self._store.grant(key, grant)
            self._commit()
            return self._members[name.casefold()]

    def revoke(self, given: str) -> None:
        """The guest gets a new key at once, so that there is always a link."""
        name = parse_name(given)
        with self._changing:
            self._reload()
            if not (keys := self._live_keys(name)):
                self._commit()  # what the reload has brought
                raise UnknownTeammateError("No teammate has that name.", "name")
            for key in keys:
                self._store.revoke(key)
            self._commit()
            if self._save_error and self._store.has_unsaved_revocations:
                raise ColabLLMError(
                    f"The key is revoked, but perhaps only until a restart: "
                    f"{self._save_error.strerror} in the key store. The server keeps trying to "
                    "record it. If it stops first, change COLAB_LLM_API_KEY."
                )

    def refresh(self) -> None:
        """Follow other servers that share the store, and end the keys that have expired."""
        with self._changing:
            before = dict(self._store.grants)
            self._reload()
            if self._store.grants != before or self._save_error:
                self._commit()

    def save_usage(self, more: Mapping[str, Totals]) -> None:
        """Usage that cannot be written is lost to later runs."""
        with self._changing, contextlib.suppress(OSError):
            self._store.add_usage(more)

    @contextlib.contextmanager
    def watching(self, member: Member, on_revoked: Callable[[], object]) -> Iterator[None]:
        """`on_revoked` is called on the revoker's thread, and must not wait."""
        with self._lock:
            self._watchers[on_revoked] = member
            if _digest(member.key.encode()) not in self._by_digest:
                on_revoked()
        try:
            yield
        finally:
            with self._lock:
                del self._watchers[on_revoked]

    def _grant_listed(self) -> None:
        """A listed name gets a key, unless it has one or its last was revoked."""
        store = self._store
        migrates = store.has_v1 and not (store.grants or store.revoked)
        for name in self._listed.values():
            if self._live_keys(name):
                continue
            tag = self._maker.tag(name)
            number = store.v1_highest(tag, "issued") or 1
            if migrates and number > store.v1_highest(tag, "revoked"):
                store.grant(KeyId(tag, str(number)), Grant(name=name, origin="listed"))
            elif not self._was_revoked(name):
                store.grant(self._new_key(name), Grant(name=name, origin="listed"))

    def _was_revoked(self, name: str) -> bool:
        store, tag = self._store, self._maker.tag(name)
        in_v1 = store.v1_highest(tag, "revoked") >= (store.v1_highest(tag, "issued") or 1)
        return in_v1 or any(key.tag == tag for key in store.revoked)

    def _new_key(self, name: str) -> KeyId:
        return KeyId(self._maker.tag(name), secrets.token_hex(16))

    def _live_keys(self, name: str) -> list[KeyId]:
        """The one in use first. There are two only if two servers added the name at once."""
        tag, present = self._maker.tag(name), self._members.get(name.casefold())
        keys = [key for key in self._store.grants if key.tag == tag]
        return sorted(keys, key=lambda key: not (present and key.serial == present.serial))

    def _reload(self) -> None:
        with contextlib.suppress(OSError):  # what was known still holds
            self._store.load()
        self._revoke_expired()

    def _revoke_expired(self) -> None:
        for key, grant in list(self._store.grants.items()):
            if _has_passed(grant.expires_at):  # revoked, so that no clock can bring it back
                self._store.revoke(key)

    def _commit(self) -> None:
        """Put the store's state into effect, and only then write it."""
        if not self._live_keys(GUEST):
            self._store.grant(self._new_key(GUEST), Grant(name=GUEST, origin="listed"))
        self._publish(self._valid_members())
        try:
            self._store.save()
            self._save_error = None
        except OSError as error:
            self._save_error = error
        self.notes = tuple(self._notes())

    def _valid_members(self) -> dict[str, Member]:
        added = [grant.name for grant in self._store.grants.values() if grant.origin == "added"]
        members = {OWNER: self.owner}
        for name in (*self._listed.values(), *sorted(added, key=str.casefold)):
            for key in self._live_keys(name)[:1]:
                expires_at = self._store.grants[key].expires_at
                members.setdefault(
                    name.casefold(), self._maker.member(name, key.serial, expires_at)
                )
        return members

    def _publish(self, members: dict[str, Member]) -> None:
        valid = {member.id for member in members.values()}
        with self._lock:
            ended = {member.id: member.name for member in self.members if member.id not in valid}
            self._members = members
            self._by_digest = {_digest(member.key.encode()): member for member in members.values()}
            for on_revoked, member in self._watchers.items():
                if member.id in ended:
                    on_revoked()
        for name in ended.values():
            log.info("The key of %s was revoked, or has expired.", name)

    def _notes(self) -> Iterator[str]:
        for name in self._listed.values():
            if name.casefold() not in self._members:
                yield (
                    f"The key of {name} was revoked or has expired. For a new one, add {name} in "
                    "the panel or with POST /admin/keys."
                )
        if self._save_error:
            yield (
                f"The key store cannot be written ({self._save_error.strerror}), so changes to "
                "keys last only for this run. Repair it, or give another folder with --state."
            )


def _names(listed: Iterable[str]) -> list[str]:
    try:
        return [parse_name(each) for each in listed]
    except RequestError as error:
        raise SettingsError(f"Bad value for --teammates. {error}") from None


def _has_passed(moment: float | None) -> bool:
    return moment is not None and time.time() >= moment


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
