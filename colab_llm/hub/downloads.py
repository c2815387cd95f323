"""Downloads a listed model's files into the Hub's cache. Each function blocks."""

import shutil
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub import constants, hf_hub_download, hf_hub_url
from tqdm import tqdm

from colab_llm.errors import ModelError
from colab_llm.hub.failures import explained, is_disk_full
from colab_llm.hub.listing import Source, cached_revisions, repo_cache

STALL_SECONDS = 30.0


def fetch(source: Source, names: Collection[str]) -> None:
    """Download small files, side by side."""
    with explained(source.name, source.token), ThreadPoolExecutor(8) as pool:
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

    with explained(source.name, source.token):
        for name in source.missing(names):
            advance(0)  # the client's first word may be long in coming
            try:
                _get_large(source, name, advance)
            except Exception as error:
                if is_disk_full(error) and name in source.blobs:
                    source.blobs[name].discard()
                raise
            before += source.sizes[name]
        ref = repo_cache(source.name) / "refs" / source.revision
        if cached_revisions(source.name).get(source.revision) != source.folder:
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
