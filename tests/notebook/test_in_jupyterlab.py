"""The panel in JupyterLab and Chromium, for faults that only a real front end shows."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import nbformat
import pytest
from playwright.sync_api import expect

from tests.clients import wait_for
from tests.notebook.kernel import ROOT, code_cells
from tests.notebook.test_slips import NAME, SCRIPTED
from tests.web.conftest import browser  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.once]
UNTIL_TOLD = "import os\nwhile not os.path.exists('told'): time.sleep(0.1)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(folder):
    """The URL of a notebook that serves a scripted model, with a second cell that waits."""
    if not (program := shutil.which("jupyter-lab")):
        pytest.skip("No jupyter-lab on PATH: pip install jupyterlab")
    is_new = not subprocess.check_output([program, "--version"]).startswith(b"3.")
    if is_new and version("ipywidgets").startswith("7."):
        pytest.skip("ipywidgets 7 needs JupyterLab 3")
    sources = [SCRIPTED + code_cells(teammates="ana, bo, cy")["serve"], UNTIL_TOLD]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    notebook.cells[0].metadata.jupyter = {"source_hidden": True}
    notebook.metadata.kernelspec = {"name": "own", "display_name": "own"}
    nbformat.write(notebook, folder / "panel.ipynb")
    (kernel := folder / "kernels" / "own").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "own"}))
    homes = ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "COLAB_LLM_STATE")
    own = dict.fromkeys(homes, str(folder)) | {"COLAB_LLM_PORT": "0", "PYTHONPATH": str(ROOT)}
    flags = ["--allow-root", "--no-browser", "--expose-app-in-browser", "--LabApp.news_url=None"]
    with subprocess.Popen([program, *flags], cwd=folder, env=os.environ | own) as process:
        try:
            wait_for(lambda: list(folder.glob("jpserver-*-open.html")))
            about = json.loads(next(folder.glob("jpserver-*.json")).read_text())
            yield f"{about['url']}doc/tree/panel.ipynb?token={about['token']}"
        finally:
            process.terminate()


def run_cell(page, index):
    page.evaluate(
        """(index) => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = index;
            jupyterapp.commands.execute("notebook:run-cell");
        }""",
        index,
    )


@pytest.fixture(scope="module")
def panel(browser, lab):  # noqa: F811
    page = browser.new_page(viewport={"width": 800, "height": 1200})
    page.goto(lab)
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.evaluate("jupyterapp.shell.collapseLeft()")
    run_cell(page, 0)
    panel = page.locator(".colab-llm")
    panel.locator("li", has_text="Teammates").click()
    return panel


def test_a_name_typed_while_a_cell_runs_arrives_whole(panel, folder):
    run_cell(panel.page, 1)
    expect(panel).to_contain_text("A cell is running")
    panel.get_by_placeholder(NAME).press_sequentially("duringbench")
    panel.get_by_role("button", name="Add").click()
    (folder / "told").touch()
    expect(panel.locator("b", has_text="duringbench")).to_be_visible()


def test_a_revocation_moves_no_button(panel):
    buttons = panel.get_by_role("button", name="Revoke")
    buttons.nth(1).hover()
    places = [button.bounding_box() for button in buttons.all()]
    buttons.nth(1).click()
    expect(panel).to_contain_text("The key of bo was revoked")
    expect(buttons.nth(1)).to_be_disabled()
    assert [button.bounding_box() for button in buttons.all()] == places


def test_the_header_fits_a_narrow_window(panel):
    panel.get_by_role("button", name="Show keys").click()
    expect(panel.get_by_role("button", name="Show owner's key")).to_be_visible()
    assert panel.locator(".heading").bounding_box()["height"] < 30
    assert panel.evaluate("(node) => node.scrollWidth <= node.clientWidth")
