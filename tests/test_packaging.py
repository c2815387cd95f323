"""The package as users install it."""

import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.clients import assert_gives_expected
from tests.command import Command

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("image", sorted(ROOT.glob("tests/colab-pins*.txt")), ids=lambda p: p.stem)
def test_every_requirement_admits_colabs_version(image):
    lines = image.read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): v.replace("*", "0") for name, v in pins.items()}
    pins["torch"] = "2.11.0+cu130"
    extras = PROJECT["optional-dependencies"]
    texts = [*PROJECT["dependencies"], *extras["notebook"], *extras["test"]]
    pinned = [r for r in map(Requirement, texts) if canonicalize_name(r.name) in pins]
    assert len(pinned) >= 10
    assert [r for r in pinned if pins[canonicalize_name(r.name)] not in r.specifier] == []


def test_torch_has_no_cap_and_triton_is_not_required():
    assert "torch>=2.11" in PROJECT["dependencies"]
    assert not [text for text in PROJECT["dependencies"] if "triton" in text]


def test_the_test_extra_admits_the_triton_that_any_newer_torch_brings():
    [triton] = [r for r in PROJECT["optional-dependencies"]["test"] if "triton" in r]
    assert "99.0" in Requirement(triton).specifier


@pytest.mark.once
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job_elsewhere_and_without_triton(kind, tiny, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "colab_llm", source / "colab_llm")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "notebooks"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if kind == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        [what] = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *words)
        what = f"git+{source.as_uri()}"
    # It borrows this environment's libraries, but for Triton and the package itself.
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    for library in Path(site.getsitepackages()[0]).iterdir():
        if "colab_llm" not in library.name and not library.name.startswith("triton"):
            (packages / library.name).symlink_to(library)
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", *offline, what)
    shutil.rmtree(source)
    with Command(tmp_path, "--repo-id", tiny, program=[home / "bin/colab-llm"]) as command:
        command.shown("Ready")
        assert_gives_expected(command.shown("Local URL"), command.shown("API key"), tiny, 0.15)
    assert (packages / "colab_llm/py.typed").exists()


def run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
