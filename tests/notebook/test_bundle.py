import base64
import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest

from colab_llm import ColabLLMError
from colab_llm.hub import catalogue
from colab_llm.notebook.bundle import write_notebook
from colab_llm.settings import Settings
from tests.notebook.kernel import NOTEBOOK, ROOT, code_cells


def files_in(bundle):
    names = {}
    exec(code_cells(bundle)["package"], names)
    return set(zipfile.ZipFile(io.BytesIO(base64.b64decode(names["BUNDLE"]))).namelist())


def bundle_from(home, path):
    """Runs the command on the copy of the package that lies in `home`."""
    subprocess.run([sys.executable, "-m", "colab_llm", "notebook", path], cwd=home, check=True)
    return path


def test_the_notebook_asks_for_a_t4_and_keeps_no_outputs():
    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    assert (notebook.metadata.accelerator, notebook.metadata.colab.gpuType) == ("GPU", "T4")
    assert notebook.metadata.colab.private_outputs is True
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_the_form_offers_the_models_that_the_panel_does():
    repos, form = [model.repo for model in catalogue.MODELS], code_cells()["serve"]
    assert json.dumps(["auto", *repos]) in form
    assert all(" | ".join(row) in form for row in catalogue.rows()) and catalogue.NOTE in form
    named = Settings.parse(repo_id=next(name for name in repos if "exl2" in name))
    assert (named.repo_id, named.revision) == ("turboderp/Llama-3.1-8B-Instruct-exl2", "4.0bpw")


def test_a_bundle_is_the_notebook_with_one_more_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write_notebook(None) == Path("colab_llm.ipynb")
    bundle, plain = nbformat.read("colab_llm.ipynb", 4), nbformat.read(NOTEBOOK, 4)
    nbformat.validate(bundle)
    assert [cell for cell in bundle.cells if cell.id != "package"] == plain.cells
    assert bundle.metadata.colab == plain.metadata.colab


def test_a_bundle_from_a_checkout_holds_the_package_and_nothing_hidden(tmp_path):
    for name in ("colab_llm", "notebooks"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    expected.remove("notebooks/train_and_serve.ipynb")
    (tmp_path / "colab_llm" / ".env").write_text("HF_TOKEN=private")
    assert files_in(bundle_from(tmp_path, tmp_path / "bundle.ipynb")) == expected


@pytest.mark.once
def test_a_bundle_from_an_install_runs_and_can_write_itself_again(tmp_path, wheel, start_kernel):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site-packages")
    [info] = tmp_path.glob("site-packages/*.dist-info")
    (info / "direct_url.json").write_text('{"url": "https://private.invalid/repo.git"}')
    bundle = bundle_from(tmp_path / "site-packages", tmp_path / "bundle.ipynb")
    outside = {name for name in files_in(bundle) if not name.startswith("colab_llm/")}
    assert outside == {f"{info.name}/METADATA", f"{info.name}/licenses/LICENSE"}

    again = tmp_path / "again.ipynb"
    command = f"!{{__import__('sys').executable}} -m colab_llm notebook {again}"
    start_kernel().run_all(code_cells(bundle) | {"serve": command})
    assert again.read_text() == bundle.read_text()


def test_a_bundle_written_again_keeps_the_forms_values(tmp_path):
    path = write_notebook(tmp_path / "bundle.ipynb")
    edited = path.read_text().replace(r"teammates = \"\"", r"teammates = \"ana, bo\"")
    path.write_text(edited := edited.replace("benchmark = False", "benchmark = True"))
    assert write_notebook(path).read_text() == edited and "ana, bo\\" in edited
    assert list(tmp_path.glob("*.ipynb")) == [path]


def test_a_bundle_with_other_edits_is_kept_beside_the_new_one(tmp_path, capsys):
    path = write_notebook(tmp_path / "bundle.ipynb")
    path.write_text(edited := path.read_text().replace("tunnel=tunnel,", "thinking=True,"))
    write_notebook(path)
    assert (tmp_path / "bundle.old1.ipynb").read_text() == edited
    assert "bundle.old1.ipynb" in capsys.readouterr().out


def test_an_earlier_bundle_is_replaced(tmp_path):
    path = write_notebook(tmp_path / "bundle.ipynb")
    fresh = path.read_text()
    path.write_text(fresh.replace("BUNDLE = ", "STALE = "))
    assert write_notebook(path).read_text() == fresh


@pytest.mark.parametrize("held", [NOTEBOOK.read_bytes(), b"", b"[]", b"\xff\xfe\xfd"], ids=len)
def test_any_other_file_is_left_alone(tmp_path, held):
    path = tmp_path / "mine.ipynb"
    path.write_bytes(held)
    with pytest.raises(ColabLLMError, match="is not a bundle"):
        write_notebook(path)
    assert path.read_bytes() == held


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (".", "is a folder"),
        ("notes.txt", r"only \.ipynb"),
        ("absent/a.ipynb", "No such file"),
        ("~nobody-at-all/a.ipynb", "No such file"),
        pytest.param("a" * 300 + ".ipynb", "too long", id="long"),
    ],
)
def test_a_bad_path_is_refused_with_its_reason(tmp_path, monkeypatch, name, reason):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ColabLLMError, match=reason):
        write_notebook(Path(name))
    assert list(tmp_path.iterdir()) == []
