"""How a model's makers want it sampled, and what ends its answers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from colab_llm.errors import ModelError
from colab_llm.generation import Sampling
from colab_llm.model.files import read_json

_T = TypeVar("_T")
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical",
    "repetition_penalty": "repetition_penalty",
}
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1e6),
    "min_p": (0, 1),
    "typical": (0, 1e6),
    "repetition_penalty": (1e-6, 1e6),
}
# transformers' generate() acts on these too. Each has the value that turns it off, beside 0.
_NOT_APPLIED = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "sequence_bias": 0,
    "forced_bos_token_id": 0,
    "exponential_decay_length_penalty": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": 0,
    "guidance_scale": 1,
    "num_beams": 1,
    "watermarking_config": 0,
}


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    end_tokens: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # for the owner


@dataclass(frozen=True)
class _ConfigFile:
    name: str
    fields: dict[str, Any]

    def read(self, key: str, kind: type[_T], default: _T) -> _T:
        """As people type it too: `5.0` and `"5"` for 5, and `"false"` for false."""
        if (value := self.fields.get(key)) is None:
            return default
        if isinstance(value, str):
            value = value.strip()
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise self.bad(key) from None

    def read_list(self, key: str, kind: type[list[_T]]) -> list[_T]:
        """One item may stand for a list of it."""
        value = self.fields.get(key)
        items = value if isinstance(value, list) else [value]
        listed = replace(self, fields={key: [item for item in items if item is not None]})
        return listed.read(key, kind, [])

    def bad(self, key: str) -> ModelError:
        return ModelError(f"{self.name} has a bad {key}. Mend or remove it.")


def read_defaults(folder: Path) -> Defaults:
    """Raises ModelError."""
    model = _ConfigFile("config.json", read_json(folder / "config.json"))
    text_config = model.fields.get("text_config")
    text_model = _ConfigFile(model.name, text_config if isinstance(text_config, dict) else {})
    if (path := folder / "generation_config.json").exists():
        generation = _ConfigFile(path.name, read_json(path))
    else:  # older repos keep these fields in the model's own config
        given = {key: value for key, value in model.fields.items() if value is not None}
        generation = _ConfigFile(model.name, text_model.fields | given)

    # Uploads disagree with themselves, so any file's end token ends an answer.
    end_tokens = frozenset(
        token
        for config in (generation, model, text_model)
        for token in config.read_list("eos_token_id", list[int])
        if token >= 0
    )
    bad_words = generation.read_list("bad_words_ids", list[list[int]])
    banned = {word[0] for word in bad_words if len(word) == 1} - end_tokens
    banned.update(generation.read_list("suppress_tokens", list[int]))
    sampling = replace(
        _sampling(generation),
        suppress_tokens=tuple(sorted(banned)),
        begin_suppress_tokens=tuple(generation.read_list("begin_suppress_tokens", list[int])),
    )
    stop_strings = tuple(generation.read_list("stop_strings", list[str]))

    fields = generation.fields
    left_out = [key for key, off in _NOT_APPLIED.items() if fields.get(key) and fields[key] != off]
    if any(len(word) > 1 for word in bad_words):
        left_out.append("bad_words_ids of several tokens")
    note = f"{generation.name} asks for what this server does not apply: {', '.join(left_out)}."
    return Defaults(sampling, end_tokens, stop_strings, (note,) if left_out else ())


def _sampling(config: _ConfigFile) -> Sampling:
    given: dict[str, Any] = {}
    for key, ours in _SAMPLING_FIELDS.items():
        neutral = getattr(Sampling(), ours)
        given[ours] = config.read(key, type(neutral), neutral)
        if ours in _RANGES and not _RANGES[ours][0] <= given[ours] <= _RANGES[ours][1]:
            raise config.bad(key)
    if not config.read("do_sample", bool, default=True):
        given["temperature"] = 0
    # Values past these turn a filter off.
    given["top_k"] = max(given["top_k"], 0)
    given["top_p"], given["typical"] = min(given["top_p"], 1.0), min(given["typical"], 1.0)
    return Sampling(**given)
