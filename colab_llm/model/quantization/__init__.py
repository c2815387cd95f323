"""One module for each quantized format, and the choice between them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from colab_llm.errors import ModelError
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.files import read_json
from colab_llm.model.quantization import awq, bitsandbytes, compressed, exl2, exl3, fp8, gptq
from colab_llm.model.quantization.reader import Reader, unsupported, word

_FORMATS: Mapping[str, Callable[[Mapping[str, Any]], Reader]] = {
    "gptq": gptq.Gptq,
    "awq": awq.Awq,
    "compressed-tensors": compressed.CompressedTensors,
    "fp8": fp8.Fp8,
    "bitsandbytes": bitsandbytes.Bitsandbytes,
    "exl2": lambda _: exl2.Exl2(),
    "exl3": exl3.Exl3,
}
_TELLTALES = (
    *("qweight", "B", "weight_packed", "weight_scale", "weight_scale_inv"),
    *("q_weight", "trellis", "weight.absmax", "SCB"),
)


def reader_for(folder: Path) -> Reader | None:
    """None for an unquantized model. It needs the small files alone, so it can refuse early."""
    model = read_json(folder / "config.json")
    if not isinstance(text := model.get("text_config") or model, dict):
        raise ModelError(f"The text_config in {folder / 'config.json'} is no object. Mend it.")
    for method, config in (
        ("", model.get("quantization_config")),
        ("", text.get("quantization_config")),
        ("", model.get("compression_config")),  # compressed-tensors, until late 2024
        ("gptq", read_json(folder / "quantize_config.json")),
        ("awq", read_json(folder / "quant_config.json")),
    ):
        if not config:
            continue
        try:
            method = word(config, "quant_method") or _unnamed(config) or method
            if method == "mxfp4":  # only stacks of experts are in it, and `Weights` reads those
                return None
            if method not in _FORMATS:
                raise unsupported(method or "a format that its config does not name")
            family = word(text, "model_type")
            if method == "exl3" and family in exl3.RESCALED_FAMILIES:
                raise unsupported(f"EXL3's rescaled experts for {family}")
            return _FORMATS[method](config)
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(
                f"The quantization settings in {folder} are malformed ({error}). "
                "Mend its config.json or download it again."
            ) from error
    if (folder / "hf_quant_config.json").exists():
        raise unsupported("modelopt")
    return None


def reader_by_tensors(checkpoint: Checkpoint) -> Reader | None:
    """For a model whose configs name no format, as EXL2's and GPTQ-for-LLaMa's of 2023."""
    endings = {name.rpartition(".")[2]: name for name in checkpoint.names}
    if codes := endings.get("qweight"):
        scales = codes.removesuffix("qweight") + "scales"
        # AWQ has these names too, but packs its outputs or has them first.
        is_gptq = checkpoint.shape(codes)[1:] == checkpoint.shape(scales)[1:]
        return gptq.Gptq({}) if is_gptq else None
    if "q_weight" in endings:
        return exl2.Exl2()
    return exl3.Exl3({}) if "trellis" in endings else None


def looks_quantized(checkpoint: Checkpoint, module: str) -> bool:
    """Whether `module` has the tensors of any quantized format, whatever the configs say."""
    return any(f"{module}.{name}" in checkpoint for name in _TELLTALES)


def _unnamed(config: Mapping[str, Any]) -> str | None:
    """Tools of 2023 and early ModelOpt wrote no `quant_method`, and MLX writes none."""
    if "load_in_4bit" in config or "load_in_8bit" in config:
        return "bitsandbytes"
    if "quant_algo" in config:
        return "modelopt"
    return "gptq" if "desc_act" in config else None
