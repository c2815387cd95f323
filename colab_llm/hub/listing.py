"""Finds a model in a folder or on the Hugging Face Hub, and lists its files and tensors.

Nothing here imports torch. Every function blocks, and raises only ModelError.
"""

import contextlib
import difflib
import re
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from huggingface_hub import HfApi, RepoFile, constants, errors
from huggingface_hub.file_download import repo_folder_name

from colab_llm.errors import ModelError
from colab_llm.hub.failures import DownloadError, HubToken, explained, is_token_refused
from colab_llm.hub.resume import Blob
from colab_llm.model.files import read_header, refuse_broken_links

LISTING_SECONDS = 20
T = TypeVar("T")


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
    token: HubToken = field(default=None, repr=False)
    blobs: Mapping[str, Blob] = field(default_factory=dict)  # of the large files

    def missing(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]


def locate(repo_id: str, revision: str | None, token: HubToken = None) -> Source:
    """List a folder or a repo, downloading nothing. With no `token`, the client finds its own."""
    if (folder := Path(repo_id).expanduser()).is_dir():
        if revision:
            raise ModelError(f"{repo_id} is a folder, which has no revisions. Drop --revision.")
        try:
            refuse_broken_links(folder)
            return Source(folder.resolve().name, folder, _sizes_in(folder))
        except OSError as error:
            raise ModelError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if repo_id.startswith(("/", ".", "~")) or repo_id.strip("/").count("/") > 1 or folder.exists():
        raise _no_folder(repo_id, "Give a model's folder, or a Hub id such as Qwen/Qwen3-8B-AWQ.")
    repo_id, branch = repo_id.rstrip("/"), revision or "main"
    try:
        with explained(repo_id, token):
            try:
                return _list_revision(repo_id, branch, token)
            except errors.HfHubHTTPError as error:
                if not is_token_refused(error, token):
                    raise
        with explained(repo_id, token=False):  # a public model needs none
            return _list_revision(repo_id, branch, token=False)
    except DownloadError as outage:
        cached = cached_revisions(repo_id)
        if branch in cached:
            return Source(repo_id, cached[branch], _sizes_in(cached[branch]), branch, outage)
        if cached and branch == "main":  # it may be one of those that keep weights on branches
            return Source(repo_id, repo_cache(repo_id), {}, branch, outage)
        if _similar_folder(folder) or ("/" in repo_id and folder.parent.is_dir()):
            raise _no_folder(repo_id, f"As a Hub id, {outage}") from outage
        raise


def _no_folder(typed: str, advice: str) -> ModelError:
    similar = _similar_folder(Path(typed).expanduser())
    hint = f"Did you mean {similar}? " if similar else ""
    return ModelError(f"{typed} is not a folder. {hint}{advice}")


def _similar_folder(path: Path) -> Path | None:
    with contextlib.suppress(OSError):
        folders = {each.name.lower(): each for each in path.parent.iterdir() if each.is_dir()}
        for name in difflib.get_close_matches(path.name.lower(), folders, n=1, cutoff=0.8):
            return folders[name]
    return None


def _list_revision(repo_id: str, revision: str, token: HubToken) -> Source:
    try:
        commit = _in_time(lambda: HfApi(token=token).model_info(repo_id, revision=revision).sha)
    except errors.RevisionNotFoundError as error:
        known = ""
        with contextlib.suppress(Exception):
            known = f": its branches are {', '.join(sorted(_branch_commits(repo_id, token)))}"
        raise ModelError(
            f"{repo_id} has no revision {revision}. Check --revision{known}."
        ) from error
    return _in_time(lambda: _listed(repo_id, revision, str(commit), token))


def other_branches(source: Source) -> list[Source]:
    """With the Hub out of reach, those that have been downloaded."""
    if source.revision is None:
        return []
    if source.outage:
        return [
            replace(source, folder=folder, sizes=_sizes_in(folder), revision=name)
            for name, folder in cached_revisions(source.name).items()
            if name != source.revision
        ]

    def listed(name: str, commit: str) -> Source:
        return _in_time(lambda: _listed(source.name, name, commit, source.token))

    with explained(source.name, source.token), ThreadPoolExecutor(8) as pool:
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


def _listed(repo_id: str, revision: str, commit: str, token: HubToken) -> Source:
    entries = HfApi(token=token).list_repo_tree(repo_id, revision=commit, recursive=True)
    files, storage = [file for file in entries if isinstance(file, RepoFile)], repo_cache(repo_id)
    sizes = {file.path: file.size for file in files}
    blobs = {
        file.path: Blob(storage, file.lfs.sha256, file.size)
        for file in files
        # A gated repo's hashes are asterisks for whoever has no access.
        if file.lfs and re.fullmatch(r"[0-9a-f]{64}", file.lfs.sha256)
    }
    return Source(repo_id, storage / "snapshots" / commit, sizes, revision, None, token, blobs)


def _branch_commits(repo_id: str, token: HubToken) -> dict[str, str]:
    refs = _in_time(lambda: HfApi(token=token).list_repo_refs(repo_id))
    return {branch.name: branch.target_commit for branch in refs.branches}


def _header(source: Source, name: str) -> dict[str, StoredTensor]:
    if source.missing([name]):
        ask = HfApi(token=source.token).parse_safetensors_file_metadata
        found = _in_time(lambda: ask(source.name, name, revision=source.folder.name))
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


def repo_cache(repo_id: str) -> Path:
    folder = repo_folder_name(repo_id=repo_id, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / folder


def cached_revisions(repo_id: str) -> dict[str, Path]:
    """The folder of each revision that the cache has a name for."""
    refs, snapshots = repo_cache(repo_id) / "refs", repo_cache(repo_id) / "snapshots"
    named = {name: snapshots / (refs / name).read_text().strip() for name in _sizes_in(refs)}
    return {name: folder for name, folder in named.items() if folder.is_dir()}


def _sizes_in(folder: Path) -> dict[str, int]:
    """Two folders down at most, since a mistyped path may be a whole disk."""
    found = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    return {f.relative_to(folder).as_posix(): f.stat().st_size for f in found if f.is_file()}
