"""Finds llama-server on this machine, or gets the build that its makers publish."""

import platform
import re
from pathlib import Path

from colab_llm.errors import ProgramError
from colab_llm.processes import download
from colab_llm.processes.download import Asset
from colab_llm.processes.find import Executable, installed, no_build

RELEASES = "https://github.com/ggml-org/llama.cpp/releases"
RELEASE_API = "https://api.github.com/repos/ggml-org/llama.cpp/releases/tags"
NAME = "llama-server"
INSTALL = (
    "Install one with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or "
    "build it (cmake -B build -DGGML_CUDA=ON && cmake --build build -t llama-server), "
    "and put it on PATH or name it with --llama-server."
)
_BUILDS = {
    ("Linux", "x86_64"): "ubuntu-x64",
    ("Linux", "aarch64"): "ubuntu-arm64",
    ("Darwin", "x86_64"): "macos-x64",
    ("Darwin", "arm64"): "macos-arm64",
}
_CUDA_BUILD, _CUDA_GLIBC = "ubuntu-cuda-12.8-x64", (2, 39)  # it is made on Ubuntu 24.04


async def find_llama_server(chosen: Path | None, has_gpu: bool) -> Executable:
    if found := installed(NAME, chosen):
        return found
    if not (build := _BUILDS.get((platform.system(), platform.machine()))):
        raise no_build(NAME, INSTALL)
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    if has_gpu and build == "ubuntu-x64" and glibc >= _CUDA_GLIBC:
        build = _CUDA_BUILD
    folder = download.cache_folder() / f"llama-{build}"
    while not (program := download.cached(NAME, folder)):
        assets = await _latest(build)
        await download.install_folder(NAME, assets, download.place_for(folder, assets), INSTALL)
    return program


async def _latest(build: str) -> list[Asset]:
    """A numbered release has no programs, but names the nightly one that has."""
    url = f"{RELEASES}/latest/download/nightly-tag.txt"
    try:
        tag = (await download.fetch(url)).decode(errors="replace").strip()
        if not re.fullmatch(r"b\d+", tag):
            raise ProgramError("it names no build")
    except ProgramError as error:
        raise ProgramError(f"Could not download {url} ({error}). {INSTALL}") from None
    listed = await download.release_assets(f"{RELEASE_API}/{tag}")
    program = f"llama-{tag}-bin-{build}.tar.gz"
    names = [program, f"cudart-{program}"] if build == _CUDA_BUILD else [program]
    return [listed.get(name, Asset(f"{RELEASES}/download/{tag}/{name}")) for name in names]
