"""Writes a copy of the notebook with this package inside, for a machine with no other source."""

import base64
import io
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from colab_llm.errors import ColabLLMError, SettingsError

_PACKAGE = Path(__file__).parents[1]
_HOME = _PACKAGE.parent  # a checkout's root, or site-packages
_NAME = "colab_llm.ipynb"
_IN_A_WHEEL = _PACKAGE / "notebook" / _NAME  # the build puts it there
_IN_A_CHECKOUT = _HOME / "notebooks" / _NAME
_MARK = "colab_llm_bundle"
_FIELD = re.compile(r"^(\w+) = (.*?)(?= +# ?@param)", re.MULTILINE)


def write_notebook(path: Path | None) -> Path:
    """Write the bundle to `path`, or to the working folder. It replaces only an earlier bundle.

    That one's form keeps its values. If it differs in more than those, a copy of it is kept too.
    """
    path = Path(os.path.expanduser(path or _NAME))  # noqa: PTH111 (Path's raises on ~nobody)
    notebook = _bundle()
    try:
        if path.is_dir():
            raise SettingsError(f"{path} is a folder. Name a file, such as {path / _NAME}.")
        if path.suffix != ".ipynb":
            raise SettingsError(f"Colab opens only .ipynb files. Name it {path}.ipynb.")
        if path.exists() and not _is_bundle(path):
            raise SettingsError(
                f"{path} exists and is not a bundle. Move it, or name another file."
            )
        if path.exists():
            _carry_over(path, notebook)
        path.write_text(json.dumps(notebook, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    return path


def _is_bundle(path: Path) -> bool:
    try:
        return path.is_file() and json.loads(path.read_bytes())["metadata"][_MARK] is True
    except (ValueError, LookupError, TypeError):
        return False


def _carry_over(earlier: Path, notebook: Any) -> None:
    texts = _texts(json.loads(earlier.read_bytes()))
    values = dict(_FIELD.findall("\n".join(texts)))

    def filled_in(field: re.Match[str]) -> str:
        return f"{field[1]} = {values.get(field[1], field[2])}"

    for cell in notebook["cells"]:
        cell["source"] = [_FIELD.sub(filled_in, line) for line in cell["source"]]
    if not set(texts) <= set(_texts(notebook)):
        names = (earlier.with_suffix(f".old{n}.ipynb") for n in itertools.count(1))
        copy = next(name for name in names if not name.exists())
        copy.write_bytes(earlier.read_bytes())
        print(f"The earlier bundle has other cells or code, so it is kept as {copy}.")


def _texts(notebook: Any) -> list[str]:
    """Of the cells, but for the package's. Colab gives the cells ids of its own."""
    texts = ("".join(cell["source"]) for cell in notebook.get("cells", []))
    return [text for text in texts if '\nBUNDLE = "' not in text]


def _bundle() -> Any:
    source = next((path for path in (_IN_A_WHEEL, _IN_A_CHECKOUT) if path.is_file()), None)
    if source is None:
        raise ColabLLMError(f"This copy of colab_llm lacks {_NAME}. Install it again.")
    notebook = json.loads(source.read_bytes())
    notebook["metadata"][_MARK] = True
    cells = notebook["cells"]
    cells.insert([cell["id"] for cell in cells].index("install"), _package_cell())
    return notebook


def _package_cell() -> object:
    return {
        "cell_type": "code",
        "id": "package",
        "execution_count": None,
        "outputs": [],
        # Colab, Jupyter and Kaggle each have their own way to fold a cell.
        "metadata": {
            "cellView": "form",
            "jupyter": {"source_hidden": True},
            "_kg_hide-input": True,
        },
        "source": [
            "# @title The colab_llm package, as a zip file\n",
            f'BUNDLE = "{base64.b64encode(_archive()).decode()}"',
        ],
    }


def _archive() -> bytes:
    """A zip file laid out like `_HOME`, so that the unpacked copy can write bundles too."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in sorted(_files()):
            # A bare ZipInfo has a fixed date: the same files always give the same bundle.
            entry = zipfile.ZipInfo(file.relative_to(_HOME).as_posix())
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=9)
    return buffer.getvalue()


def _files() -> Iterator[Path]:
    for file in _PACKAGE.rglob("*"):
        parts = file.relative_to(_PACKAGE).parts
        if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
            yield file
    # The rest is the licence, and the file that lists the requirements.
    if _IN_A_WHEEL.is_file():
        # Not all of dist-info: its direct_url.json tells where the package was installed from.
        yield from _HOME.glob("colab_llm-*.dist-info/METADATA")
        yield from _HOME.glob("colab_llm-*.dist-info/licenses/*")
    else:
        yield from (_IN_A_CHECKOUT, _HOME / "pyproject.toml", *_HOME.glob("LICENSE"))
