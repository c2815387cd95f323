"""What a PEFT adapter's folder says of it. Nothing here imports torch."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from colab_llm.errors import ModelError
from colab_llm.model.files import read_json

CONFIG = "adapter_config.json"
MERGE = "Merge it into its base with peft's merge_and_unload(), and serve that."
# Fields that make a LoRA compute something else, with the method's name.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow",
    "layer_replication": "LoRA with replicated layers",
    "lora_bias": "LoRA with a bias (lora_bias)",
    "target_parameters": "LoRA on bare parameters, such as experts (target_parameters)",
}
# These change the base's weights before training, and the adapter does not hold the change.
_BASE_CHANGERS = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "loftq": "LoftQ"}
_BASE_CHANGERS |= {"lora_ga": "LoRA-GA"}
_WHOLE_MODEL = re.compile(r"(pytorch_)?model[^/]*\.(safetensors|bin)")


def is_adapter(names: Collection[str]) -> bool:
    """A merged model may have been uploaded over its adapter, which must not count twice."""
    return CONFIG in names and not ("config.json" in names and any(map(_WHOLE_MODEL.match, names)))


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).exists() for name in names)


class AdapterConfig(BaseModel):
    """The defaults are peft's. A module's rank is that of its matrices."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """Raises ModelError for any method but LoRA."""
        fields = read_json(folder / CONFIG)
        methods = [str(fields.get("peft_type") or "LORA").upper()]
        methods += [title for field, title in _VARIANTS.items() if fields.get(field)]
        start = str(fields.get("init_lora_weights")).lower()
        methods += [title for word, title in _BASE_CHANGERS.items() if start.startswith(word)]
        if methods != ["LORA"]:
            method = methods[1] if methods[0] == "LORA" else methods[0]
            is_prompt = "num_virtual_tokens" in fields  # which cannot be merged
            raise ModelError(
                f"{name} was trained with {method}, and only LoRA and rsLoRA adapters are served. "
                + ("Train a LoRA in its place." if is_prompt else MERGE)
            )
        if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
            raise ModelError(f"{name} is for the task {task}, and not for writing text.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise ModelError(f"The {CONFIG} of {name} has a bad {field}. Mend it.") from None

    def scale(self, module: str, rank: int) -> float:
        """The first pattern that matches the end of the module's path gives its alpha."""
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((rows for name, rows in indices.items() if module.endswith(name)), [])
