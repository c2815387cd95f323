"""Downloads programs into the user's cache: checked where that can be, whole or not at all."""

import asyncio
import contextlib
import hashlib
import io
import logging
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx
from pydantic import BaseModel, ValidationError

from colab_llm.errors import ProgramError
from colab_llm.processes.find import Executable

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 15.0
_TOTAL_SECONDS = 300.0  # for each 100 MB


@dataclass(frozen=True)
class Asset:
    url: str
    sha256: str | None = None


class _Listed(BaseModel):
    name: str
    browser_download_url: str
    digest: str | None = None


class _Release(BaseModel):
    assets: list[_Listed]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "colab_llm").expanduser()


def place_for(path: Path, assets: Sequence[Asset]) -> Path:
    """A download that cannot be checked is kept under another name, so that later runs say so."""
    return path if all(asset.sha256 for asset in assets) else _unchecked(path)


def cached(name: str, path: Path) -> Executable | None:
    """An earlier download: the program itself, or a folder that holds it."""
    note = (
        f"{name} was downloaded over TLS but could not be checked: GitHub's release API "
        f"refused or gave no SHA-256. To try again, delete {_unchecked(path)}."
    )
    for place, notes in ((path, ()), (_unchecked(path), (note,))):
        if place.exists():
            return Executable(str(place / name if place.is_dir() else place), notes)
    return None


def _unchecked(path: Path) -> Path:
    return path.with_name(f"{path.name}.unchecked")


async def fetch(url: str) -> bytes:
    """A small file. Raises ProgramError with the bare reason."""
    await _copy(url, content := io.BytesIO())
    return content.getvalue()


async def release_assets(api_url: str) -> dict[str, Asset]:
    """By name, those files of a GitHub release whose SHA-256 it gives."""
    try:
        assets = _Release.model_validate_json(await fetch(api_url)).assets
    except (ProgramError, ValidationError):
        return {}  # the API is rate-limited by address, and Colab's addresses are shared
    return {
        each.name: Asset(each.browser_download_url, each.digest.removeprefix("sha256:").lower())
        for each in assets
        if each.digest and each.digest.startswith("sha256:")
    }


async def install(name: str, asset: Asset, target: Path) -> None:
    """Put the program `name`, bare or in an archive, at `target`."""

    def unpack(file: IO[bytes], draft: Path) -> None:
        with draft.open("wb") as program:
            shutil.copyfileobj(_member(name, asset.url, file), program)
        draft.chmod(0o755)

    await _install(name, [asset], target, unpack, f"Or install {name} on PATH yourself.")


async def install_folder(name: str, assets: Sequence[Asset], target: Path, instead: str) -> None:
    """Put the files of these archives, a program and its libraries, side by side in `target`."""

    def unpack(file: IO[bytes], draft: Path) -> None:
        with tarfile.open(fileobj=file, mode="r|gz") as archive:
            for member in archive:
                if member.isfile() or member.issym():
                    member.name = Path(member.name).name
                    archive.extract(member, draft, filter="data")  # no link leads out of it
        if not (draft / name).exists():
            raise KeyError(name)

    await _install(name, assets, target, unpack, instead)


async def _install(
    name: str,
    assets: Sequence[Asset],
    target: Path,
    unpack: Callable[[IO[bytes], Path], None],
    instead: str,
) -> None:
    try:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in assets]
            for asset, file in zip(assets, files, strict=True):
                await _download(name, asset, file, instead)
            with _draft_of(target) as draft:
                for file in files:
                    await asyncio.to_thread(unpack, file, draft)
    except (tarfile.TarError, zipfile.BadZipFile, KeyError, EOFError):
        url = assets[0].url
        raise ProgramError(f"{url} is not an archive of {name}. Try later. {instead}") from None
    except OSError as error:
        raise ProgramError(
            f"Could not save {target}: {error.strerror}. "
            f"Set XDG_CACHE_HOME to a folder that you can write to. {instead}",
            final=True,
        ) from None


async def _download(name: str, asset: Asset, file: IO[bytes], instead: str) -> None:
    log.info("Downloading %s", asset.url)
    try:
        sha256 = await _copy(asset.url, file)
    except ProgramError as error:
        raise ProgramError(
            f"Could not download {asset.url} ({error}). "
            f"Check that this machine has internet access. {instead}"
        ) from None
    if asset.sha256 not in (None, sha256):
        # Final, because a retry that found no checksum to compare with would run the same file.
        raise ProgramError(
            f"The download of {name} does not match its published SHA-256, so it was thrown away. "
            f"Start again. {instead}",
            final=True,
        )
    file.seek(0)


async def _copy(url: str, file: IO[bytes]) -> str:
    """Gives the SHA-256 of what it wrote."""
    # Making a client loads the certificates, which is too slow for the loop.
    client = await asyncio.to_thread(
        httpx.AsyncClient, follow_redirects=True, timeout=_SILENCE_SECONDS
    )
    digest = hashlib.sha256()
    try:
        async with client, asyncio.timeout(_TOTAL_SECONDS) as limit, client.stream("GET", url) as r:
            if any(hop.url.scheme != httpx.URL(url).scheme for hop in (*r.history, r)):
                raise ProgramError("redirected away from TLS")
            if not r.is_success:
                raise ProgramError(f"HTTP {r.status_code}")
            size = int(r.headers.get("Content-Length", 0))
            limit.reschedule((limit.when() or 0) + _TOTAL_SECONDS * (size // 10**8))
            async for piece in r.aiter_bytes():
                digest.update(piece)
                file.write(piece)
    except (TimeoutError, httpx.TimeoutException):
        raise ProgramError("timed out") from None
    except httpx.HTTPError as error:
        raise ProgramError(str(error) or type(error).__name__) from None
    return digest.hexdigest()


def _member(name: str, url: str, file: IO[bytes]) -> IO[bytes]:
    # One member is read, so no path in an archive ever reaches the disk.
    if url.endswith(".zip"):
        return zipfile.ZipFile(file).open(name)
    if not url.endswith(".tgz"):
        return file
    if not (member := tarfile.TarFile.gzopen(None, fileobj=file).extractfile(name)):
        raise KeyError(name)
    return member


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, ignore_cleanup_errors=True) as folder:
        yield (draft := Path(folder, target.name))
        if not target.is_dir():  # another server may have been quicker
            draft.replace(target)
