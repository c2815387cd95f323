"""Downloads an embedding model."""

from pathlib import Path

from colab_llm.errors import ModelError
from colab_llm.hub import downloads, listing
from colab_llm.model import files
from colab_llm.model.encoder import ADVICE, OPTIONS, PROMPTS, read_modules


def download_encoder(name: str, with_code: bool, allow_pickles: bool) -> Path:
    """Only what Encoder reads: such repos hold the weights in many formats."""
    source = listing.locate(name, None)
    if "modules.json" not in source.sizes:
        raise source.outage or ModelError(
            f"{name} is not a sentence-transformers model: it has no modules.json. {ADVICE}"
        )
    names = source.sizes.keys()
    small = [*files.config_files(names, with_code), *files.text_files(names, with_code)]
    downloads.fetch(source, ["modules.json", *small, *names & {OPTIONS, PROMPTS}])
    folders = [path.name for _, path in read_modules(source.folder)[1:]]
    steps = {f"{each}/{file}" for each in folders for file in ("config.json", "model.safetensors")}
    weights = files.weight_files(names, source.folder, None, allow_pickles)
    downloads.download(source, [*weights, *names & steps], lambda _: None)
    files.refuse_pointers(source.folder, weights)
    return source.folder
