"""A model's vision tower, which is transformers' own: an image in, its tokens' embeddings out."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import AutoModelForImageTextToText, PreTrainedConfig

from colab_llm.errors import ModelError
from colab_llm.model.base import Model
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.fused import FusedModel
from colab_llm.model.image_processing import VISION_FAMILIES, read_image_processor
from colab_llm.model.paged import PagedModel
from colab_llm.model.quantization.reader import Reader
from colab_llm.model.tree import without_storage
from colab_llm.model.weights import OpenWeights, Weights

_OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")


class ImageFeatures(NamedTuple):
    # [tokens, 1 + layers, hidden size], in RAM: the embeddings, then what Qwen3-VL's DeepStack
    # adds after each of the first layers.
    embeddings: Tensor
    grid: tuple[int, int] | None  # the tokens' rows and columns, where positions have three axes


class VisionTower:
    def __init__(
        self,
        config: PreTrainedConfig,
        folder: Path,
        checkpoint: Checkpoint,
        reader: Reader | None,
        dtype: torch.dtype,
        open_weights: OpenWeights = Weights,
    ) -> None:
        self.family, self.device = VISION_FAMILIES[config.model_type], checkpoint.device
        self._config: Any = config
        self._processor, self._dtype = read_image_processor(folder), dtype
        self._model = _load(config, checkpoint, reader, dtype, open_weights)
        self._overflows = False  # float16 has been seen to be too narrow for it
        text: Any = config.get_text_config(decoder=True)
        self.image_token: int = self._config.image_token_id
        self.both_ways = self.family.both_ways
        if config.model_type.startswith("gemma4") and text.use_bidirectional_attention != "vision":
            self.both_ways = None

    @property
    def unsplit_tokens(self) -> int:
        """The most that a chunk must hold at once, since they attend both ways."""
        if not self.both_ways:
            return 0
        return int(
            getattr(self._processor, "max_soft_tokens", 0) or self._config.mm_tokens_per_image
        )

    def joined(self, model: Model) -> Model:
        """The text side, set up for this tower's images. Raises ModelError if it cannot be."""
        is_plain = not (self.family.mrope or self.family.both_ways)
        if isinstance(model, PagedModel) and is_plain and model.backbone is not model.tree:
            return model
        if not isinstance(model, FusedModel):
            raise ModelError("Its layers differ from those that images are built for.")
        if self.family.mrope:
            return replace(model, rope_axes=self._rope_axes(model.tree.model.rotary_emb))
        return model

    def _rope_axes(self, rotary: Any) -> Tensor:
        """For each of a head's angles, the axis of a position that turns it: time, row, column."""
        stated = rotary.config.rope_parameters.get("mrope_section")
        sections = stated or rotary.mrope_section
        axes = torch.repeat_interleave(torch.tensor(sections))
        if self.family.mrope == "interleaved":
            axes = torch.zeros(len(rotary.inv_freq), dtype=torch.long)
            for axis in (1, 2):
                axes[axis : 3 * sections[axis] : 3] = axis
        return axes.repeat(2).to(self.device)

    def before_each_matmul(self, hook: Callable[[], None]) -> None:
        for module in self._model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda *_: hook())

    @torch.inference_mode()
    def encode(self, picture: PIL.Image.Image) -> ImageFeatures:
        """Raises OverflowError if the embeddings are not finite."""
        config, options = self._config, {}
        if config.model_type == "mistral3":  # as its processor asks
            options["patch_size"] = config.vision_config.patch_size * config.spatial_merge_size
        inputs = self._processor([[picture]], return_tensors="pt", **options)
        embeddings = self._embeddings(inputs)
        if self._dtype == torch.float16 and not (self._overflows or embeddings.isfinite().all()):
            self._overflows = True
            embeddings = self._embeddings(inputs)
        if not embeddings.isfinite().all():
            raise OverflowError("the vision tower's output is not finite")
        if not self.family.mrope:
            return ImageFeatures(embeddings, None)
        _, rows, columns = (inputs["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return ImageFeatures(embeddings, (rows, columns))

    def _embeddings(self, inputs: Any) -> Tensor:
        taken = inspect.signature(self._model.get_image_features).parameters
        given = {
            name: torch.as_tensor(inputs[name]).to(self.device) for name in inputs if name in taken
        }
        with _InFloat32() if self._overflows else contextlib.nullcontext():
            given["pixel_values"] = given["pixel_values"].to(self._dtype)
            output = self._model.get_image_features(**given, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        whole = [each if isinstance(each, Tensor) else torch.cat(list(each)) for each in layers]
        return torch.stack([each.flatten(0, -2).cpu() for each in whole], 1)


def _load(
    config: PreTrainedConfig,
    checkpoint: Checkpoint,
    reader: Reader | None,
    dtype: torch.dtype,
    open_weights: OpenWeights,
) -> Any:
    """The whole model less its other parts. Quantized weights are expanded."""
    with without_storage():
        tree = AutoModelForImageTextToText.from_config(copy.deepcopy(config), dtype=torch.float32)
    weights, model = open_weights(tree, checkpoint, reader, False), tree.model.eval()
    for name in _OTHER_PARTS:
        setattr(model, name, None)
    for path, module in model.named_modules(prefix="model"):
        for name, empty in list(module.named_parameters(recurse=False)):
            stored = weights.tensor(f"{path}.{name}", empty.shape, dtype)
            setattr(module, name, nn.Parameter(stored, False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name not in module._non_persistent_buffers_set:
                buffer = weights.tensor(f"{path}.{name}", buffer.shape, buffer.dtype)
            setattr(module, name, buffer.to(weights.device))
    weights.require_tower_adapted()
    return model


class _InFloat32(TorchFunctionMode):
    """Computes in float32 on float16 weights, which are widened one at a time."""

    def __torch_function__(
        self, call: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widened(given: object) -> object:
            if isinstance(given, Tensor) and given.dtype == torch.float16:
                return given.float()
            return torch.float32 if given is torch.float16 else given

        return call(*tree_map(widened, args), **tree_map(widened, kwargs or {}))
