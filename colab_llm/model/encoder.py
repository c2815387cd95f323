"""An embedding model in sentence-transformers' layout, run on the CPU with transformers alone."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel

from colab_llm.errors import ContextLengthError, ModelError, RequestError
from colab_llm.model import files
from colab_llm.model.tokenizer import read_tokenizer

OPTIONS, PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
ADVICE = "Give --embedding-model another, such as sentence-transformers/all-MiniLM-L6-v2."


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1.0, len(states) + 1)
    return weights @ states / weights.sum()


# By name: its key in older configs, and what it makes of one text's states, [tokens, width].
_POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda s: s.mean(0) * len(s) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


class Encoder:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        _, (_, pooling), *rest = read_modules(folder)
        options, prompts = files.read_json(folder / OPTIONS), files.read_json(folder / PROMPTS)
        self._prefix = prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), "")
        self._lower_case = options.get("do_lower_case", False)
        self._poolings = _poolings(files.read_json(pooling / "config.json"), self._prefix)
        self._after = [_after_pooling(kind, path) for kind, path in rest]
        self._tokenizer = read_tokenizer(folder, trust_remote_code)
        self._model, report = AutoModel.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
        if any("pooler" not in name for name in report["missing_keys"]):  # they would be random
            raise ModelError(f"The embedding model's weights do not fit its config. {ADVICE}")
        longest = self._tokenizer.model_max_length
        positions = getattr(self._model.config, "max_position_embeddings", longest)
        self._context = options.get("max_seq_length") or min(longest, positions)

    def embed(self, texts: Sequence[str], keep: int | None) -> tuple[list[bytes], int]:
        """Each text's vector as little-endian float32, and the count of all their tokens."""
        if keep is not None and keep <= (added := self._tokenizer.num_special_tokens_to_add()):
            param = "truncate_prompt_tokens"
            raise RequestError(f"{param}: Input should be -1, or over {added}.", param)
        texts = [self._prefix + text for text in texts]
        batch = self._tokenizer(
            [text.lower() for text in texts] if self._lower_case else texts,
            padding=True,
            truncation=True,
            max_length=self._context + 1 if keep is None else min(keep, self._context),
            return_tensors="pt",
        )
        real = batch["attention_mask"].bool()  # [texts, tokens]
        if real.shape[1] > self._context:
            raise ContextLengthError(
                f"The embedding model takes {self._context} tokens, and a text has more. Split it "
                "into smaller chunks, or send truncate_prompt_tokens: -1 to embed its start alone.",
                "input",
            )
        if not real.any(1).all():
            raise RequestError("input: A text is empty. Leave it out.", "input")
        states = self._model(**batch).last_hidden_state
        vectors = torch.stack(list(map(self._pooled, states, real)))
        for step in self._after:
            vectors = step(vectors)
        return [row.tobytes() for row in vectors.numpy().astype("<f4")], int(real.sum())

    def _pooled(self, states: Tensor, real: Tensor) -> Tensor:
        return torch.cat([pool(states[real]) for pool in self._poolings])


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    listed = json.loads((folder / "modules.json").read_bytes())
    modules = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listed]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"} >= {*kinds[2:]}:
        raise ModelError(f"An embedding model of {', '.join(kinds)} cannot run here. {ADVICE}")
    return modules


def _poolings(config: dict[str, Any], prefix: str) -> list[Callable[[Tensor], Tensor]]:
    if not config or (prefix and not config.get("include_prompt", True)):
        raise ModelError(f"The embedding model's pooling is missing or not supported. {ADVICE}")
    older = [name for name, (key, _) in _POOLINGS.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or older or "mean"
    return [_POOLINGS[name][1] for name in ([modes] if isinstance(modes, str) else modes)]


def _after_pooling(kind: str, folder: Path) -> Callable[[Tensor], Tensor]:
    if kind == "Normalize":
        return nn.functional.normalize
    config, weights = (
        files.read_json(folder / "config.json"),
        load_file(folder / "model.safetensors"),
    )
    if config.get("use_residual"):
        raise ModelError(f"An embedding model with a residual Dense cannot run here. {ADVICE}")
    linear = nn.Linear(config["in_features"], config["out_features"], "linear.bias" in weights)
    linear.load_state_dict({name.removeprefix("linear."): w for name, w in weights.items()})
    activation = getattr(nn, config["activation_function"].rpartition(".")[2])
    return nn.Sequential(linear, activation())
