"""LoRA adapters in the engine, against peft."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from colab_llm.errors import ModelError, SettingsError
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.tree import empty_tree
from colab_llm.model.weights import Weights
from colab_llm.settings import Settings
from tests.conftest import CHECKPOINTS
from tests.engine.test_images import Seeing, noise
from tests.hub.stand_in_hub import in_place_of_the_hub
from tests.local_engine import job, run, start, start_on_gpu
from tests.model.peft_adapters import assert_scores, tuned
from tests.model.tiny_models import FAMILIES, prompts, random_model

BY_MODULE = {"rank_pattern": {"v_proj": 2, r"layers\.1\..*down_proj": 9}, "use_rslora": True}
BY_MODULE |= {"alpha_pattern": {"q_proj": 3, "^model.layers.0.mlp.up_proj": 20, "proj": 99}}


def saved(folder, family="llama", **changes):
    model = random_model(family, **FAMILIES[family][1] | changes)
    model.save_pretrained(folder / "base")
    model.name_or_path = model.config.name_or_path = str(folder / "base")
    return model


def with_two(base, folder):
    """The models by their numbers, and the option that serves them."""
    first, second = tuned(base, folder / "a"), tuned(base, folder / "b", seed=2, r=6, **BY_MODULE)
    return {0: base, 1: first, 2: second}, f"a={folder / 'a'},b={folder / 'b'}"


@pytest.mark.parametrize(
    "family", ["llama", "phi3", "gemma4_text", "qwen3_5_text", "gpt2", "bloom", "falcon"]
)
def test_two_adapters_and_their_base_share_a_batch(family, tmp_path):
    models, adapters = with_two(saved(tmp_path, family), tmp_path)
    assert_scores(start(tmp_path / "base", adapters=adapters)[0], models)


def test_adapters_reach_recurrent_layers_that_run_a_sequence_at_a_time(tmp_path):
    base = saved(tmp_path, "qwen3_next")
    model = tuned(base, tmp_path / "a", target_modules=["in_proj_qkvz", "out_proj", "o_proj"])
    assert_scores(start(tmp_path / "base", adapters=[tmp_path / "a"])[0], {0: base, 1: model})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_adapters_share_a_batch_on_the_cpus_own_kernels(family, tmp_path):
    models, adapters = with_two(saved(tmp_path, family), tmp_path)
    engine, ready = start(tmp_path / "base", adapters=adapters, dtype="auto")
    assert ready.level == "numba"
    assert_scores(engine, models, tolerance=0.02)


@pytest.mark.slow
@pytest.mark.once
def test_adapters_share_a_batch_under_graphs(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("colab_llm.kernels.device.Device.chunk", 70)
    monkeypatch.setattr("colab_llm.engine.cuda_graphs.SIZES", (4, 64))
    models, adapters = with_two(saved(tmp_path, num_hidden_layers=1), tmp_path)
    engine, ready = start_on_gpu(tmp_path / "base", adapters=adapters, cache_tokens=128)
    assert ready.level == "graphs"
    assert_scores(engine, models, tolerance=0.05, length=8)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        BY_MODULE,
        {"modules_to_save": ["embed_tokens", "input_layernorm", "norm"]},
        {"modules_to_save": ["lm_head", "o_proj"], "target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head", "up_proj"]},
        {"trainable_token_indices": list(range(0, 200, 2))},
    ],
    ids=["by module", "saved embedding", "saved head", "on the tables", "trained tokens"],
)
def test_an_adapter_as_the_model_finds_its_base_and_may_change_any_weight(config, tied, tmp_path):
    model = tuned(saved(tmp_path, tie_word_embeddings=tied), tmp_path / "a", **config)
    assert_scores(start(tmp_path / "a")[0], {0: model})


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_get_their_rows(tied, tmp_path):
    base = saved(tmp_path, tie_word_embeddings=tied)
    base.resize_token_embeddings(203, mean_resizing=False)
    model = tuned(base, tmp_path / "a")
    engine, ready = start(tmp_path / "a")
    assert ready.vocabulary == 203
    assert_scores(engine, {0: model})


@pytest.mark.parametrize("name", ["gptq-4bit-g32-actorder-asym", "exl2", "exl3-mcg", "bnb-nf4"])
def test_base_model_runs_an_adapter_on_a_quantized_edition(name, tmp_path):
    """The reference has the weights that the reader gives, which other tests check."""
    plan = planned(CHECKPOINTS / name)
    stored = Checkpoint([plan.source.folder / x for x in plan.files], torch.device("cpu"))
    weights = Weights(empty_tree(plan.config), stored, plan.reader)
    base = AutoModelForCausalLM.from_config(plan.config, dtype=torch.float32)
    base.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.clone())
    for key, weight in base.named_parameters():
        weight.data = weights.tensor(key, weight.shape, torch.float32)
    model = tuned(base.eval(), tmp_path)
    assert_scores(start(tmp_path, base_model=CHECKPOINTS / name)[0], {0: model}, tolerance=0.02)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_adapter_changes_the_vision_tower_too(family, tmp_path):
    seeing, parts = Seeing(family, tmp_path / "base"), (noise(0), "what?")
    seeing.model = tuned(seeing.model, tmp_path / "a")
    seeing.engine, ready = start(tmp_path / "a", base_model=tmp_path / "base")
    assert ready.sees, ready.notes
    seeing.assert_follows(parts, run(seeing.engine, seeing.job(0, *parts))[0])
    beside = start(tmp_path / "base", adapters=[tmp_path / "a"])[1]
    assert not beside.sees and "takes no images" in " ".join(beside.notes)


def test_an_adapter_on_the_hub_is_planned_before_its_weights_are_downloaded(tmp_path):
    model = tuned(saved(tmp_path), tmp_path / "a")
    with in_place_of_the_hub(tmp_path / "cache", tmp_path / "a") as hub:
        hub.files["optimizer.pt"] = b"x"
        plan = planned("team/model")
        assert plan.name == "team/model" and not plan.fine_tune.file.exists()
        assert_scores(start("team/model")[0], {0: model})
        assert "optimizer.pt" not in dict(hub.downloads)


def planned(repo_id, **options):
    settings = Settings.parse(repo_id=repo_id, **options)
    return plan_model(settings, Device.select("cpu"), torch.float32)


def test_adapters_never_share_a_cached_prefix(tmp_path):
    _, adapters = with_two(saved(tmp_path), tmp_path)
    engine, [prompt] = start(tmp_path / "base", adapters=adapters)[0], prompts(40)
    answers = [run(engine, job(i, prompt, 1, adapter=a))[0] for i, a in enumerate([0, 1, 2, 1, 0])]
    assert [outputs[-1].cached_tokens for outputs in answers] == [0, 0, 0, 32, 32]


def test_the_plan_counts_adapters(tmp_path):
    model = tuned(saved(tmp_path), tmp_path / "a")
    plain, plan = planned(tmp_path / "base"), planned(tmp_path / "a")
    assert plan.fit.taken - plain.fit.taken >= 4 * model.get_nb_trainable_parameters()[0]
    assert "adapters" in dict(plan.rows) and "adapters" not in dict(plain.rows)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(init_lora_weights="pissa"), "PiSSA"),
        (peft.IA3Config(), "IA3"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.LoraConfig(task_type="SEQ_CLS"), "SEQ_CLS"),
    ],
)
def test_other_methods_are_refused_by_name(config, name, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=name):
        planned(tmp_path)


@pytest.mark.parametrize(
    "config", [{"modules_to_save": ["norm"]}, {"target_modules": ["lm_head"]}], ids=str
)
def test_an_adapter_that_cannot_run_beside_the_base_is_sent_to_repo_id(config, tmp_path):
    tuned(saved(tmp_path), tmp_path / "a", **config)
    with pytest.raises(ModelError, match="by itself, with --repo-id"):
        start(tmp_path / "base", adapters={"a": tmp_path / "a"})


@pytest.mark.parametrize("changes", [{"intermediate_size": 96}, {"num_hidden_layers": 3}], ids=str)
def test_an_adapter_of_another_model_is_refused(changes, tmp_path):
    tuned(random_model("llama", **changes), tmp_path / "a")
    saved(tmp_path)
    with pytest.raises(ModelError, match="trained on"):
        start(tmp_path / "a", base_model=tmp_path / "base")


def test_a_base_that_is_gone_points_to_base_model(tmp_path):
    tuned(saved(tmp_path), tmp_path / "a")
    path = tmp_path / "a" / "adapter_config.json"
    moved = json.loads(path.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}
    path.write_text(json.dumps(moved), "utf-8-sig")
    with pytest.raises(ModelError, match=r"gone is not a folder.*--base-model"):
        planned(tmp_path / "a")


@pytest.mark.parametrize(
    "typed", ["a=x/y,b=z", " a = x/y ,\r\n'b=z', ", ["a=x/y", "b=z"], {"a": "x/y", "b": "z"}]
)
def test_adapters_are_read_as_typed(typed):
    assert Settings.parse(adapters=typed).adapters == (("a", "x/y"), ("b", "z"))


@pytest.mark.parametrize("typed", ["a=", "=x", "a=x,A=y", "a b=x", 5])
def test_bad_adapters_name_the_option(typed):
    with pytest.raises(SettingsError, match="--adapters"):
        Settings.parse(adapters=typed)
