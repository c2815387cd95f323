"""A Hub on loopback that serves `team/model`, speaking the real one's protocol."""

import contextlib
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

COMMIT = "c0ffee" + "0" * 34
STALE_TOKEN = "hf_expired"
LARGE = (".safetensors", ".gguf")


@dataclass(frozen=True)
class Claimed:
    """A file that is listed at `size`, and of which only the start can be had."""

    start: bytes
    size: int


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        found = [file for file in folder.rglob("*") if file.is_file()] if folder else []
        self.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}
        self.branch, self.token = "main", None  # with a token, the repo is gated
        self.other_branches = {}  # the files of each
        self.status = None  # the answer to everything, such as 429
        self.cut_once_at = None
        self.stall_once = False  # near the weights' end
        self.has_stalled_xet = False  # the weights are offered by a Xet store that never answers
        self.gone = threading.Event()
        self.may_finish = threading.Event()  # while it is clear, the weights stall near their end
        self.may_finish.set()
        self.may_list = threading.Event()
        self.may_list.set()
        self.downloads = []  # (file, first byte), but for reads of a header
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def commits(self):
        others = {name: hashlib.sha1(name.encode()).hexdigest() for name in self.other_branches}
        return {self.branch: COMMIT} | others

    def go_away(self):
        for held in (self.gone, self.may_finish, self.may_list):
            held.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""


@contextlib.contextmanager
def in_place_of_the_hub(cache, folder=None):
    """A Hub that this process's client asks, with an empty cache."""
    hub = Hub(folder)
    with pytest.MonkeyPatch.context() as patch:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        patch.setenv("HF_TOKEN", "hf_of_someone_else")
        for module in (file_download, _http):  # other threads of the process need the real sleep
            patch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        try:
            yield hub
        finally:
            hub.go_away()


def _entry(name, content):
    size = content.size if isinstance(content, Claimed) else len(content)
    digest = hashlib.sha256(getattr(content, "start", content)).hexdigest()
    lfs = {"oid": digest, "size": size, "pointerSize": 130} if name.endswith(LARGE) else None
    return {"type": "file", "path": name, "size": size, "oid": "0", "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": length}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def answer(self, content):
        body = json.dumps(content).encode()
        self.reply(200, len(body))
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        if hub.status:
            return self.reply(hub.status)
        if self.headers["Authorization"] == f"Bearer {STALE_TOKEN}":
            return self.reply(401, X_Error_Message="Invalid credentials in Authorization header")
        if path == "/xet/token":
            access = {"X_Xet_Access_Token": "t", "X_Xet_Token_Expiration": 2**32}
            return self.reply(200, X_Xet_Cas_Url=f"{hub.url}/xet", **access)
        if path.startswith("/xet/"):
            hub.downloads.append(("xet", 0))
            return hub.gone.wait()
        if not path.startswith("/team/model/"):
            return self.reply(401, X_Error_Code="RepoNotFound")
        kind, *rest = map(unquote, path.split("/")[3:])
        if kind == "refs":
            rows = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commit}
                for name, commit in hub.commits().items()
            ]
            return self.answer({"branches": rows, "converts": [], "tags": []})
        found = [pair for pair in hub.commits().items() if rest[0] in pair]
        if not found:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        [(branch, commit)] = found
        files = hub.other_branches.get(branch, hub.files)
        if kind == "revision":
            return self.answer({"id": "team/model", "sha": commit})
        if kind == "tree":
            return self.listing(files)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, X_Error_Code="GatedRepo")
        if (name := "/".join(rest[1:])) not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.file(name, files[name], commit)

    do_HEAD = do_GET

    def listing(self, files):
        self.server.may_list.wait()
        entries = [_entry(name, content) for name, content in files.items()]
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            for entry in filter(lambda entry: entry["lfs"], entries):
                entry["lfs"]["oid"] = "*" * 64
        self.answer(entries)

    def file(self, name, content, commit):
        hub, content = self.server, getattr(content, "start", content)
        first, last = re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-"
        ).groups()
        start, etag = int(first), hashlib.sha256(content).hexdigest()
        content = content[start : int(last) + 1 if last else None]
        headers = {"ETag": etag, "X_Repo_Commit": commit}
        if hub.has_stalled_xet and name.endswith(LARGE):
            headers |= {"X_Xet_Hash": etag, "X_Xet_Refresh_Route": f"{hub.url}/xet/token"}
        self.reply(206 if start or last else 200, len(content), **headers)
        if self.command == "HEAD":
            return
        if not last:
            hub.downloads.append((name, start))
        if last or not name.endswith(LARGE):
            self.wfile.write(content)
        elif hub.cut_once_at:
            cut, hub.cut_once_at = hub.cut_once_at, None
            self.wfile.write(content[:cut])
        elif hub.stall_once:
            hub.stall_once = False
            self.wfile.write(content[:-1000])
            hub.gone.wait()
        else:
            self.wfile.write(content[:-1000])
            hub.may_finish.wait()
            self.wfile.write(content[-1000:])
