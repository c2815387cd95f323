"""Carries an unfinished download over a restart, which the Hub's client does not."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Blob:
    """A large file's place in the cache of one repo. Xet and HTTP both write it from its start."""

    storage: Path
    sha256: str
    size: int

    @property
    def held(self) -> int:
        """Bytes that earlier runs have left."""
        with contextlib.suppress(FileNotFoundError):  # another process has just finished it
            return max((part.stat().st_size for part in self._parts()), default=0)
        return 0

    def keep(self) -> None:
        """Gives the client's temporary file a second name, which outlasts its clean-up."""
        with contextlib.suppress(OSError):  # it has one, or the disk has no hard links
            for part in self._parts():
                part.with_name(f"{self.sha256}.kept.incomplete").hardlink_to(part)

    def finish(self, url: str, token: str | bool | None, bar: Any) -> None:
        """Completes what was left, if anything. The client then finds the file in its cache."""
        if not self._parts():
            return
        lock = self.storage.parent / ".locks" / self.storage.name / f"{self.sha256}.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):  # the client's own: a part may be another process's download
            part = max(self._parts(), key=lambda part: part.stat().st_size, default=None)
            if part and 0 < (held := part.stat().st_size) <= self.size:
                headers = build_hf_headers(token=token)
                with part.open("ab") as file:
                    sizes: Any = {"resume_size": held, "expected_size": self.size}
                    http_get(url, file, headers=headers, tqdm_class=bar, **sizes)
                with part.open("rb") as whole:
                    if hashlib.file_digest(whole, "sha256").hexdigest() == self.sha256:
                        part.replace(part.with_name(self.sha256))
            self.discard()

    def discard(self) -> None:
        for part in self._parts():
            part.unlink(missing_ok=True)

    def _parts(self) -> list[Path]:
        return list(self.storage.glob(f"blobs/{self.sha256}*.incomplete"))
