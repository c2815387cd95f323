import asyncio
import hashlib
import json
import platform
import shutil
import sysconfig
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from colab_llm.errors import ProgramError
from colab_llm.processes import download
from colab_llm.tunnels import programs
from tests.tunnels.stand_ins import install_cloudflared, install_ngrok, runs


@pytest.fixture(autouse=True)
def linux(monkeypatch):
    be(monkeypatch, "Linux", "x86_64")


@pytest.fixture
def release(tmp_path):
    return install_cloudflared(tmp_path / "release")


def be(monkeypatch, system, machine):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)


def publish(site, content, name="cloudflared-linux-amd64"):
    """A release as GitHub serves it: listed by the API, and behind redirects."""
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    assets = [
        {"name": f"{name}.deb", "browser_download_url": f"{site.url}/deb", "digest": "sha256:"},
        {"name": name, "browser_download_url": f"{site.url}/v1/{name}", "digest": digest},
    ]
    site.pages |= {f"/latest/{name}": "/blob", f"/v1/{name}": "/blob", "/blob": content}
    site.pages["/api"] = json.dumps({"tag_name": "v1", "assets": assets}).encode()


def archive(program, kind):
    return Path(shutil.make_archive(program, kind, program.parent, program.name)).read_bytes()


def find_cloudflared(chosen=None):
    return asyncio.run(programs.find_cloudflared(chosen))


def test_the_option_comes_before_path_and_path_before_a_download(
    site, on_path, release, monkeypatch
):
    installed = install_cloudflared(on_path)
    assert find_cloudflared().path == str(installed)
    monkeypatch.chdir(release.parent)
    assert find_cloudflared(Path("./cloudflared")).path == str(release)
    assert site.asked == []


def test_an_option_that_names_no_program_is_refused_and_not_replaced(start, on_path, tmp_path):
    installed = install_cloudflared(on_path)
    (note,) = start(cloudflared=tmp_path / "absent").reaches("failed").notes
    assert f"--cloudflared names {tmp_path / 'absent'}" in note
    assert runs(installed) == []


def test_a_download_is_checked_kept_private_run_and_reused(start, site, cache, release):
    publish(site, release.read_bytes())
    status = start().reaches("open")
    assert status.url == runs(release)[0].public_url
    assert "checked" not in repr(status)
    (saved,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, saved.stat().st_mode & 0o777) == (0o700, 0o755)
    assert find_cloudflared() == programs.Executable(str(saved))
    assert site.asked == ["/api", "/v1/cloudflared-linux-amd64", "/blob"]


def test_a_download_that_fails_its_check_is_never_kept_run_or_retried(start, site, cache, release):
    publish(site, release.read_bytes())
    site.pages["/blob"] += b"# altered\n"
    running = start()
    assert running.ends_by_itself()
    assert "does not match" in running.reaches("failed").notes[0]
    assert runs(release) == []
    assert not cache.exists()


def test_when_the_api_refuses_the_tunnel_opens_and_every_run_says_so(start, site, release):
    publish(site, release.read_bytes())
    site.pages["/api"] = 403
    assert "could not be checked" in start().reaches("open").notes[0]
    assert "could not be checked" in find_cloudflared().notes[0]
    assert site.asked.count("/blob") == 1


@pytest.mark.parametrize(
    "answer",
    [
        b"<html>",
        b'{"assets":[{"name":"cloudflared-linux-amd64","browser_download_url":"","digest":null}]}',
    ],
)
def test_an_answer_with_no_digest_counts_as_a_refusal(site, answer):
    publish(site, b"program")
    site.pages["/api"] = answer
    assert "could not be checked" in find_cloudflared().notes[0]


@pytest.mark.parametrize(
    ("system", "machine", "name"),
    [
        ("Linux", "aarch64", "cloudflared-linux-arm64"),
        ("Darwin", "arm64", "cloudflared-darwin-arm64.tgz"),
    ],
)
def test_other_machines_get_their_own_build(site, release, monkeypatch, system, machine, name):
    be(monkeypatch, system, machine)
    publish(site, archive(release, "gztar") if system == "Darwin" else release.read_bytes(), name)
    assert Path(find_cloudflared().path).read_bytes() == release.read_bytes()


def test_a_machine_with_no_build_is_told_to_install_one(monkeypatch):
    be(monkeypatch, "Linux", "riscv64")
    with pytest.raises(ProgramError, match=r"riscv64\. Install cloudflared on PATH"):
        find_cloudflared()


def test_a_download_that_is_cut_short_leaves_nothing(site, cache):
    site.pages["/latest/cloudflared-linux-amd64"] = lambda page: page.wfile.write(
        b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nhalf"
    )
    with pytest.raises(ProgramError, match=r"Could not download .* internet access"):
        find_cloudflared()
    assert not cache.exists()


def test_a_stalled_download_neither_blocks_the_loop_nor_delays_a_stop(
    start, site, cache, monkeypatch
):
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 3600)
    stalled = threading.Event()

    def stall(page):
        page.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
        stalled.set()
        page.rfile.read()

    site.pages["/latest/cloudflared-linux-amd64"] = stall
    running = start()
    assert stalled.wait(120)
    running.stop()
    assert not cache.exists()


def test_a_cache_that_cannot_be_written_names_the_variable_to_set(site, cache):
    publish(site, b"program")
    cache.parent.write_text("a file in the way")
    with pytest.raises(ProgramError, match="XDG_CACHE_HOME"):
        find_cloudflared()


def test_a_redirect_away_from_tls_is_refused(site, monkeypatch):
    def answer(request):
        if request.url.scheme == "https":
            return httpx.Response(302, headers={"Location": site.url})
        return httpx.Response(200, content=b"program")

    client = partial(httpx.AsyncClient, transport=httpx.MockTransport(answer))
    monkeypatch.setattr(download, "httpx", SimpleNamespace(**vars(httpx) | {"AsyncClient": client}))
    with pytest.raises(ProgramError, match="away from TLS"):
        asyncio.run(download.fetch(site.url.replace("http", "https")))


def test_pyngroks_launcher_on_path_is_passed_over(tmp_path, on_path, monkeypatch):
    launchers = tmp_path / "venv"
    launchers.mkdir()
    shutil.copy(Path(sysconfig.get_path("scripts"), "ngrok"), launchers)
    monkeypatch.setenv("PATH", f"{launchers}:{on_path}")
    real = install_ngrok(on_path)
    assert asyncio.run(programs.find_ngrok()).path == str(real)


def test_an_ngrok_that_pyngrok_installed_is_reused(tmp_path):
    installed = install_ngrok(tmp_path / "pyngrok")
    assert asyncio.run(programs.find_ngrok()).path == str(installed)


@pytest.mark.parametrize(("kind", "ending"), [("gztar", "tgz"), ("zip", "zip")])
def test_ngrok_is_otherwise_downloaded_once(site, tmp_path, monkeypatch, kind, ending):
    monkeypatch.setattr(programs, "get_ngrok_cdn_url", lambda _: f"{site.url}/ngrok-v3.{ending}")
    agent = install_ngrok(tmp_path / "release")
    site.pages[f"/ngrok-v3.{ending}"] = archive(agent, kind)
    first, second = (asyncio.run(programs.find_ngrok()) for _ in range(2))
    assert Path(first.path).read_bytes() == agent.read_bytes()
    assert "no checksum" in first.notes[0]
    assert (second, len(site.asked)) == (first, 1)


def test_a_download_that_is_no_archive_is_reported(site):
    site.pages["/ngrok-v3.tgz"] = b"<html>"
    with pytest.raises(ProgramError, match="not an archive of ngrok"):
        asyncio.run(programs.find_ngrok())
