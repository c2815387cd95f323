"""The real Hub client against a stand-in Hub."""

import errno
import os
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from colab_llm.errors import ModelError
from colab_llm.hub.downloads import download, fetch
from colab_llm.hub.listing import locate
from tests.hub.stand_in_hub import STALE_TOKEN, in_place_of_the_hub
from tests.local_engine import expected, job, run, start, tokens


@pytest.fixture
def hub(tiny, tmp_path):
    with in_place_of_the_hub(tmp_path, tiny) as hub:
        yield hub


def test_only_the_needed_files_come_and_only_once(hub):
    hub.files |= dict.fromkeys(["pytorch_model.bin", "README.md", "vocab.json", "run.py"], b"x")
    hub.branch = "4.0bpw"
    for _ in range(2):
        start("https://huggingface.co/team/model/tree/4.0bpw")
    assert sorted(name for name, _ in hub.downloads) == [
        *("chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"),
        *("quantize_config.json", "tokenizer.json", "tokenizer_config.json"),
    ]


def test_a_cut_download_goes_on_from_where_it_was(hub, tiny):
    hub.cut_once_at = 200_000
    engine, want = start("team/model")[0], expected(tiny)
    assert hub.downloads[-2:] == [("model.safetensors", 0), ("model.safetensors", 200_000)]
    assert tokens(*run(engine, job(0, want["prompt_ids"]))) == want["greedy_ids"]


def weights_of(source):
    download(source, ["model.safetensors"], lambda _: None)
    return (source.folder / "model.safetensors").read_bytes()


def leave_free(monkeypatch, size):
    disk = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=size))
    monkeypatch.setattr("colab_llm.hub.downloads.shutil", disk)


def interrupt_half_way():
    def report(done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(locate("team/model", None), ["model.safetensors"], report)


def test_an_interrupted_download_goes_on_in_the_next_run(hub, monkeypatch, tmp_path):
    hub.token, whole, progress = "hf_right", hub.files["model.safetensors"], []
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    interrupt_half_way()
    leave_free(monkeypatch, 0.6 * len(whole))
    download(source := locate("team/model", None), ["model.safetensors"], progress.append)
    assert (source.folder / "model.safetensors").read_bytes() == whole
    assert [first / len(whole) for _, first in hub.downloads] == pytest.approx([0, 0.5], abs=0.01)
    assert progress[0] == 0 and progress[1] > 0.49 and progress[-1] == 1
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize("size", [0, 5000, 10**6])
def test_a_part_that_is_not_the_files_start_is_dropped(hub, tmp_path, size):
    interrupt_half_way()
    [part] = tmp_path.rglob("*.incomplete")
    part.write_bytes(bytes(size))
    assert weights_of(locate("team/model", None)) == hub.files["model.safetensors"]
    assert not list(tmp_path.rglob("*.incomplete"))


def test_downloads_leave_no_progress_thread_behind(hub):
    before = set(threading.enumerate())
    weights_of(locate("team/model", None))
    assert "tqdm_monitor" not in [thread.name for thread in set(threading.enumerate()) - before]


def test_a_stalled_download_goes_on_and_one_that_stays_so_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    hub.may_finish.clear()
    with pytest.raises(ModelError, match=r"could not be downloaded \(ReadTimeout\)"):
        weights_of(locate("team/model", None))
    hub.may_finish.set()
    hub.stall_once = True
    hub.files["model.safetensors"] += b" another upload"
    assert weights_of(locate("team/model", None)) == hub.files["model.safetensors"]
    assert hub.downloads[-1][1] > 0


def test_plain_http_takes_over_from_a_stalled_xet(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("colab_llm.hub.downloads.STALL_SECONDS", 0.5)
    hub.has_stalled_xet = True
    assert weights_of(locate("team/model", None)) == hub.files["model.safetensors"]
    assert ("model.safetensors", 0) in hub.downloads and constants.HF_HUB_DISABLE_XET


def test_a_disk_that_fills_in_mid_download_is_named_and_keeps_no_part(hub, monkeypatch, tmp_path):
    def fill(_, file, tqdm_class, **__):
        tqdm_class().update(file.write(b"part"))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_download, "http_get", fill)
    with pytest.raises(ModelError, match=r"filled the disk.*HF_HOME"):
        weights_of(locate("team/model", None))
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_downloaded_model_starts_with_the_hub_away(hub):
    start("team/model")
    hub.go_away()
    assert start("team/model")[1].context == 512
    with pytest.raises(ModelError, match=r"could not be downloaded.*Try again"):
        start("team/other")


def test_a_silent_hub_is_given_up_on_even_with_the_small_files_cached(hub, monkeypatch):
    fetch(locate("team/model", None), ["config.json"])
    monkeypatch.setattr("colab_llm.hub.listing.LISTING_SECONDS", 0.2)
    hub.may_list.clear()
    with pytest.raises(ModelError, match=r"could not be downloaded \(TimeoutError\)"):
        start("team/model")


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.token = "hf_right"
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        start("team/model")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert start("team/model")[1].context == 512


@pytest.mark.parametrize(
    ("repo_id", "revision", "message"),
    [
        ("team/missing", None, "not found on the Hub. Check the name"),
        ("team/model", "v2", "no revision v2.*its branches are main"),
        ("my model", None, "neither a folder nor a Hub id"),
    ],
)
def test_a_missing_model_is_explained(hub, repo_id, revision, message):
    with pytest.raises(ModelError, match=message):
        start(repo_id, revision=revision)


@pytest.mark.parametrize(("status", "message"), [(429, "too many requests"), (503, "HTTP 503")])
def test_a_hub_in_trouble_is_explained_at_any_stage(hub, status, message):
    source, hub.status = locate("team/model", None), status
    with pytest.raises(ModelError, match=message):
        locate("team/model", None)
    with pytest.raises(ModelError, match=message):
        download(source, ["model.safetensors"], print)


def test_a_token_that_is_passed_opens_a_gated_repos_subfolders(hub):
    hub.token, hub.files["Q4/part.gguf"], progress = "hf_right", b"x" * 5000, []
    source = locate("team/model", None, "hf_right")
    download(source, ["Q4/part.gguf"], progress.append)
    assert (source.folder / "Q4/part.gguf").read_bytes() == b"x" * 5000
    assert progress == sorted(progress) and progress[0] < progress[-1] == 1
    assert "hf_right" not in repr(source)


def test_a_disk_too_small_is_refused_before_the_weights_come(hub, monkeypatch):
    leave_free(monkeypatch, 100_000)
    with pytest.raises(ModelError, match=r"of disk.*HF_HOME"):
        start("team/model")
    assert "model.safetensors" not in dict(hub.downloads)


def test_the_branch_of_an_earlier_run_is_found_with_the_hub_away(hub, tiny):
    hub.other_branches, hub.files = {"4.0bpw": hub.files}, {"measurement.json": b"{}"}
    start("team/model")
    hub.go_away()
    engine, want = start("team/model")[0], expected(tiny)
    assert tokens(*run(engine, job(0, want["prompt_ids"]))) == want["greedy_ids"]


def test_a_newer_commit_that_was_only_listed_does_not_hide_the_downloaded_one(hub):
    start("team/model")
    hub.branch, hub.other_branches = "old", {"main": hub.files}
    fetch(locate("team/model", None), ["config.json"])
    hub.go_away()
    assert start("team/model")[1].context == 512


def test_a_public_model_comes_in_spite_of_a_stale_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", STALE_TOKEN)
    assert weights_of(locate("team/model", None)) == hub.files["model.safetensors"]


@pytest.mark.parametrize("repo_id", ["team/model", "team/private"])
def test_a_stale_token_is_named_where_a_token_is_needed(hub, repo_id):
    hub.token = "hf_right"
    with pytest.raises(ModelError, match=r"token, which has expired.*HF_TOKEN") as refusal:
        weights_of(locate(repo_id, None, STALE_TOKEN))
    assert STALE_TOKEN not in str(refusal.value)


def test_a_gated_repo_that_hides_its_hashes_is_said_to_be_gated(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.token, hub.files["m.gguf"] = "hf_right", b"x"
    with pytest.raises(ModelError, match=r"is gated\. Accept its terms"):
        download(locate("team/model", None), ["m.gguf"], print)


@pytest.mark.parametrize("status", [None, 503])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("runs/my-modle", "runs/my-model"), ("./runs/My-Model", "runs/my-model"), ("runss", "runs")],
)
def test_a_mistyped_folder_is_said_to_be_no_folder(
    hub, monkeypatch, tmp_path, status, typed, meant
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/my-model").mkdir(parents=True)
    hub.status = status
    with pytest.raises(ModelError, match=f"is not a folder. Did you mean {meant}"):
        locate(typed, None)
