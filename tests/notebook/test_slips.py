"""The panel in a real kernel, on a scripted model, when clicks and cells get in the way."""

import os
import sys

import pytest

from tests.notebook.kernel import ROOT, code_cells, started
from tests.notebook.test_run_all import status_of_models

pytestmark = pytest.mark.once
NAME = "A name, such as ana"
SCRIPTED = """
import time
from colab_llm.backends import manager
from tests.api.scripted import Pause, ScriptedBackend, greeting

class Served(ScriptedBackend):
    memory = None

    async def run(self):
        await __import__("asyncio").Event().wait()

backend = Served()
manager.open_backend = lambda *_: backend
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("content")
    own = {"COLAB_LLM_PORT": "0", "COLAB_LLM_STATE": str(folder), "PYTHONPATH": str(ROOT)}
    with started(sys.executable, folder, os.environ | own) as kernel:
        assert kernel.run(SCRIPTED).error is None
        yield kernel


@pytest.fixture
def panel(kernel):
    """The Serve cell's run, once it lists its teammates."""
    run = kernel.run(code_cells(teammates="ana, bo")["serve"])
    assert run.error is None
    return kernel.watch(run, until=lambda run: "<b>bo</b>" in run.panel)


def names(kernel):
    return kernel.evaluate("[each.name for each in server.invites()]")


def test_text_typed_while_a_cell_runs_arrives_whole_and_the_wait_is_shown(kernel, panel):
    assert panel.widgets[panel.widget(NAME)]["continuous_update"] is False
    busy = kernel.queue("time.sleep(600)")
    kernel.watch(panel, until=lambda run: "A cell is running" in run.panel)
    kernel.fill(panel, NAME, "d")
    kernel.click(panel, "Add")
    kernel.fill(panel, NAME, "during")  # a front end holds this back until the first is taken
    kernel.interrupt(busy)
    kernel.watch(panel, lambda run: "<b>d" in run.panel and "A cell is running" not in run.panel)
    assert names(kernel) == ["ana", "bo", "during"]


def test_enter_waits_for_the_text_that_follows_it(kernel, panel):
    kernel.click(panel, NAME, "submit")
    kernel.fill(panel, NAME, "cy")
    kernel.watch(panel, until=lambda run: "<b>cy</b>" in run.panel)
    assert names(kernel) == ["ana", "bo", "cy"]


def test_a_revoked_teammates_row_keeps_its_place(kernel, panel):
    def layout():
        return {name: state.get("children") for name, state in panel.widgets.items()}

    kernel.watch(panel, lambda run: any(len(each or ()) == 3 for each in layout().values()))
    for _ in range(2):
        kernel.click(panel, "Revoke")
    kernel.watch(panel, lambda run: run.widgets[run.widget("Revoke")]["disabled"])
    assert "<b>bo</b>" in panel.panel and "Revoked" in panel.panel and "alert" not in panel.panel
    assert names(kernel) == ["ana"]


@pytest.mark.parametrize(
    ("form", "named"),
    [({"teammates": "ana; bo"}, "the `teammates` field"), ({"model": "./no/such"}, "not a folder")],
)
def test_a_bad_form_leaves_the_running_server_alone(kernel, panel, form, named):
    assert named in kernel.run(code_cells(**form)["serve"]).error
    assert status_of_models(*kernel.evaluate("[server.url, server.guest_key]")) == 200


def test_revoke_holds_during_the_benchmark_and_an_interrupt_keeps_its_rows(kernel, panel):
    url, key = kernel.evaluate("[server.url, server.invites()[-1].key]")
    kernel.run(
        "import colab_llm.bench.run; colab_llm.bench.run._traffic = lambda *_: None\n"
        "backend.script = lambda it: [Pause()] if len(backend.running) > 1 else greeting(it)"
    )
    run = kernel.run(code_cells(benchmark=True)["bench"], lambda run: "8 x 32" in run.text)
    assert run.text.startswith("\rWarming up")
    run.widgets = panel.widgets
    kernel.click(run, "Revoke")
    kernel.follow(run, until=lambda run: "Revoked" in run.panel)
    assert status_of_models(url, key) == 401 and not run.done
    assert kernel.interrupt(run).error is None
    assert "Interrupted. The rows that had ended are kept." in run.text
    assert "image/png" in run.outputs
