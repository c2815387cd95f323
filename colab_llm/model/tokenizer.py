"""Reads a repo's tokenizer, with the repairs that old and hand-edited uploads need."""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

from colab_llm.errors import ModelError
from colab_llm.model.files import read_json, text_files

# transformers would check the whole of config.json, and refuse values that older tools took.
_OF_THE_CONFIG = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_LLAMAS = ("llama", "codellama", "mistral", "mixtral")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def import_transformers() -> None:
    """It takes seconds, so it is best begun early, and off the server's loop."""
    importlib.import_module("transformers.models.auto.tokenization_auto")


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Raises ModelError."""
    try:
        with tempfile.TemporaryDirectory() as copy:
            return _read(folder, Path(copy), trust_remote_code)
    except ModelError:
        raise
    except ImportError as error:
        detail = str(error).strip().partition("\n")[0]
        raise ModelError(f"The tokenizer needs a package that is missing. {detail}") from error
    except Exception as error:  # whatever a malformed file makes the library raise
        if "trust_remote_code" in str(error):
            raise ModelError(
                "The tokenizer is the repo's own code. To run it, add --trust-remote-code."
            ) from error
        for name in text_files([file.name for file in folder.glob("*.json")], with_code=False):
            read_json(folder / name)  # which names the file
        raise ModelError(
            f"The tokenizer in {folder} cannot be read ({type(error).__name__}). "
            "Copy the base model's tokenizer.json and tokenizer_config.json there."
        ) from error


def _read(folder: Path, copy: Path, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    if not (folder / "tokenizer.json").exists() and any(folder.glob("*.model")):
        _require_protobuf()
    _copy_without_boms(folder, copy)
    model, config = read_json(folder / "config.json"), read_json(folder / "tokenizer_config.json")
    model = {key: model[key] for key in _OF_THE_CONFIG if model.get(key)}
    kind = config.get("tokenizer_class") or model.get("model_type")
    if not (trusted and "auto_map" in config) and str(kind).lower().startswith(_LLAMAS):
        whole = read_json(folder / "tokenizer.json")
        config = _mend_llama(config, whole)
        if not whole and (copy / "tokenizer.model").exists():
            config = _convert(copy) | {k: v for k, v in config.items() if v is not None}
            # The converted file needs one of these classes, which a family could overrule.
            named = "CodeLlama" if str(kind).startswith("CodeLlama") else "Llama"
            model, config["tokenizer_class"] = {}, f"{named}Tokenizer"
        (copy / "tokenizer_config.json").write_text(json.dumps(config))
    (copy / "config.json").write_text(json.dumps(model))
    tokenizer: Any = AutoTokenizer.from_pretrained(copy, trust_remote_code=trusted)
    # transformers no longer reads this setting where there is a tokenizer.json.
    if config.get("add_bos_token") and tokenizer.bos_token and not tokenizer.encode(""):
        tokenizer.add_bos_token = True
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(folder)
    return tokenizer


def _processors_template(folder: Path) -> str | None:
    """Multimodal repos may keep theirs where only transformers' processor looks."""
    for name in ("chat_template.json", "processor_config.json"):
        template = read_json(folder / name).get("chat_template")
        if template and isinstance(template, str):
            return template
    return None


def _copy_without_boms(folder: Path, copy: Path) -> None:
    """All but config.json. transformers refuses a BOM in JSON, and keeps a template's."""
    files = {file.name: file for file in folder.iterdir() if file.name != "config.json"}
    for name in text_files(files, with_code=True):
        if name.endswith((".json", ".jinja", ".txt")):
            with files[name].open("rb") as stream:
                encoding = json.detect_encoding(stream.read(4))
            (copy / name).write_text(files.pop(name).read_text(encoding), "utf-8")
    for name, file in files.items():
        (copy / name).symlink_to(file.absolute())


def _require_protobuf() -> None:
    """sentencepiece does not declare the protobuf that it needs: 0.2.3 fails below 7.36."""
    try:
        importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    except Exception as error:
        raise ModelError(
            "The model has no tokenizer.json, and the installed sentencepiece and protobuf, which "
            "would read its tokenizer.model, do not work together. "
            "Run `pip install sentencepiece==0.2.2`, or upgrade protobuf."
        ) from error


def _mend_llama(config: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """The first conversions of 2023 left their tokens blank, and misspelt the class."""
    mended = {key: _LLAMA_TOKENS.get(key, "") if v == "" else v for key, v in config.items()}
    if config.get("tokenizer_class") == "LLaMATokenizer":
        mended["tokenizer_class"] = "LlamaTokenizer"
    if "ByteLevel" in str(whole.get("decoder")):
        # DeepSeek's. As a Llama's, transformers 5.21 would drop all white space.
        mended["tokenizer_class"] = "TokenizersBackend"
    return mended


def _convert(copy: Path) -> dict[str, Any]:
    """Writes a tokenizer.json, and gives the defaults for its config.

    transformers would rank the merges by id and not by score, and so split indents wrongly.
    """
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Tokenizer, models

    proto: Any = sentencepiece_model_pb2
    model = proto.ModelProto.FromString((copy / "tokenizer.model").read_bytes())
    if model.trainer_spec.model_type == proto.TrainerSpec.BPE:
        ids = {piece.piece: token for token, piece in enumerate(model.pieces)}
        normal = [piece for piece in model.pieces if piece.type == piece.NORMAL]
        words = [piece.piece for piece in sorted(normal, key=lambda p: (-p.score, -len(p.piece)))]
        halves = ((word[:at], word[at:]) for word in words for at in range(len(word) - 1, 0, -1))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        bare = Tokenizer(models.BPE(ids, merges, byte_fallback=True))  # the class adds the rest
        bare.add_special_tokens([p.piece for p in model.pieces if p.type == p.CONTROL])
        bare.add_tokens([p.piece for p in model.pieces if p.type == p.USER_DEFINED])
        bare.save(str(copy / "tokenizer.json"))
    padded = model.normalizer_spec.add_dummy_prefix
    return _LLAMA_TOKENS | {"add_bos_token": True, "add_prefix_space": padded}
