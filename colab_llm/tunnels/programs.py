"""Finds cloudflared and ngrok on this machine, or gets them from their makers."""

import os
import platform
import shutil
from pathlib import Path

from pyngrok.conf import PyngrokConfig
from pyngrok.exception import PyngrokError
from pyngrok.installer import get_ngrok_cdn_url

from colab_llm.processes.download import (
    Asset,
    cache_folder,
    cached,
    install,
    place_for,
    release_assets,
)
from colab_llm.processes.find import Executable, installed, no_build

RELEASE_API = "https://api.github.com/repos/cloudflare/cloudflared/releases/latest"
LATEST_FILES = "https://github.com/cloudflare/cloudflared/releases/latest/download"
_CLOUDFLARED_BUILDS = {
    ("Linux", "x86_64"): "cloudflared-linux-amd64",
    ("Linux", "aarch64"): "cloudflared-linux-arm64",
    ("Darwin", "x86_64"): "cloudflared-darwin-amd64.tgz",
    ("Darwin", "arm64"): "cloudflared-darwin-arm64.tgz",
}


def present_cloudflared(chosen: Path | None) -> Executable | None:
    """The one that would be run, if no download is needed. Raises ProgramError."""
    if found := installed("cloudflared", chosen):
        return found
    build = _CLOUDFLARED_BUILDS.get((platform.system(), platform.machine()))
    return cached("cloudflared", _cloudflared_path(build)) if build else None


async def find_cloudflared(chosen: Path | None) -> Executable:
    while not (program := present_cloudflared(chosen)):
        if not (build := _CLOUDFLARED_BUILDS.get((platform.system(), platform.machine()))):
            raise no_build("cloudflared", "Install cloudflared on PATH yourself.")
        asset = (await release_assets(RELEASE_API)).get(build, Asset(f"{LATEST_FILES}/{build}"))
        await install("cloudflared", asset, place_for(_cloudflared_path(build), [asset]))
    return program


def present_ngrok() -> Executable | None:
    for folder in os.get_exec_path():
        if (found := shutil.which("ngrok", path=folder)) and not _is_pyngrok_launcher(found):
            return Executable(found)
    if found := shutil.which(PyngrokConfig().ngrok_path):
        return Executable(found)
    if (url := _ngrok_url()) and (path := cache_folder() / Path(url).stem).exists():
        return Executable(str(path), ("ngrok was downloaded over TLS, with no checksum to check.",))
    return None


async def find_ngrok() -> Executable:
    while not (program := present_ngrok()):
        if not (url := _ngrok_url()):
            raise no_build("ngrok", "Install ngrok on PATH yourself.")
        await install("ngrok", Asset(url), cache_folder() / Path(url).stem)
    return program


def _cloudflared_path(build: str) -> Path:
    return cache_folder() / build.removesuffix(".tgz")


def _ngrok_url() -> str | None:
    try:
        return get_ngrok_cdn_url("3")
    except PyngrokError:
        return None


def _is_pyngrok_launcher(path: str) -> bool:
    # pyngrok puts a script named ngrok on PATH, which would download the real one out of sight.
    try:
        with Path(path).open("rb") as file:
            return b"from pyngrok.ngrok import main" in file.read(2048)
    except OSError:
        return False
