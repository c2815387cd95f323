"""The families that see, and transformers' own processors for their images."""

import importlib.util
import inspect
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import PIL.Image

from colab_llm.model.files import read_json

PROCESSOR_FILES = frozenset({"preprocessor_config.json", "processor_config.json"})


@dataclass(frozen=True)
class VisionFamily:
    """What a family does with images, beyond putting embeddings in its placeholders' places."""

    processor: str  # the class in transformers, after its package
    markup: tuple[str, str, str]  # a template's token for an image, with what goes around it
    mrope: Literal["sections", "interleaved"] | None = None  # how three axes share the rope
    # The layers in which an image's tokens see each other, if its config does not say otherwise.
    both_ways: Literal["all", "windowed"] | None = None


_QWEN = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_QWEN3 = VisionFamily("qwen3_vl.Qwen3VLProcessor", _QWEN, "interleaved")
_GEMMA4 = ("", "<|image|>", "")
VISION_FAMILIES = {
    "qwen2_vl": VisionFamily("qwen2_vl.Qwen2VLProcessor", _QWEN, "sections"),
    "qwen2_5_vl": VisionFamily("qwen2_5_vl.Qwen2_5_VLProcessor", _QWEN, "sections"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": VisionFamily("gemma3.Gemma3Processor", ("", "<start_of_image>", ""), None, "all"),
    "gemma4": VisionFamily("gemma4.Gemma4Processor", _GEMMA4, None, "windowed"),
    "gemma4_unified": VisionFamily("gemma4_unified.Gemma4UnifiedProcessor", _GEMMA4, None, "all"),
    "mistral3": VisionFamily("pixtral.PixtralProcessor", ("", "[IMG]", "")),
    # SmolVLM2's processor differs in videos alone, and needs a package for those.
    **dict.fromkeys(
        ("idefics3", "smolvlm"), VisionFamily("idefics3.Idefics3Processor", ("", "<image>", ""))
    ),
}


def open_picture(data: bytes, size: tuple[int, int]) -> PIL.Image.Image:
    """Of an Image's data, which has been checked."""
    picture = PIL.Image.open(io.BytesIO(data))
    return picture if picture.size == size else picture.resize(size)


def read_image_processor(folder: Path) -> Any:
    """With torchvision where that is installed, and else with Pillow."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def read_processor(folder: Path, family: VisionFamily, tokenizer: Any) -> Any:
    """For text and images alone: its parts for video and sound need further packages."""
    package, name = family.processor.split(".")
    within = f"transformers.models.{package}"
    if package == "pixtral" and not importlib.util.find_spec("torchvision"):
        # It imports a function from the module for torchvision, which that for Pillow has too.
        for_pillow = importlib.import_module(f"{within}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{within}.image_processing_pixtral", for_pillow)
    module = importlib.import_module(f"{within}.processing_{package}")
    whole = getattr(module, name)
    parameters = inspect.signature(whole).parameters
    saved = read_json(folder / "processor_config.json")
    given = {name: value for name, value in saved.items() if name in parameters}
    given |= dict.fromkeys(parameters.keys() & {"video_processor", "feature_extractor"})
    given |= {"image_processor": read_image_processor(folder), "tokenizer": tokenizer}
    partial = type(name, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return partial(**given)
