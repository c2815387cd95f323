"""Finds a model in a folder or on the Hugging Face Hub, and downloads what is needed of it.

Nothing here imports torch. Every function blocks, and raises only ModelError.
"""

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from colab_llm.errors import ColabLLMError, ModelError
from colab_llm.hub.resume import Blob
from colab_llm.model.files import read_header, refuse_broken_links

LISTING_SECONDS = 20
STALL_SECONDS = 30.0
T = TypeVar("T")


class DownloadError(ModelError):
    """The Hub did not give what was asked for, through no fault of the model."""


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: list[int]
    size: int


Headers = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class Source:
    """One revision of a model. Those of its files that have been downloaded are in `folder`."""

    name: str
    folder: Path
    sizes: Mapping[str, int]  # of every file, by its path within the repo
    revision: str | None = None  # None for a folder of the owner's
    outage: ModelError | None = None  # why `sizes` has only what is in the cache
    token: str | None = field(default=None, repr=False)
    blobs: Mapping[str, Blob] = field(default_factory=dict)  # of the large files

    def missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]


def locate(repo_id: str, revision: str | None, token: str | None = None) -> Source:
    """List a folder or a repo, downloading nothing. With no `token`, the client finds its own."""
    if (folder := Path(repo_id).expanduser()).is_dir():
        if revision:
            raise ModelError(f"{repo_id} is a folder, which has no revisions. Drop --revision.")
        try:
            refuse_broken_links(folder)
            return Source(folder.resolve().name, folder, _sizes_in(folder))
        except OSError as error:
            raise ModelError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if repo_id.startswith(("/", ".", "~")) or folder.exists():
        raise ModelError(f"{repo_id} is not a folder. Give a model's folder or a Hub id.")
    repo_id, branch = repo_id.rstrip("/"), revision or "main"
    try:
        with _explained(repo_id, branch, token):
            api = HfApi(token=token)
            commit = _in_time(lambda: api.model_info(repo_id, revision=branch).sha)
            return _in_time(lambda: _listed(repo_id, branch, str(commit), token))
    except DownloadError as outage:
        cached = _downloaded(repo_id)
        if branch in cached:
            return Source(repo_id, cached[branch], _sizes_in(cached[branch]), branch, outage)
        if cached and branch == "main":  # it may be one of those that keep weights on branches
            return Source(repo_id, _storage(repo_id), {}, branch, outage)
        raise


def other_branches(source: Source) -> list[Source]:
    """With the Hub out of reach, those that have been downloaded."""
    if source.revision is None:
        return []
    if source.outage:
        return [
            replace(source, folder=folder, sizes=_sizes_in(folder), revision=name)
            for name, folder in _downloaded(source.name).items()
            if name != source.revision
        ]

    def listed(name: str, commit: str) -> Source:
        return _in_time(lambda: _listed(source.name, name, commit, source.token))

    with _explained(source.name), ThreadPoolExecutor(8) as pool:
        commits = _branch_commits(source.name, source.token)
        commits.pop(source.revision, None)
        return list(pool.map(listed, commits, commits.values()))


def read_headers(source: Source, names: Collection[str]) -> Headers | None:
    """The tensors in safetensors files, from their first bytes. None if that does not tell."""
    if not all(name.endswith(".safetensors") for name in names):
        return None
    try:
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(lambda name: _header(source, name), names))
    except Exception:  # the download or the loader will meet the same fault, and explain it
        return None
    return {name: tensor for header in headers for name, tensor in header.items()}


def fetch(source: Source, names: Collection[str]) -> None:
    """Download small files, side by side."""
    with _explained(source.name, source.revision), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: _get(source, name), source.missing(names)))


def download(source: Source, names: Collection[str], report: Callable[[float], None]) -> None:
    """Download large files, reporting from 0 to 1. From then on `locate` needs no Hub.

    Those that are there already are skipped, and an unfinished one goes on from its last byte.
    """
    if source.revision is None:
        return
    total = _check_disk(source, names) or 1
    before = 0

    def advance(done: float) -> None:
        report(min((before + done) / total, 1))

    with _explained(source.name, source.revision):
        for name in source.missing(names):
            advance(0)  # the client's first word may be long in coming
            try:
                _get_large(source, name, advance)
            except Exception as error:
                if _is_disk_full(error) and name in source.blobs:
                    source.blobs[name].discard()
                raise
            before += source.sizes[name]
        ref = _storage(source.name) / "refs" / source.revision
        if _downloaded(source.name).get(source.revision) != source.folder:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(source.folder.name)


def _check_disk(source: Source, names: Collection[str]) -> int:
    """How many bytes of `names` are yet to come, provided that the disk has room for them."""
    total = sum(source.sizes[name] for name in source.missing(names))
    held = sum(source.blobs[name].held for name in source.missing(names) if name in source.blobs)
    existing = next(path for path in (source.folder, *source.folder.parents) if path.exists())
    if total - held > (free := shutil.disk_usage(existing).free):
        raise ModelError(
            f"{source.name} needs {total / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free. "
            "Free some, or set HF_HOME to a larger disk."
        )
    return total


def _get_large(source: Source, name: str, report: Callable[[float], None]) -> None:
    """Xet may stall for many minutes. Plain HTTP, which has timeouts, then takes over."""
    done, ended, stalled = 0.0, threading.Event(), threading.Event()
    if blob := source.blobs.get(name):
        url, held = hf_hub_url(source.name, name, revision=source.folder.name), blob.held
        blob.finish(url, source.token, _bar_reporting_to(lambda count: report(held + count)))

    def advance(count: float) -> None:
        nonlocal done
        if blob and not done:
            blob.keep()
        report(done := count)

    def watch() -> None:
        seen = -1.0
        while not ended.wait(STALL_SECONDS):
            if seen == done:  # harmless without Xet, or while another process has the file's lock
                from huggingface_hub.utils._xet import abort_xet_session  # private, so it may move

                stalled.set()
                abort_xet_session()  # type: ignore[no-untyped-call]
            seen = done

    threading.Thread(target=watch, daemon=True).start()
    try:
        _get(source, name, _bar_reporting_to(advance))
    except Exception:
        if not stalled.is_set() or constants.HF_HUB_DISABLE_XET:
            raise
        constants.HF_HUB_DISABLE_XET = True
        _get_large(source, name, report)
    finally:
        ended.set()
    if blob:
        blob.discard()


def _get(source: Source, name: str, bar: "type[tqdm[Any]] | None" = None) -> None:
    # The folder is named for the commit, so no file can come from a newer one.
    commit, bar = source.folder.name, bar or _bar_reporting_to(lambda _: None)
    hf_hub_download(source.name, name, revision=commit, token=source.token, tqdm_class=bar)


def _listed(repo_id: str, revision: str, commit: str, token: str | None) -> Source:
    entries = HfApi(token=token).list_repo_tree(repo_id, revision=commit, recursive=True)
    files, storage = [file for file in entries if isinstance(file, RepoFile)], _storage(repo_id)
    sizes = {file.path: file.size for file in files}
    blobs = {file.path: Blob(storage, file.lfs.sha256, file.size) for file in files if file.lfs}
    return Source(repo_id, storage / "snapshots" / commit, sizes, revision, None, token, blobs)


def _branch_commits(repo_id: str, token: str | None) -> dict[str, str]:
    refs = _in_time(lambda: HfApi(token=token).list_repo_refs(repo_id))
    return {branch.name: branch.target_commit for branch in refs.branches}


def _header(source: Source, name: str) -> dict[str, StoredTensor]:
    if source.missing([name]):
        ask = HfApi(token=source.token).parse_safetensors_file_metadata
        found = ask(source.name, name, revision=source.folder.name, timeout=LISTING_SECONDS)
        entries = {key: vars(tensor) for key, tensor in found.tensors.items()}
    else:
        with (source.folder / name).open("rb") as file:
            entries = read_header(file)
        entries.pop("__metadata__", None)
    return {
        key: StoredTensor(e["dtype"], e["shape"], e["data_offsets"][1] - e["data_offsets"][0])
        for key, e in entries.items()
    }


def _in_time(ask: Callable[[], T]) -> T:
    """On a thread that can be left behind, because the client has no timeout for a listing."""
    answer = Future[T]()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # a pool's would hold up the exit
    return answer.result(LISTING_SECONDS)


def _storage(repo_id: str) -> Path:
    folder = repo_folder_name(repo_id=repo_id, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / folder


def _downloaded(repo_id: str) -> dict[str, Path]:
    """The folder of each revision that the cache has a name for."""
    refs, snapshots = _storage(repo_id) / "refs", _storage(repo_id) / "snapshots"
    named = {name: snapshots / (refs / name).read_text().strip() for name in _sizes_in(refs)}
    return {name: folder for name, folder in named.items() if folder.is_dir()}


def _sizes_in(folder: Path) -> dict[str, int]:
    """Two folders down at most, since a mistyped path may be a whole disk."""
    found = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    return {f.relative_to(folder).as_posix(): f.stat().st_size for f in found if f.is_file()}


def _bar_reporting_to(report: Callable[[float], None]) -> "type[tqdm[Any]]":
    """A silent progress bar class, all of whose instances add up to one count of bytes."""
    lock, done = threading.Lock(), {"written": 0.0, "received": 0.0}

    def add(kind: str, count: float | None) -> None:
        with lock:
            done[kind] += count or 0
            report(max(done.values()))

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or tqdm would start a thread for each class, and never end it

        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)

        def update(self, n: float | None = 1) -> None:
            add("written", n)

        def update_transfer(self, n: float | None = 1) -> None:
            """Xet writes in bursts. With this method present it also reports bytes received."""
            add("received", n)

        def set_postfix_str(self, s: str = "", refresh: bool = True) -> None:
            pass

        set_transfer_postfix_str = set_postfix_str

    return Bar


@contextlib.contextmanager
def _explained(
    repo_id: str, revision: str | None = None, token: str | None = None
) -> Iterator[None]:
    try:
        yield
    except ColabLLMError:
        raise
    except errors.RevisionNotFoundError as error:
        known = ""
        with contextlib.suppress(Exception):
            known = f": its branches are {', '.join(sorted(_branch_commits(repo_id, token)))}"
        raise ModelError(
            f"{repo_id} has no revision {revision}. Check --revision{known}."
        ) from error
    except errors.HFValidationError as error:
        raise ModelError(
            "The model is neither a folder nor a Hub id. An id looks like Qwen/Qwen3-8B-AWQ."
        ) from error
    except Exception as error:  # the client's transports and Xet each have their own
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        raise DownloadError(f"{repo_id} {_advice(repo_id, wrapped or error)}") from error


def _is_disk_full(error: BaseException) -> bool:
    return os.strerror(errno.ENOSPC) in str(error)  # Xet's error has the words, and no number


def _advice(repo_id: str, error: BaseException) -> str:
    """Never the error's own words, which may hold a signed URL."""
    token = "set HF_TOKEN, in the environment or the notebook's secrets"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms at https://huggingface.co/{repo_id} and {token}."
    if status in (401, 403, 404):
        return f"was not found on the Hub. Check the name; if it is private, {token}."
    if status == 429:
        return f"was refused for too many requests (HTTP 429). Wait a minute, or {token}."
    if _is_disk_full(error):
        return "filled the disk. Free some, or set HF_HOME to a larger disk."
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"cannot be saved in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder of your own."
    cause = f"HTTP {status}" if status else type(error).__name__
    return f"could not be downloaded ({cause}). Try again: finished files are kept."
