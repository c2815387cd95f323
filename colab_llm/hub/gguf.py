"""Which files of a repo make up a GGUF model, and what their header says. No torch."""

import contextlib
import math
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from colab_llm.errors import ModelError

WEIGHTS_SHARE = 0.7  # of the memory, where there is a choice: the rest is for a long context
_FILE = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<parts>\d{5}))?\.gguf", re.IGNORECASE)
_LEAST_ROOM = 2_500_000_000  # bytes beside the weights, for working space and a short cache
# llama.cpp's own words for files that go beside a model: projectors and draft heads. It matches
# them by case, so `Qwen3.6-MTP-Q4_K_M.gguf` is a model.
_SIDECAR = re.compile(r"(?i:mmproj)|mtp-|dflash-|eagle3-|dspark-")
_QUANTIZED = re.compile(r"q\d", re.IGNORECASE)
_UNQUANTIZED = re.compile(r"(^|[-_./])(bf|fp?)(16|32)$", re.IGNORECASE)
_FLOAT16 = re.compile(r"(?<!b)fp?16", re.IGNORECASE)
# The words of a file's name that say how it is stored, and not which model it is.
_TAGS = re.compile(r"mmproj|(?<![a-z0-9])(ud|i1|imat|[it]?q\d\w*|(bf|fp?|mxfp)\d+\w*)(?![a-z0-9])")
_GGML_MAGIC = (b"lmgg", b"fmgg", b"tjgg")
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MICRO_BATCH, _CELL_PADDING = 512, 256  # llama.cpp adds one to a window, and rounds up to the other
# Where a header has a window and no pattern, llama.cpp gives every nth layer the whole context.
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
} | dict.fromkeys(
    ("afmoe", "cohere2", "exaone-moe", "laguna", "mellum", "muse-glimmer", "olmo2"), 4
)
_MOST_LAYERS = 4096
_LONGEST = 2**24  # bytes of a string, or items of an array


@dataclass(frozen=True)
class Quantization:
    name: str  # the path less its ending
    files: tuple[str, ...]  # llama.cpp is given the first, and finds the others
    size: int
    parts: int

    def fits(self, memory: int) -> bool:
        return self.leaves_room(memory) or self.size + _LEAST_ROOM <= memory

    def leaves_room(self, memory: int) -> bool:
        return self.size <= WEIGHTS_SHARE * memory


@dataclass(frozen=True)
class Header:
    context: int  # that it was trained for
    token_bytes: int  # of the KV cache in float16, in the layers that keep the whole context
    has_template: bool
    slot_bytes: int = 0  # what a slot takes at any context: sliding windows and recurrent state

    def slots_in(self, room: int, most: int) -> int:
        """As many as leave half of a cache of `room` bytes for their contexts."""
        return max(1, min(most, room // 2 // max(self.slot_bytes, 1)))

    def tokens_in(self, room: int, slots: int) -> int:
        return max(room - slots * self.slot_bytes, 0) // max(self.token_bytes, 1)


def quantizations(sizes: Mapping[str, int]) -> list[Quantization]:
    """The models in a listing, smallest first."""
    candidates = [each for each in _all_files(sizes) if not _SIDECAR.search(Path(each.name).name)]
    models = [each for each in candidates if "imatrix" not in Path(each.name).name.lower()]
    # Some uploaders put the word in the name of every model that was made with such a matrix.
    return models or [each for each in candidates if _QUANTIZED.search(Path(each.name).name)]


def _all_files(sizes: Mapping[str, int]) -> list[Quantization]:
    found = defaultdict(list)
    for name in sorted(sizes):
        if (file := _FILE.fullmatch(name)) and not re.search(r"(^|/)\.", name):
            found[file["stem"], int(file["parts"] or 1)].append(name)
    each = (
        Quantization(stem, tuple(files), sum(sizes[name] for name in files), parts)
        for (stem, parts), files in found.items()
    )
    return sorted(each, key=lambda quantization: quantization.size)


def choose(sizes: Mapping[str, int], model_file: str | None, memory: int) -> Quantization:
    """The one named, by file or as `Q4_K_M`; else the largest to leave room, else the smallest."""
    there = quantizations(sizes)
    by_path = [each for each in _all_files(sizes) if model_file in each.files]
    if not (there or by_path):
        raise ModelError("No GGUF model is there. If it is on a branch, add --revision.")
    if by_path:  # whatever its name suggests
        chosen = by_path[0]
    elif model_file:
        chosen = _named(there, model_file)
    else:
        whole = [each for each in there if len(each.files) == each.parts] or there
        packed = [each for each in whole if not _UNQUANTIZED.search(each.name)] or whole
        roomy = [each for each in packed if each.leaves_room(memory)]
        chosen = roomy[-1] if roomy else packed[0]
    if len(chosen.files) < chosen.parts:
        raise ModelError(
            f"Only {len(chosen.files)} of the {chosen.parts} parts of {chosen.name} are there. "
            "Put all of them in one folder."
        )
    return chosen


def projector_for(sizes: Mapping[str, int], model: Quantization) -> Quantization | None:
    """The model's `mmproj`, with which it sees: in float16 where there is a choice.

    Where several models lie side by side, a projector must bear this one's name.
    """
    projectors = [each for each in _all_files(sizes) if "mmproj" in Path(each.name).name.lower()]
    if len(set(map(_bare_name, quantizations(sizes)))) > 1:
        projectors = [each for each in projectors if _bare_name(each) == _bare_name(model)]
    return min(projectors, key=lambda each: not _FLOAT16.search(each.name), default=None)


def _bare_name(file: Quantization) -> str:
    return re.sub(r"[\W_]", "", _TAGS.sub("", Path(file.name).name.lower()))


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
    """With the cache counted layer by layer, as llama.cpp lays it out."""
    architecture = fields["general.architecture"]

    def get(name: str, default: Any = None) -> Any:
        return fields.get(f"{architecture}.{name}", default)

    depth, context = min(get("block_count"), _MOST_LAYERS), int(get("context_length"))
    heads = get("attention.head_count", 0)
    most_heads = max(heads) if isinstance(heads, list) else heads
    key = get("attention.key_length", get("embedding_length") // (most_heads or 1))
    width = key + get("attention.value_length", key)
    window_key = get("attention.key_length_swa")
    window_width = (
        window_key + get("attention.value_length_swa", window_key) if window_key else width
    )
    kv_heads = get("attention.head_count_kv", heads)
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * depth

    window = get("attention.sliding_window", 0)
    pattern = get("attention.sliding_window_pattern", _WINDOW_PERIODS.get(architecture, 1))
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern != 0 for layer in range(depth)]
    cells = math.ceil(min(window + _MICRO_BATCH, context) / _CELL_PADDING) * _CELL_PADDING
    state = 4 * get("ssm.inner_size", 0) * (get("ssm.state_size", 0) + get("ssm.conv_kernel", 0))

    token_bytes = slot_bytes = 0
    for layer in range(depth - int(get("attention.shared_kv_layers", 0))):
        if (layer + 1) % get("full_attention_interval", 1) or not kv_heads[layer]:
            slot_bytes += state
        elif window and pattern[layer]:
            slot_bytes += 2 * kv_heads[layer] * window_width * cells
        else:
            token_bytes += 2 * kv_heads[layer] * width
    return Header(context, token_bytes, "tokenizer.chat_template" in fields, slot_bytes)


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
