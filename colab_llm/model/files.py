"""Which files of a repo or folder make up the model."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from colab_llm.errors import ModelError

_INDEXES = {"safetensors": "model.safetensors.index.json", "bin": "pytorch_model.bin.index.json"}
_QUANTIZERS = {"quant_config.json", "quantize_config.json"}
_CONFIGS = {"config.json", "hf_quant_config.json", *_QUANTIZERS, *_INDEXES.values()}
_TEXT = {
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_OLD_TOKENIZER = re.compile(r"merges\.txt|tekken\.json|[^/]*(vocab[^/]*|\.model|\.tiktoken)")
_WEIGHTS = re.compile(
    r"(?!\.|adapter_|optimizer|scheduler|training_args|[^/]*ggml)"
    r"(?P<stem>[^/]+?)(?:-(?P<shard>\d+)-of-(?P<shards>\d{1,5}))?\.(?P<kind>safetensors|bin|pt)"
)
_POINTER = b"version https://git-lfs"
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class _Variant(NamedTuple):
    stem: str
    kind: str
    shards: int


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file: empty if there is none."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, RecursionError, ValueError) as error:
        raise ModelError(f"{path} is not JSON ({error}). Mend it or download it again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object. Mend it or download it again.")
    return content


def read_header(stream: BinaryIO) -> Any:
    """Of a safetensors file. The stream is left where the tensors' bytes begin."""
    length = int.from_bytes(stream.read(8), "little")
    return json.loads(stream.read(length if length < _LONGEST_HEADER else 0))


def config_files(names: Collection[str], with_code: bool) -> list[str]:
    """The small files that a plan is made from."""
    code = [name for name in names if with_code and name.endswith(".py") and "/" not in name]
    return [*sorted(_CONFIGS.intersection(names)), *code]


def text_files(names: Collection[str], with_code: bool) -> list[str]:
    """The tokenizer, its templates and the sampling defaults."""
    old = with_code or "tokenizer.json" not in names  # a repo's own code reads its own files
    return [
        name
        for name in names
        if name in _TEXT
        or name.startswith("additional_chat_templates/")
        or (old and _OLD_TOKENIZER.fullmatch(name))
    ]


def refuse_pointers(folder: Path, names: Collection[str]) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    for path in (folder / name for name in names):
        if path.exists() and path.stat().st_size < 1024 and path.read_bytes().startswith(_POINTER):
            raise ModelError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its folder, or give the model's Hub id."
            )


def refuse_broken_links(folder: Path) -> None:
    """A snapshot copied out of the Hub's cache holds only links, to files that stayed there."""
    for path in sorted(folder.iterdir()):
        if (path.name in _CONFIGS | _TEXT or _WEIGHTS.fullmatch(path.name)) and not path.exists():
            raise ModelError(
                f"{path} is a link to a file that is not there. "
                "Copy the model again with `cp -rL`, or give its Hub id."
            )


def stored_bytes(sizes: Mapping[str, int]) -> int:
    """The size of the largest variant, by the listing alone: 0 if there are no weights."""
    return max((sum(map(sizes.__getitem__, v)) for v in _variants(sizes).values()), default=0)


def weight_files(
    names: Collection[str], folder: Path, basename: str | None, allow_pickles: bool
) -> list[str]:
    """One variant's files among `names`. `folder` holds the config files already."""
    variants = _variants(names)
    stems = ", ".join(sorted({variant.stem for variant in variants}))
    matching = [
        v for v in variants if basename in (None, v.stem, f"{v.stem}.{v.kind}", *variants[v])
    ]
    if not matching:
        raise ModelError(f"No weights are named {basename}. Give --model-basename one of: {stems}.")
    choices = [v for v in matching if v.kind == "safetensors"]
    if not (choices or allow_pickles):
        raise ModelError(
            "The weights are pickles (.bin or .pt). Add --safetensor false to read their tensors."
        )
    choices = _likeliest(choices or matching, names, folder)
    indexed = [] if basename else _indexed(names, folder, choices[0].kind)
    # An index may add files to the usual ones, or be all that joins files with odd names.
    if indexed and (len(choices) > 1 or set(indexed) >= set(variants[choices[0]])):
        return indexed
    if len({variant.stem for variant in choices}) > 1:
        raise ModelError(f"There are several models. Give --model-basename one of: {stems}.")
    chosen = max(choices, key=lambda variant: len(variants[variant]) >= variant.shards)
    _require_every_shard(variants[chosen], chosen.shards)
    return variants[chosen]


def _variants(names: Collection[str]) -> dict[_Variant, list[str]]:
    variants = defaultdict(list)
    for name in sorted(names):
        if file := _WEIGHTS.fullmatch(name):
            variants[_Variant(file["stem"], file["kind"], int(file["shards"] or 1))].append(name)
    return variants


def _likeliest(choices: list[_Variant], names: Collection[str], folder: Path) -> list[_Variant]:
    hint = read_json(folder / "quantize_config.json").get("model_file_base_name")
    # Mistral's repos hold the model a second time, under its own names for the tensors. Those of
    # 2023 may hold the unquantized one too.
    quantized = not _QUANTIZERS.isdisjoint(names)
    copies = ("consolidated", "pytorch_model") if quantized else ("consolidated",)
    choices = [variant for variant in choices if not variant.stem.startswith(copies)] or choices
    for stem in (hint, "model", "output", "pytorch_model"):  # ExLlamaV2 writes `output`
        if usual := [variant for variant in choices if variant.stem == stem]:
            return usual
    return choices


def _indexed(names: Collection[str], folder: Path, kind: str) -> list[str]:
    """The files that the index lists. Converters copy the index of the model that they read."""
    path = folder / _INDEXES.get(kind, _INDEXES["bin"])
    places = read_json(path).get("weight_map", {})
    if not isinstance(places, dict):
        raise ModelError(f"{path} has no map of tensors to files. Delete it or download it again.")
    listed = set(map(str, places.values()))
    if listed.isdisjoint(names):
        return []
    if absent := listed.difference(names):
        raise ModelError(
            f"{min(absent)} is missing, though {path.name} lists it. "
            "Download the model again, or try another upload."
        )
    return sorted(listed)


def _require_every_shard(files: list[str], shards: int) -> None:
    if len(files) < shards and (first := _WEIGHTS.fullmatch(files[0])):
        start, end = first.span("shard")
        whole = (
            f"{files[0][:start]}{n:0{end - start}}{files[0][end:]}" for n in range(1, shards + 1)
        )
        raise ModelError(
            f"{next(name for name in whole if name not in files)} is missing: only {len(files)} of "
            f"the {shards} shards are there. Download the model again, or try another upload."
        )
