"""The GPU's way of starting, on the simulated T4, and the step down after each fault."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from colab_llm import serve
from colab_llm.errors import EngineError, SettingsError
from tests.clients import assert_gives_expected, wait_for
from tests.conftest import CHECKPOINTS
from tests.faults import engine_process
from tests.hub.stand_in_hub import Hub
from tests.model.tiny_models import FAMILIES, prompts, random_model


def test_with_no_fault_the_fastest_level_serves(t4_engines):
    t4_engines()
    folder = CHECKPOINTS / "awq-gemm-qwen3"
    with serve(folder, port=0, max_seq_len=64, cache_tokens=64, quiet=True) as server:
        [note] = server.state.status.notes
        assert server.state.status.path == "graphs" and note.startswith("The plan for")
        assert_gives_expected(server.url, server.api_key, folder, tolerance=0.05)


@pytest.mark.once
@pytest.mark.parametrize(
    ("family", "level", "note"),
    [
        ("starcoder2", "graphs", "unfused"),
        ("qwen3_next", "eager", "without CUDA graphs"),
    ],
)
def test_each_path_starts_on_a_gpu_and_says_what_it_lacks(
    t4_engines, tiny, tmp_path, family, level, note
):
    t4_engines()
    model = random_model(family, vocab_size=320, **FAMILIES[family][1])
    model.save_pretrained(tmp_path)
    for file in tiny.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    [prompt] = prompts(30)
    with serve(tmp_path, port=0, max_seq_len=64, quiet=True) as server:
        assert server.state.status.path == level and note in " ".join(server.state.status.notes)
        ask = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        reply = httpx.post(
            f"{server.url}/v1/completions",
            json=ask,
            headers={"x-api-key": server.api_key},
            timeout=60,
        )
    best = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
        [best], abs=0.05
    )


@pytest.mark.parametrize(
    ("injected", "level", "cause"),
    [
        ("stale graph", "eager", "a graph replay gave a wrong result"),
        pytest.param("deadly weights", "dequantize", "the weights failed", marks=pytest.mark.once),
        ("no compiler", "torch", "Failed to find C compiler"),
    ],
)
def test_a_fault_at_load_steps_down_and_says_why(t4_engines, capsys, injected, level, cause):
    t4_engines(injected)
    folder = CHECKPOINTS / "gptq-4bit-g32-actorder-asym"
    with serve(folder, port=0) as server:
        assert httpx.get(f"{server.url}/health").json()["path"] == level
        assert_gives_expected(server.url, server.api_key, folder, tolerance=0.05)
    banner = capsys.readouterr().out
    assert f"Kernels:    {level}" in banner and cause in banner


def test_a_kernel_that_dies_during_the_download_steps_down_too(
    t4_engines, tiny, tmp_path, monkeypatch
):
    t4_engines("deadly attention")
    hub, log = Hub(tiny), tmp_path / "log"
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    hub.may_finish.clear()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(serve, "team/model", port=0, log_file=log, quiet=True)
        try:
            wait_for(lambda: starting.done() or (log.exists() and "stopped" in log.read_text()))
        finally:
            hub.may_finish.set()
        with starting.result() as server:
            assert server.state.status.path == "dequantize"
            assert "attention kernel failed (segmentation" in " ".join(server.state.status.notes)
            assert_gives_expected(server.url, server.api_key, tiny, tolerance=0.05)
    hub.go_away()


def test_a_forced_level_that_fails_is_an_error(t4_engines, tiny):
    t4_engines("wrong matmul")
    with pytest.raises(EngineError, match=r"--kernels eager.*matmul gave a wrong result"):
        serve(tiny, port=0, kernels="eager", quiet=True)


def test_a_level_that_the_device_lacks_is_refused(tiny):
    with pytest.raises(SettingsError, match="need a GPU"):
        serve(tiny, port=0, device="cpu", kernels="graphs", quiet=True)


def test_a_killed_engine_fails_its_requests_and_comes_back_each_time(smol_gptq):
    with serve(smol_gptq, port=0, device="cpu", quiet=True) as server:
        http = httpx.Client(base_url=server.url, headers={"x-api-key": server.api_key}, timeout=60)
        ask = {"prompt": "1, 2, 3,", "max_tokens": 4000, "temperature": 0, "stream": True}
        with http.stream("POST", "/v1/completions", json=ask) as stream:
            lines = stream.iter_lines()
            next(lines)
            engine_process().kill()
            rest = "".join(lines)
        assert "Send the request again" in rest and "[DONE]" not in rest
        assert http.get("/health").status_code == 503
        wait_for(lambda: http.get("/health").status_code == 200)
        assert (
            " 4"
            in http.post("/v1/completions", json={**ask, "max_tokens": 2, "stream": False}).text
        )
        engine_process().kill()
        reason = wait_for(lambda: http.get("/health").json().get("reason"))
        assert "want of RAM" in reason and "after 2 s" in reason
