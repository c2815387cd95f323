"""The `plan` command: what a start would do, here or on a GPU that is named."""

from collections.abc import Iterator

from colab_llm.backends.resolve import list_model
from colab_llm.errors import SettingsError
from colab_llm.hosting import Secrets
from colab_llm.hub import gguf
from colab_llm.hub.fit import gigabytes
from colab_llm.hub.gpus import gpu_named
from colab_llm.hub.listing import Source
from colab_llm.hub.plan import Plan, plan_source
from colab_llm.kernels.device import Device
from colab_llm.settings import Settings


def describe_plan(settings: Settings, gpu: str | None) -> str:
    """Raises ModelError, saying what would fit, if the model does not."""
    if settings.upstream:
        raise SettingsError(
            "With --upstream the model runs elsewhere, so there is no plan to make."
        )
    device, remarks = _device(settings, gpu)
    if settings.engine == "vllm":  # it serves the weights as they are
        settings = settings.model_copy(update={"quantize": "none"})
    named = settings.model_copy(update={"repo_id": settings.repo_id or device.default_model})
    listed = list_model(named, Secrets().get("HF_TOKEN"))
    source = listed.source
    if listed.is_gguf:
        return "\n".join(_for_llama_cpp(source, listed.model_file, device))
    plan = plan_source(source, settings, device, device.dtype(settings.dtype))
    return "\n".join([*_for_our_engine(plan), *remarks])


def _for_our_engine(plan: Plan) -> Iterator[str]:
    branch, fit = plan.source.revision, plan.fit
    name = plan.source.name + ("" if branch in (None, "main") else f" at {branch}")
    yield f"{name} fits the {fit.device.name}, which has {gigabytes(fit.free)} free."
    yield from (f"  {label[0].upper() + label[1:]:<17}{value}" for label, value in plan.rows)
    yield from plan.choices
    yield "These are estimates. A start measures the memory, and gives the cache what is left."


def _for_llama_cpp(source: Source, wanted: str | None, device: Device) -> Iterator[str]:
    free = device.free_bytes()
    chosen = gguf.choose(source.sizes, wanted, free)
    yield f"{source.name} is in GGUF, for llama.cpp. The {device.name} has {gigabytes(free)} free."
    for each in gguf.quantizations(source.sizes):
        verdict = "fits" if each.fits(free) else "too large"
        yield f"  {gigabytes(each.size):>8}  {verdict:<9}  {each.files[0]}"
    yield f"A start takes {chosen.files[0]}. --model-file picks another."
    if device.is_gpu and not chosen.fits(free):
        yield "Some of its layers may then run on the CPU, which is slow."


def _device(settings: Settings, gpu: str | None) -> tuple[Device, list[str]]:
    if gpu is None or gpu.strip().lower() in ("cpu", "none"):
        return Device.select("cpu" if gpu else settings.device), []
    if settings.device == "cpu":
        raise SettingsError("--gpu and --device cpu disagree. Give one of them.")
    named, count = gpu_named(gpu)
    if count == 1:
        return named, []
    if settings.engine == "vllm":
        return named.times(count), []
    return named, [f"One GPU holds it. --replicas {count} runs a copy on each."]
