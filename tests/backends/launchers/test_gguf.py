"""Choosing a GGUF file, and getting llama-server, from stand-ins for its makers' servers."""

import asyncio
import hashlib
import io
import json
import platform
import tarfile
import threading
from pathlib import Path

import pytest

from colab_llm.backends.launchers import llama_build
from colab_llm.backends.launchers.llama import LlamaLauncher, share_cache
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.errors import ColabLLMError, EngineError, ModelError
from colab_llm.hub import gguf, listing
from colab_llm.settings import Settings
from tests.backends.launchers import tiny_gguf
from tests.backends.launchers.test_launchers import script
from tests.tunnels.conftest import Site

GB = 10**9
REPO = {
    "README.md": 1,
    "mmproj-m-Q8_0.gguf": GB // 2,
    "m.imatrix.gguf": 1,
    "m-Q2_K.gguf": 3 * GB,
    "m-Q4_K_M.gguf": 5 * GB,
    "Q8_0/m-Q8_0-00001-of-00002.gguf": 5 * GB,
    "Q8_0/m-Q8_0-00002-of-00002.gguf": 4 * GB,
    "m-BF16.gguf": 16 * GB,
}


@pytest.mark.parametrize(
    ("name", "memory", "first"),
    [
        (None, 80 * GB, "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (None, 8 * GB, "m-Q4_K_M.gguf"),
        (None, 1 * GB, "m-Q2_K.gguf"),
        ("q4_k_m", 0, "m-Q4_K_M.gguf"),
        ("m-bf16.GGUF", 0, "m-BF16.gguf"),
        ("m-Q8_0-00002-of-00002.gguf", 0, "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_the_file_is_the_one_named_or_the_best_that_fits(name, memory, first):
    assert gguf.choose(REPO, name, memory).files[0] == first


def test_a_missing_part_is_reported():
    with pytest.raises(ModelError, match="1 of the 2 parts"):
        gguf.choose({"m-00001-of-00002.gguf": 1}, None, GB)


def test_a_header_is_read_and_a_cut_one_is_refused(tmp_path):
    file = tiny_gguf.write(tmp_path / "m.gguf")
    # One layer, one head of 64, keys and values, two bytes each.
    assert gguf.read_header(file) == gguf.Header(tiny_gguf.CONTEXT, 64 * 2 * 2, True)
    start = file.read_bytes()[:3000]
    for length in range(0, 3000, 97):
        file.write_bytes(start[:length])
        with pytest.raises(ModelError, match="Download it again"):
            gguf.read_header(file)


def test_slots_are_given_up_before_the_context_falls_below_4096():
    assert share_cache(90_000, 32768, None) == (9, 9984)
    assert share_cache(17_000, 32768, None) == (4, 4096)
    assert share_cache(90_000, 32768, 32768) == (2, 32768)


@pytest.mark.parametrize(
    ("devices", "note"),
    [
        ("  BLAS: OpenBLAS (0 MiB, 0 MiB free)", True),
        ("  CUDA0: T4 (15095 MiB, 14992 MiB free)", False),
    ],
)
def test_a_cpu_only_build_on_a_gpu_machine_is_announced(tmp_path, monkeypatch, devices, note):
    script(tmp_path / "nvidia-smi", "echo 'GPU 0: Tesla T4'")
    lister = f"[ $1 = --list-devices ] && echo 'Available devices:\n{devices}' && exit"
    script(tmp_path / "llama-server", f'{lister}; echo "error: $*"')
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    tiny_gguf.write(tmp_path / "m.gguf")
    settings = Settings.parse(gpu_layers=7, compress_pos_emb=2)
    launcher, fleet = (
        LlamaLauncher(settings, listing.locate(str(tmp_path), None), None),
        Fleet(settings),
    )
    with pytest.raises(EngineError, match=r"--ctx-size 9216 .* --gpu-layers 7 .* --rope-scale 2"):
        asyncio.run(launcher.run(fleet))
    assert any("CPU-only build" in each for each in fleet.facts.notes.values()) == note


def archive(files, link=None):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name in files:
            member = tarfile.TarInfo(f"llama-b1/{name}")
            member.size, member.mode = len(name), 0o755
            tar.addfile(member, io.BytesIO(name.encode()))
        if link:
            member = tarfile.TarInfo("llama-b1/libllama.so")
            member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member)
    return content.getvalue()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A release, named as llama.cpp's release.yml names it."""
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(llama_build, "RELEASES", site.url)
        monkeypatch.setattr(llama_build, "RELEASE_API", f"{site.url}/tags")
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "machine", lambda: "x86_64")
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))
        files = {
            "llama-b1-bin-ubuntu-x64.tar.gz": archive(["llama-server", "lib.1"], link="lib.1"),
            "llama-b1-bin-ubuntu-cuda-12.8-x64.tar.gz": archive(["llama-server"]),
            "cudart-llama-b1-bin-ubuntu-cuda-12.8-x64.tar.gz": archive(["libcudart.so.12"]),
        }
        assets = [
            {
                "name": name,
                "browser_download_url": f"{site.url}/download/b1/{name}",
                "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
            }
            for name, content in files.items()
        ]
        site.pages = {f"/download/b1/{name}": content for name, content in files.items()}
        site.pages["/latest/download/nightly-tag.txt"] = b"b1\n"
        site.pages["/tags/b1"] = json.dumps({"assets": assets}).encode()
        yield site
        site.shutdown()


def find(has_gpu=False):
    return asyncio.run(llama_build.find_llama_server(None, has_gpu))


def test_the_makers_build_is_fetched_once_with_its_libraries(site, monkeypatch):
    cpu, cuda = find(), find(has_gpu=True)
    assert cpu.notes == cuda.notes == ()
    assert Path(cpu.path).with_name("libllama.so").read_text() == "lib.1"
    assert Path(cuda.path).with_name("libcudart.so.12").exists()
    site.pages.clear()
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.35"))
    assert find(has_gpu=True) == cpu  # the CUDA build would not load


def test_a_build_that_cannot_be_checked_says_so_every_time(site):
    site.pages["/tags/b1"] = 403
    assert "could not be checked" in find().notes[0]
    assert "could not be checked" in find().notes[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"/latest/download/nightly-tag.txt": 404}, "HTTP 404"),
        ({"/download/b1/llama-b1-bin-ubuntu-x64.tar.gz": b"altered"}, "does not match"),
        (
            {
                "/tags/b1": 403,
                "/download/b1/llama-b1-bin-ubuntu-x64.tar.gz": archive(["llama-server"], "../x"),
            },
            "not an archive",
        ),
    ],
)
def test_a_bad_download_keeps_nothing_and_says_how_to_install(site, tmp_path, changes, words):
    site.pages |= changes
    with pytest.raises(ColabLLMError, match=f"{words}.*conda install -c conda-forge llama.cpp"):
        find()
    assert not list(tmp_path.glob("colab_llm/*"))
