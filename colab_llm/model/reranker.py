"""A cross-encoder, which scores a query and a document together, run on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from colab_llm.errors import ModelError
from colab_llm.model import files
from colab_llm.model.encoder import PROMPTS
from colab_llm.model.tokenizer import read_tokenizer

ADVICE = "Give --rerank-model another, such as cross-encoder/ms-marco-MiniLM-L6-v2."


def require_cross_encoder(folder: Path) -> None:
    config = files.read_json(folder / "config.json")
    classifies = any("SequenceClassification" in name for name in config.get("architectures", []))
    if not classifies or len(config.get("id2label") or range(config.get("num_labels", 2))) != 1:
        raise ModelError(f"It is not a cross-encoder that gives one score. {ADVICE}")


class Reranker:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._tokenizer = read_tokenizer(folder, trust_remote_code)
        self._model, report = AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # they would be random
            raise ModelError(f"The reranker's weights do not fit its config. {ADVICE}")
        config, longest = self._model.config, self._tokenizer.model_max_length
        self._context = min(longest, getattr(config, "max_position_embeddings", longest))
        self._activation = _activation(files.read_json(folder / PROMPTS), config.to_dict())

    def score(
        self, documents: Sequence[str], query: str, keep: int | None
    ) -> tuple[list[float], int]:
        """Each document's score, and the count of all tokens. A pair that is too long is cut."""
        if keep and keep < self._context:
            documents = [self._start_of(document, keep) for document in documents]
        batch = self._tokenizer(
            [query] * len(documents),
            list(documents),
            padding=True,
            truncation=True,
            max_length=self._context,
            return_tensors="pt",
        )
        scores = self._activation(self._model(**batch).logits[:, 0])
        return scores.tolist(), int(batch["attention_mask"].sum())

    def _start_of(self, text: str, tokens: int) -> str:
        options = {"add_special_tokens": False, "return_offsets_mapping": True}
        spans = self._tokenizer(text, truncation=True, max_length=tokens, **options)
        return text[: max((end for _, end in spans["offset_mapping"]), default=0)]


def _activation(saved: dict[str, Any], config: dict[str, Any]) -> nn.Module:
    """The one that sentence-transformers applies. Its versions have kept it in three places."""
    name = (
        saved.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    activation: nn.Module = getattr(nn, name.rpartition(".")[2])()
    return activation
