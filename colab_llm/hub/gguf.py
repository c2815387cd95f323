"""Which files of a repo make up a GGUF model, and what their header says. No torch."""

import contextlib
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from colab_llm.errors import ModelError

WEIGHTS_SHARE = 0.7  # of the memory; the rest is for the cache and for working space
_FILE = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<parts>\d{5}))?\.gguf", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-_./])imatrix\.gguf|(^|/)(mtp-|\.)", re.IGNORECASE)
_UNQUANTIZED = re.compile(r"(^|[-_./])(bf|fp?)(16|32)$", re.IGNORECASE)
_GGML_MAGIC = (b"lmgg", b"fmgg", b"tjgg")
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST = 2**24  # bytes of a string, or items of an array


@dataclass(frozen=True)
class Quantization:
    name: str  # the path less its ending
    files: tuple[str, ...]  # llama.cpp is given the first, and finds the others
    size: int
    parts: int

    def fits(self, memory: int) -> bool:
        return self.size <= WEIGHTS_SHARE * memory


@dataclass(frozen=True)
class Header:
    context: int  # that it was trained for
    token_bytes: int  # of the KV cache in float16; too many for a model with sliding windows
    has_template: bool


def quantizations(sizes: Mapping[str, int]) -> list[Quantization]:
    """Those in a listing, smallest first."""
    found = defaultdict(list)
    for name in sorted(sizes):
        if (file := _FILE.fullmatch(name)) and not _NOT_A_MODEL.search(name):
            found[file["stem"], int(file["parts"] or 1)].append(name)
    each = (
        Quantization(stem, tuple(files), sum(sizes[name] for name in files), parts)
        for (stem, parts), files in found.items()
    )
    return sorted(each, key=lambda quantization: quantization.size)


def choose(sizes: Mapping[str, int], model_file: str | None, memory: int) -> Quantization:
    """The one named, by its file or as `Q4_K_M`; else the largest that fits, else the smallest."""
    there = quantizations(sizes)
    if not there:
        raise ModelError("No GGUF model is there. If it is on a branch, add --revision.")
    if model_file:
        chosen = _named(there, model_file)
    else:
        whole = [each for each in there if len(each.files) == each.parts] or there
        packed = [each for each in whole if not _UNQUANTIZED.search(each.name)] or whole
        chosen = ([each for each in packed if each.fits(memory)] or packed[:1])[-1]
    if len(chosen.files) < chosen.parts:
        raise ModelError(
            f"Only {len(chosen.files)} of the {chosen.parts} parts of {chosen.name} are there. "
            "Put all of them in one folder."
        )
    return chosen


def _named(there: list[Quantization], model_file: str) -> Quantization:
    wanted = model_file.lower().removeprefix("./")
    wanted = file["stem"] if (file := _FILE.fullmatch(wanted)) else wanted
    exact = [each for each in there if each.name.lower() == wanted]
    ending = re.compile(rf"[-./]{re.escape(wanted)}$", re.IGNORECASE)
    matching = exact or [each for each in there if ending.search(each.name)]
    if len({each.name for each in matching}) != 1:
        names = ", ".join(each.files[0] for each in matching or there)
        raise ModelError(f"{model_file} names no one file. Give --model-file one of: {names}.")
    return matching[0]


def is_ggml(names: Collection[str]) -> bool:
    return any(re.search(r"(ggml|[-_.]q\d_[01k])[^/]*\.bin$", n, re.IGNORECASE) for n in names)


def outdated(name: str) -> ModelError:
    edition = re.sub("ggml$", "GGUF", name, flags=re.IGNORECASE)
    return ModelError(
        f"{name} is in the old GGML format, which llama.cpp no longer reads. "
        f"Use the repo's GGUF edition{f', such as {edition}' if edition != name else ''}."
    )


def refuse_ggml(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) in _GGML_MAGIC:
            raise outdated(path.name)


def read_header(path: Path) -> Header:
    """The `gguf` package would take seconds over a vocabulary, and map every tensor."""
    try:
        refuse_ggml(path)
        with path.open("rb") as file:
            magic, version, _, count = struct.unpack("<4sIQQ", file.read(24))
            if magic != b"GGUF" or version < 2:
                raise ValueError
            fields = {_value(file, _STRING): _value(file, _number(file, "I")) for _ in range(count)}
        return _header(fields)
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, struct.error):
        raise ModelError(
            f"{path} cannot be read as a GGUF language model. Download it again, whole."
        ) from None


def _header(fields: Mapping[str, Any]) -> Header:
    def get(name: str, default: Any = None) -> Any:
        return fields.get(f"{fields['general.architecture']}.{name}", default)

    heads = get("attention.head_count", 0)
    most = max(heads) if isinstance(heads, list) else heads
    key = get("attention.key_length", get("embedding_length") // (most or 1))
    shared = get("attention.head_count_kv", heads)
    cached = sum(shared) if isinstance(shared, list) else shared * get("block_count")
    token_bytes = 2 * cached * (key + get("attention.value_length", key))
    return Header(int(get("context_length")), token_bytes, "tokenizer.chat_template" in fields)


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]


def _value(file: BinaryIO, kind: int) -> Any:
    if kind in _SCALARS:
        return _number(file, _SCALARS[kind])
    item = _number(file, "I") if kind == _ARRAY else None
    if (length := _number(file, "Q")) > _LONGEST or item == _ARRAY or kind > _ARRAY:
        raise ValueError
    if item is None:
        return file.read(length).decode(errors="replace")
    return [_value(file, item) for _ in range(length)]
