"""The whole notebook on a real kernel. Starting a server is slow, so each test tells a story."""

import os
import signal

import httpx
import pytest

from colab_llm.notebook.bundle import write_notebook
from tests.clients import assert_answers_eight_streams, wait_for
from tests.hub.stand_in_hub import Hub
from tests.notebook.kernel import NOTEBOOK, code_cells
from tests.tunnels.stand_ins import install_cloudflared, runs

OWN_KEY = "a-key-that-the-owner-gave"


def is_starting(run):
    return any(str(value).startswith("Starting") for value in run.widget_values)


def is_waiting(run):
    return "Stop this cell" in run.text


def shown_keys(kernel, run):
    assert "sk-" not in run.everything
    kernel.click(run, "Show keys")
    return kernel.watch(run, until=lambda run: run.keys).keys


def status_of_models(url, key):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.get(f"{url}/v1/models", headers=headers, trust_env=False, timeout=120).status_code


@pytest.mark.once
def test_the_checkouts_notebook_serves_a_team_then_is_run_again_and_interrupted(
    start_kernel, tmp_path, smol, tiny
):
    cloudflared = install_cloudflared(tmp_path / "bin")
    kernel = start_kernel(
        NOTEBOOK.parent,
        COLAB_LLM_REPO_ID=smol,
        COLAB_LLM_TUNNEL="cloudflare",
        COLAB_LLM_CLOUDFLARED=cloudflared,
    )

    first = kernel.run_all(code_cells())
    [tunnel], [key] = runs(cloudflared), shown_keys(kernel, first)
    assert first.done and first.error is None
    assert first.printed("Base URL") == [f"{tunnel.public_url}/v1"]
    assert is_starting(first)
    assert all(fact in first.panel for fact in (tunnel.public_url, smol))
    assert key == kernel.evaluate("server.guest_key") and "sk-" not in first.outputs
    assert kernel.evaluate("server.api_key") not in first.everything
    assert_answers_eight_streams(tunnel.address, key)

    # The form outweighs the variables.
    children = kernel.children
    second = kernel.run_all(code_cells(model=tiny, tunnel="none"))
    [url], [key] = second.printed("Base URL"), shown_keys(kernel, second)
    assert tiny.name in second.panel
    assert status_of_models(url.removesuffix("/v1"), key) == 200
    assert children and not any(child.is_running() for child in children)
    assert len(runs(cloudflared)) == 1

    kernel.run("import colab_llm.bench; colab_llm.bench.bench = lambda it: print(it is server)")
    assert kernel.run(code_cells()["bench"]).text == ""
    assert kernel.run(code_cells(benchmark=True)["bench"]).text == "True\n"

    (hub := Hub(tiny)).may_finish.clear()
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
    kernel.run(f"import os; os.environ.update({variables})")
    stalled = kernel.run_all(code_cells(model="team/model"), until=is_starting)
    wait_for(lambda: ("model.safetensors", 0) in hub.downloads)
    assert kernel.interrupt(stalled).error is None
    assert stalled.text == "Stopped. Run this cell to start again.\n"
    assert kernel.children == []
    hub.go_away()


def test_a_bundle_on_colab_serves_a_team_until_interrupted_and_runs_again(
    start_kernel, tmp_path, content, smol_gptq, tiny
):
    bundle = write_notebook(content / "uploaded.ipynb")
    cloudflared = install_cloudflared(tmp_path / "bin")
    kernel = start_kernel(
        COLAB_RELEASE_TAG="any", COLAB_LLM_CLOUDFLARED=cloudflared, HF_HUB_OFFLINE=1
    )
    assert "ModuleNotFoundError" in kernel.run("import colab_llm").error

    first = kernel.run_all(code_cells(bundle, model=smol_gptq), until=is_waiting)
    [tunnel], [key] = runs(cloudflared), shown_keys(kernel, first)
    assert_answers_eight_streams(tunnel.address, key)

    os.kill(tunnel.pid, signal.SIGKILL)
    kernel.follow(first, until=lambda run: len(run.printed("Base URL")) == 2)
    reopened = runs(cloudflared)[-1]
    assert first.printed("Base URL") == [f"{tunnel.public_url}/v1", f"{reopened.public_url}/v1"]
    assert reopened.public_url in first.panel

    assert not first.done
    assert kernel.interrupt(first).error is None
    assert "Stopped" in first.panel and "sk-" not in first.panel + first.outputs
    assert kernel.children == []

    kernel.run(f"import os; os.environ['COLAB_LLM_API_KEY'] = {OWN_KEY!r}")
    second = kernel.run_all(code_cells(bundle, model=tiny, expires="2h"), until=is_waiting)
    address = runs(cloudflared)[-1].address
    assert status_of_models(address, OWN_KEY) == 200
    assert "closes in" in second.panel and not second.keys

    # The panel's buttons work while the cell waits, and a later cell keeps its turn.
    later = kernel.queue("print(server.state.status.stage)")
    kernel.click(second, "Show keys")
    [guest] = kernel.follow(second, until=lambda run: run.keys).keys
    kernel.fill(second, "A name, such as ana", "ana")
    kernel.click(second, "Add")
    [ana] = kernel.follow(second, until=lambda run: len(run.keys) == 2).keys - {guest}
    assert status_of_models(address, ana) == 200
    kernel.click(second, "Revoke")
    kernel.follow(second, until=lambda run: ana not in run.keys)
    assert status_of_models(address, ana) == 401
    kernel.click(second, "Stop server")
    assert kernel.follow(second).error is None
    assert kernel.follow(later).text == "stopped\n"
    assert not second.keys
    assert OWN_KEY not in second.everything
    assert kernel.children == []


@pytest.mark.once
def test_a_model_that_cannot_be_served_is_one_message_and_no_traceback(start_kernel, content):
    kernel = start_kernel(NOTEBOOK.parent)
    run = kernel.run_all(code_cells(model=content))
    assert run.error.startswith("Error: ") and "\n" not in run.error
    assert "config.json" in run.error
    assert run.text == "" and "config.json" not in str(run.widget_values)
    assert kernel.children == []


@pytest.mark.once
@pytest.mark.parametrize("widgets", [True, False])
def test_serve_in_a_kernel_uses_widgets_only_if_they_are_installed(start_kernel, widgets):
    kernel = start_kernel(NOTEBOOK.parents[1])
    if not widgets:
        kernel.run("import sys; sys.modules['ipywidgets'] = None")
    kernel.run("from unittest.mock import Mock; from colab_llm.launch import _view")
    run = kernel.run("print(type(_view(Mock())).__name__)")
    assert run.text == ("NotebookView\n" if widgets else "TerminalView\n")
