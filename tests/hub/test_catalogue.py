"""The catalogue's figures against the plan, and its suggestions."""

from dataclasses import replace

import httpx
import pytest
import torch
from markupsafe import escape

from colab_llm.backends.base import Status
from colab_llm.cli.main import _run
from colab_llm.errors import ModelError
from colab_llm.hub import catalogue
from colab_llm.hub.failures import explained
from colab_llm.hub.gpus import gpu_named
from colab_llm.hub.listing import locate
from colab_llm.hub.plan import plan_model
from colab_llm.notebook.card import render_notes
from colab_llm.settings import Settings
from tests.hub import model_shapes as shapes
from tests.notebook.test_card import SERVING

pytestmark = pytest.mark.once


@pytest.mark.parametrize("model", catalogue.MODELS, ids=lambda model: model.repo)
def test_size_and_context_are_the_plans(model, tmp_path):
    [shape] = [shape for part, shape in shapes.LISTED.items() if part in model.repo]
    settings = Settings.parse(repo_id=shapes.written(shape, tmp_path))
    plan = plan_model(settings, gpu_named("T4")[0], torch.float16)
    figures = (sum(plan.source.sizes.values()) / 1e9, plan.fit.context)
    assert (model.gigabytes, model.t4_context) == pytest.approx(figures, rel=0.08, abs=0.05)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("qwen3:8b", "Qwen/Qwen3-8B-AWQ"),
        ("Qwen3:14B-q4_K_M", "Qwen/Qwen3-14B-AWQ"),
        ("qwen3.5:latest", "RedHatAI/Qwen3.5-9B"),
        ("llama3.1:8b-instruct", "hugging-quants/Meta-Llama-3.1-8B"),
        ("gemma4 12b", "google/gemma-4-12B"),
        ("qwen2.5-coder:7b", "Qwen/Qwen2.5-Coder-7B"),
        ("qwen3:235b", "colab_llm models"),
    ],
)
def test_a_name_that_is_no_repo_gets_a_suggestion(typed, meant):
    settings = Settings.parse(repo_id=typed)
    with pytest.raises(ModelError, match=meant):
        locate(settings.repo_id, settings.revision)


def test_a_repo_that_the_hub_lacks_gets_a_suggestion():
    missing = httpx.Response(404, request=httpx.Request("GET", "http://hub.invalid"))
    with pytest.raises(ModelError, match="mean Qwen/Qwen3-4B-AWQ"), explained("qwen3-4b", None):
        missing.raise_for_status()


def test_the_panel_draws_the_plan_as_a_table(tmp_path):
    settings = Settings.parse(repo_id=shapes.written(shapes.SMOLLM2, tmp_path))
    plan = plan_model(settings, gpu_named("T4")[0], torch.float16)
    html = render_notes(replace(SERVING, status=Status(notes=plan.notes)), None)
    assert all(f">{label}</div>{escape(value)}<" in html for label, value in plan.rows)


def test_the_models_command_lists_them_all_as_estimates(capsys):
    assert _run(["models"], {}) == 0
    printed = capsys.readouterr().out
    assert all(model.repo in printed for model in catalogue.MODELS) and "estimates" in printed


def test_the_plan_knows_kaggles_p100():
    gpu, count = gpu_named("Tesla P100")
    assert (gpu.capability, count) == ((6, 0), 1)
