"""Downloads an embedding model or a reranker: only what is read, as they come in many formats."""

from collections.abc import Set
from pathlib import Path

from colab_llm.errors import ModelError
from colab_llm.hub import downloads, listing
from colab_llm.model import files
from colab_llm.model.encoder import ADVICE, OPTIONS, PROMPTS, read_modules
from colab_llm.model.reranker import require_cross_encoder


def download_encoder(name: str, with_code: bool, allow_pickles: bool) -> Path:
    source = listing.locate(name, None)
    if "modules.json" not in source.sizes:
        raise source.outage or ModelError(
            f"{name} is not a sentence-transformers model: it has no modules.json. {ADVICE}"
        )
    _fetch_small_files(source, with_code)
    folders = [path.name for _, path in read_modules(source.folder)[1:]]
    steps = {f"{each}/{file}" for each in folders for file in ("config.json", "model.safetensors")}
    return _download_weights(source, allow_pickles, steps)


def download_reranker(name: str, with_code: bool, allow_pickles: bool) -> Path:
    source = listing.locate(name, None)
    _fetch_small_files(source, with_code)
    require_cross_encoder(source.folder)
    return _download_weights(source, allow_pickles, set())


def _fetch_small_files(source: listing.Source, with_code: bool) -> None:
    names = source.sizes.keys()
    small = [*files.config_files(names, with_code), *files.text_files(names, with_code)]
    downloads.fetch(source, [*small, *names & {"modules.json", OPTIONS, PROMPTS}])


def _download_weights(source: listing.Source, allow_pickles: bool, further: Set[str]) -> Path:
    names = source.sizes.keys()
    weights = files.weight_files(names, source.folder, None, allow_pickles)
    downloads.download(source, [*weights, *names & further], lambda _: None)
    files.refuse_pointers(source.folder, weights)
    return source.folder
