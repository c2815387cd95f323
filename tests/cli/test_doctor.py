import re

import pytest
import torch

from colab_llm.cli import doctor
from colab_llm.kernels import self_tests
from colab_llm.settings import Settings

SECRET = "hf_SECRET"


@pytest.fixture(autouse=True)
def _machine(tmp_path, monkeypatch):
    (tmp_path / "cloudflared").write_text('#!/bin/sh\necho "version 2026.8.2 $HF_TOKEN"')
    (tmp_path / "cloudflared").chmod(0o755)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_report_has_versions_programs_and_checks_but_no_secret(tmp_path, capsys):
    settings = Settings.parse(cloudflared=tmp_path / "cloudflared", api_key=SECRET * 2)
    assert doctor.run(settings) == 0
    report = capsys.readouterr().out
    facts = dict(re.findall(r"^  (.+?)  +(.*)$", report, re.MULTILINE))
    assert torch.__version__.startswith(facts["torch"])
    assert facts["cloudflared"].strip() == f"{tmp_path}/cloudflared: version 2026.8.2"
    assert (facts["HF_TOKEN"], facts["torch: matmul"]) == ("set", "passed")
    assert SECRET not in report and not (tmp_path / "cache").exists()


@pytest.mark.once
def test_on_a_gpu_each_kernel_is_checked(gpu, capsys):
    assert doctor.run(Settings.parse()) == 0
    passed = re.findall(r"^  (.+?)  +passed$", capsys.readouterr().out, re.MULTILINE)
    assert passed[1:] == ["dequantize: matmul", "eager: matmul", "eager: norm", "eager: attention"]


@pytest.mark.parametrize(
    ("options", "said"),
    [({}, "matmul +FAILED.*wrong"), ({"device": "cuda:99"}, "no GPU"), ({"vllm": "gone"}, "gone")],
)
def test_a_failed_check_is_named_and_fails_the_run(monkeypatch, capsys, options, said):
    def wrong(*_):
        raise RuntimeError(f"wrong with {SECRET}")

    if not options:
        monkeypatch.setattr(self_tests, "require_agreement", wrong)
    assert doctor.run(Settings.parse(**options)) == 1
    report = capsys.readouterr().out
    assert re.search(said, report) and SECRET not in report
