"""Adapters and live models, from `serve()` to the client's SDK."""

import shutil
import tempfile

import httpx
import openai
import pytest
import torch
from transformers import AutoTokenizer

from colab_llm import serve
from colab_llm.backends.resolve import open_backend
from colab_llm.errors import ModelError, SettingsError
from colab_llm.notebook import live_model
from colab_llm.settings import ModelSettings
from tests.model.peft_adapters import tuned, with_tokenizer

ASKED = [{"role": "user", "content": "Hello there"}]
OPTIONS = {"port": 0, "quiet": True, "dtype": "float32", "device": "cpu"}
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"


def first_token(server, name, key=None):
    """The model that answered, its prompt's length and its token's log probability."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or server.api_key) as sdk:
        answer = sdk.chat.completions.create(
            model=name, messages=ASKED, temperature=0, max_tokens=1, logprobs=True
        )
    return answer.model, answer.usage.prompt_tokens, answer.choices[0].logprobs.content[0].logprob


@torch.no_grad()
def expected(name, model, tokenizer):
    inputs = tokenizer.apply_chat_template(
        ASKED, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    best = model(input_ids=inputs["input_ids"]).logits[0, -1].log_softmax(0).max()
    return name, inputs["input_ids"].shape[1], pytest.approx(float(best), abs=2e-3)


def test_a_request_picks_its_adapter_with_its_template_and_other_names_get_the_base(tmp_path):
    base, tokenizer = with_tokenizer(tmp_path / "base")
    first, second = tuned(base, tmp_path / "a"), tuned(base, tmp_path / "b", seed=2)
    own = AutoTokenizer.from_pretrained(tmp_path / "base")
    own.chat_template = TEMPLATE
    own.save_pretrained(tmp_path / "b")
    adapters = f"Law={tmp_path / 'a'}, {tmp_path / 'b'}"
    with serve(tmp_path / "base", adapters=adapters, **OPTIONS) as server:
        key = {"Authorization": f"Bearer {server.api_key}"}
        cards = httpx.get(f"{server.url}/v1/models", headers=key).json()["data"]
        tags = httpx.get(f"{server.url}/api/tags", headers=key).json()["models"]
        assert [x["id"] for x in cards] == [x["name"] for x in tags] == ["base", "Law", "b"]
        assert {(card["max_model_len"], card["sees"]) for card in cards} == {(512, False)}
        assert first_token(server, "law:latest") == expected("Law", first, tokenizer)
        assert first_token(server, "b") == expected("b", second, own)
        assert first_token(server, "gpt-4o") == expected("base", base, tokenizer)


@pytest.mark.slow
def test_a_live_model_with_added_tokens_is_served_and_its_successor_keeps_the_links(
    tmp_path, monkeypatch
):
    base, tokenizer = with_tokenizer(tmp_path / "base")
    tokenizer.add_tokens(["Hello there"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = tuned(base, tmp_path / "unused")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with serve(model, tokenizer=tokenizer, **OPTIONS) as server:
        link, key = server.link, server.guest_key
        assert first_token(server, "any", key) == expected("base-tuned", model, tokenizer)
        whole = tuned(base, tmp_path / "unused", seed=3).merge_and_unload()
        assert serve(whole, tokenizer=tokenizer, **OPTIONS) is server and server.link == link
        assert first_token(server, "any", key) == expected("base-tuned", whole, tokenizer)
        assert len(list(tmp_path.glob("colab_llm-*"))) == 1
    assert not list(tmp_path.glob("colab_llm-*"))


def test_too_little_gpu_memory_says_how_to_free_the_notebooks_copy(tmp_path, monkeypatch):
    def start(options, _):
        assert options["cache_tokens"] == live_model.CACHE_TOKENS
        raise ModelError("The model is too large for the T4.")

    model, tokenizer = with_tokenizer(tmp_path / "base")
    shutil.rmtree(tmp_path / "base")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(live_model, "_release_gpu_memory", lambda: 9_000_000_000)
    with pytest.raises(ModelError, match=r'holds 9\.0 GB.*model\.to\("cpu"\).*too large'):
        live_model.serve_live(model, tokenizer, {}, start, lambda _: None)
    assert not list(tmp_path.iterdir())


def test_a_trainer_in_place_of_its_model_is_refused():
    with pytest.raises(SettingsError, match=r"trainer\.model"):
        serve(object(), **OPTIONS)


@pytest.mark.parametrize(
    "other", [{"engine": "vllm"}, {"upstream": "127.0.0.1:9"}, {"replicas": 2}], ids=str
)
def test_other_engines_refuse_adapters(other):
    with pytest.raises(SettingsError, match="--adapters"):
        open_backend(ModelSettings.parse(repo_id="a/b", adapters="x=y", **other), None)
