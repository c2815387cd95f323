import json

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig

from colab_llm.errors import ModelError
from colab_llm.hub.encoder import download_encoder, download_reranker
from colab_llm.model import encoder

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}


def describe(folder, *kinds):
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("config", "place"),
    [({"pooling_mode_cls_token": True}, 0), ({"pooling_mode": "lasttoken"}, -1)],
)
def test_the_repos_pooling_is_followed_and_padding_does_not_count(tiny, tmp_path, config, place):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    tokenizer.save_pretrained(tmp_path)
    model = AutoModel.from_config(BertConfig(vocab_size=len(tokenizer), **SMALL)).eval()
    model.save_pretrained(tmp_path)
    describe(tmp_path, "Transformer", "Pooling")
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text(json.dumps(config))
    with torch.inference_mode():
        vectors, _ = encoder.Encoder(tmp_path, False).embed(["Hi", "A longer text"], None)
        expected = model(**tokenizer("Hi", return_tensors="pt")).last_hidden_state[0, place]
    assert list(memoryview(vectors[0]).cast("f")) == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_model_that_is_not_for_embeddings_is_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="not a sentence-transformers model"):
        download_encoder(str(tiny), False, False)
    describe(tmp_path, "StaticEmbedding", "Normalize")
    with pytest.raises(ModelError, match="StaticEmbedding"):
        download_encoder(str(tmp_path), False, False)


def test_a_model_that_is_not_a_cross_encoder_is_refused(tiny):
    with pytest.raises(ModelError, match="not a cross-encoder"):
        download_reranker(str(tiny), False, False)
