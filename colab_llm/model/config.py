"""A model's config.json, as transformers reads it, with the owner's options applied."""

import difflib
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from colab_llm.errors import ModelError
from colab_llm.model.files import read_json
from colab_llm.model.old_configs import modernised
from colab_llm.settings import ModelSettings

UNSTATED_CONTEXT = 2048  # ALiBi and recurrent models have no limit, and some configs give none
MOST_LAYERS = 1024
_LENGTHS = ("max_position_embeddings", "max_seq_len", "context_length", "seq_length")
# Our own readers see to quantization. An implementation may name code on the Hub, to fetch and run.
_DROPPED = ("quantization_config", "attn_implementation", "experts_implementation", "fusion_config")
_OUTPUTS = (
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("return_dict", "use_return_dict"),
)
_FIRST_FALCON = {
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
    "n_layer": "num_hidden_layers",
}


def read_config(folder: Path, settings: ModelSettings) -> PreTrainedConfig:
    """The whole config, of which a multimodal model's text side is `get_text_config`."""
    fields = _cleaned(PreTrainedConfig._decode_special_floats(read_json(folder / "config.json")))
    family = fields.pop("model_type", None) or settings.model_type
    if not family:
        raise ModelError("config.json has no model_type: give it with --model-type, such as llama.")
    if family in ("RefinedWeb", "RefinedWebModel"):  # Falcon, before transformers had it
        fields = {_FIRST_FALCON.get(name, name): value for name, value in fields.items()}
        family, fields["new_decoder_architecture"] = "falcon", family == "RefinedWeb"
    if settings.model_type not in (None, str(family).lower()):
        raise ModelError(
            f"config.json says {family}, not {settings.model_type}. Drop --model-type."
        )
    if family == "mistral" and "layer_types" in fields:  # as AutoConfig reads it
        family = "ministral"
    kind = _config_class(str(family), fields, folder, settings.trust_remote_code)
    try:
        config: PreTrainedConfig = kind(**modernised(kind, fields))
    except Exception as error:  # each field has its own validator
        raise invalid_config(error) from error
    config.name_or_path = str(folder)
    if config.is_encoder_decoder:
        raise ModelError(f"{family} is an encoder-decoder family. Pick a causal language model.")
    _require_sound_values(config)
    if settings.compress_pos_emb and not ropes(config):
        raise ModelError(f"This {family} model has no rope to scale. Drop --compress-pos-emb.")
    for rope in ropes(config):
        if settings.compress_pos_emb:
            rope["factor"] = settings.compress_pos_emb
            if rope["rope_type"] != "proportional":  # which has a factor of its own
                rope["rope_type"] = "linear"
        elif rope["rope_type"] == "dynamic" and not rope.get("alpha"):
            # The same within the trained length, which we keep to. Past it, cached keys go stale.
            rope["rope_type"] = "default"
    return config


def _require_sound_values(config: PreTrainedConfig) -> None:
    """transformers lets these through, to fail later without a name or to give only NaN."""
    text: Any = config.get_text_config(decoder=True)
    if not isinstance(text, PreTrainedConfig):
        raise invalid_config(ValueError(f"a {config.model_type} model has no text_config"))
    layers = getattr(text, "num_hidden_layers", None)
    if isinstance(layers, int) and not 0 < layers <= MOST_LAYERS:
        raise invalid_config(ValueError(f"num_hidden_layers is {layers}"))
    if (getattr(text, "sliding_window", None) or 0) < 0:
        raise invalid_config(ValueError("sliding_window is below 0"))
    for rope in ropes(config):
        for name in ("rope_theta", "factor"):
            value = rope.get(name)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise invalid_config(ValueError(f"the rope's {name} is {value!r}"))


def _cleaned(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _cleaned(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not name.lstrip("_").startswith(_DROPPED) and name not in _OUTPUTS
    }


def _config_class(family: str, fields: dict[str, Any], folder: Path, trusted: bool) -> Any:
    """transformers' own code wins even when the repo's is trusted: it is the one kept up."""
    if (known := family if family in CONFIG_MAPPING else family.lower()) in CONFIG_MAPPING:
        fields.pop("auto_map", None)
        return CONFIG_MAPPING[known]
    code = fields.get("auto_map")
    if not isinstance(code, dict) or not {"AutoConfig", "AutoModelForCausalLM"} <= code.keys():
        close = difflib.get_close_matches(family, CONFIG_MAPPING.keys(), 1, 0.8)
        raise ModelError(
            f"transformers does not know the {family} family. "
            + (f"Did you mean {close[0]}? Else upgrade" if close else "Upgrade")
            + " transformers, or pick another model."
        )
    if not trusted:
        raise ModelError(
            f"The {family} family needs the repo's own Python code. "
            "Read it, and add --trust-remote-code if you trust it."
        )
    try:
        return get_class_from_dynamic_module(code["AutoConfig"], folder)
    except Exception as error:
        raise failed_code(error) from error


def is_remote(config: PreTrainedConfig) -> bool:
    """Whether the model is the repo's own code, which `read_config` has found to be trusted."""
    return not type(config).__module__.startswith("transformers.")


def invalid_config(error: Exception) -> ModelError:
    return ModelError(
        f"config.json has a bad value ({cause(error)}). Mend it or try another upload."
    )


def failed_code(error: Exception) -> ModelError:
    return ModelError(
        f"The repo's own code failed ({type(error).__name__}: {cause(error)}). "
        "Install what it needs, or look for an edition that transformers builds by itself."
    )


def cause(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2].strip()


def ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The config's own rope parameters: one set, one for each type of layer, or none."""
    text = config.get_text_config(decoder=True)
    stated = None if getattr(text, "alibi", False) else getattr(text, "rope_parameters", None)
    candidates = [stated, *(stated or {}).values()]
    return [rope for rope in candidates if isinstance(rope, dict) and "rope_type" in rope]


def context_limit(config: PreTrainedConfig, wanted: int | None) -> int:
    """The context to serve, memory permitting."""
    text = config.get_text_config(decoder=True)
    trained = int(next((n for name in _LENGTHS if (n := getattr(text, name, None) or 0) > 0), 0))
    if not trained or text.model_type == "rwkv":
        return wanted or trained or UNSTATED_CONTEXT
    # Configs disagree on whether max_position_embeddings counts the scaling, so going past it
    # has to be asked for.
    scaled = (
        int((rope.get("original_max_position_embeddings") or trained) * (rope.get("factor") or 1))
        for rope in ropes(config)
        if rope["rope_type"] in ("linear", "yarn")
    )
    reach = max([trained, *scaled])
    if wanted and wanted > reach:
        hint = (
            ", or add --compress-pos-emb if the model was tuned for that" if ropes(config) else ""
        )
        raise ModelError(f"--max-seq-len is past this model's {reach} tokens. Lower it{hint}.")
    return wanted or trained
