"""All that can be known, and refused, before the weights are downloaded."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedConfig

from colab_llm.errors import ModelError, SettingsError
from colab_llm.hub import downloads, failures, listing
from colab_llm.hub.adapters import PlannedAdapter
from colab_llm.hub.draft import draft_settings, require_same_tokens
from colab_llm.hub.fit import WORKING_BYTES, Fit, gigabytes
from colab_llm.hub.footprint import EMBEDDER_RUNTIME_BYTES, EmbedderFootprint, Footprint
from colab_llm.kernels.device import Device
from colab_llm.model import files
from colab_llm.model.adapter_config import is_adapter
from colab_llm.model.config import context_limit, read_config, ropes
from colab_llm.model.image_processing import PROCESSOR_FILES, VISION_FAMILIES
from colab_llm.model.quantization import reader_for
from colab_llm.model.quantization.reader import Reader
from colab_llm.settings import ModelSettings, repo_and_revision

ROOMY_CONTEXT = 8192  # a branch with more bits is not worth a context shorter than this


@dataclass(frozen=True)
class Plan:
    source: listing.Source
    config: PreTrainedConfig
    reader: Reader | None
    files: list[str]
    headers: listing.Headers | None  # of those files, if they have any
    context: int  # memory permitting
    fit: Fit
    draft: "Plan | None"
    embedders: tuple[EmbedderFootprint, ...]  # the embedding model and the reranker
    choices: tuple[str, ...] = ()  # what was chosen for the owner, and why
    fine_tune: PlannedAdapter | None = None  # that of --repo-id. `source` is then its base
    adapters: tuple[PlannedAdapter, ...] = ()  # beside the base

    @property
    def name(self) -> str:
        return self.fine_tune.name if self.fine_tune else self.source.name

    @property
    def all_adapters(self) -> tuple[PlannedAdapter, ...]:
        return (self.fine_tune,) if self.fine_tune else self.adapters

    @property
    def downloads(self) -> list["Plan | PlannedAdapter"]:
        """What the engine reads. The small ones come first."""
        return [*self.all_adapters, *self.with_draft]

    @property
    def quantize(self) -> bool:
        """Plain weights are packed to 4 bits as they load."""
        return self.fit.quantize

    @property
    def with_draft(self) -> list["Plan"]:
        return [self, self.draft] if self.draft else [self]

    @property
    def rows(self) -> list[tuple[str, str]]:
        models = [*self.downloads, *self.embedders]
        stored = sum(each.source.sizes[name] for each in models for name in each.files)
        missing = any(each.source.missing(each.files) for each in models)
        coming = "" if missing else ", there already"
        return [*self.fit.rows(), ("disk", gigabytes(stored) + coming)]

    @property
    def notes(self) -> tuple[str, ...]:
        """For the owner: what was chosen for them, and the plan."""
        figures = "; ".join(f"{label} {value}" for label, value in self.rows)
        device = f"{self.fit.device.name} ({gigabytes(self.fit.free)} free)"
        return (*self.choices, f"The plan for the {device}, estimated: {figures}.")


_Planner = Callable[[listing.Source], Plan]


def plan_model(settings: ModelSettings, device: Device, dtype: torch.dtype) -> Plan:
    """Downloads the small files alone. Raises ModelError if the model cannot be served."""
    source = listing.locate(settings.repo_id or device.default_model, settings.revision)
    plan = plan_source(source, settings, device, dtype)
    for each in plan.with_draft:
        _fetch(each.source, files.text_files(each.source.sizes, settings.trust_remote_code))
    if plan.draft:
        require_same_tokens(plan.source, plan.draft.source, settings.trust_remote_code)
    return plan


def plan_source(
    source: listing.Source, settings: ModelSettings, device: Device, dtype: torch.dtype
) -> Plan:
    fine_tune, adapters = _adapters(source, settings)
    source, draft = fine_tune.locate_base(settings) if fine_tune else source, None
    if settings.draft_model:
        with _about("--draft-model"):
            located = listing.locate(settings.draft_model, None, source.token)
            draft = plan_source(located, draft_settings(settings), device, dtype)
    beside = {
        "--embedding-model": settings.embedding_model,
        "--rerank-model": settings.rerank_model,
    }
    embedders = tuple(_embedder(flag, name, source.token) for flag, name in beside.items() if name)
    make = partial(
        _plan,
        settings=settings,
        device=device,
        dtype=dtype,
        draft=draft,
        embedders=embedders,
        fine_tune=fine_tune,
        adapters=adapters,
    )
    on_branches = source.revision == "main" and not files.stored_bytes(source.sizes)
    plan = _from_branches(source, make) if on_branches else make(source)
    if not plan.fit.holds():
        others = [] if on_branches else _branch_that_fits(source, make)
        which = f"even in its branch {plan.source.revision}, " if on_branches else ""
        raise too_large(device, which + plan.fit.shortfall(), [*others, *_remedies(plan)])
    if draft and draft.context < plan.context and not ropes(draft.config):
        raise SettingsError(
            f"The draft model has no positions past {draft.context}. Lower --max-seq-len to that."
        )
    if plan.source.outage:
        plan = _noting(
            plan, "The Hub did not give the model, so the copy of an earlier run is used."
        )
    return _with_tower(plan)


def too_large(device: Device, how: str, remedies: Sequence[str] = ()) -> ModelError:
    advice = "; or ".join(remedies) or "a smaller model, or an edition with fewer bits"
    return ModelError(
        f"The model is too large for the {device.name}: {how}. What would fit: {advice}."
    )


@contextlib.contextmanager
def _about(option: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{option}: {error}") from error


def _adapters(
    source: listing.Source, settings: ModelSettings
) -> tuple[PlannedAdapter | None, tuple[PlannedAdapter, ...]]:
    """The one that `source` is, or else those of --adapters."""
    if is_adapter(source.sizes):
        if settings.adapters:
            raise SettingsError(
                f"{source.name} is an adapter itself. Give its base as --repo-id, and list it in "
                "--adapters with the others."
            )
        return PlannedAdapter.of(source.name, source, settings), ()
    if settings.base_model:
        raise SettingsError(f"{source.name} is no adapter, so it has no base. Drop --base-model.")
    adapters = []
    for name, path in settings.adapters:
        if name.casefold() == source.name.casefold():
            raise SettingsError(f"--adapters: {name} is the base's name. Pick another.")
        with _about("--adapters"):
            located = listing.locate(*repo_and_revision(path), source.token)
            adapters.append(PlannedAdapter.of(name, located, settings))
    return None, tuple(adapters)


def _embedder(option: str, name: str, token: failures.HubToken) -> EmbedderFootprint:
    with _about(option):
        located = listing.locate(name, None, token)
        if not files.stored_bytes(located.sizes):
            raise _no_model(located)
        names = files.weight_files(located.sizes, located.folder, None, True)
        return EmbedderFootprint.of(located, names)


def _with_tower(plan: Plan) -> Plan:
    """The vision tower comes last: it is loaded only if the model fits with it as well."""
    fit = replace(plan.fit, sees=True)
    if not (fit.settings.images and fit.footprint.tower):
        return plan
    if plan.config.model_type not in VISION_FAMILIES:
        return _noting(plan, f"Images are not supported for the {plan.config.model_type} family.")
    if PROCESSOR_FILES.isdisjoint(plan.source.sizes):
        return _noting(plan, "The model takes no images, as it has no preprocessor_config.json.")
    if not fit.holds():
        return _noting(
            plan,
            f"The model fits only without its vision tower ({gigabytes(fit.tower)}), so it takes "
            "no images.",
        )
    return replace(plan, fit=fit)


def _plan(
    source: listing.Source,
    settings: ModelSettings,
    device: Device,
    dtype: torch.dtype,
    draft: Plan | None,
    embedders: tuple[EmbedderFootprint, ...],
    fine_tune: PlannedAdapter | None,
    adapters: tuple[PlannedAdapter, ...],
) -> Plan:
    if not ("config.json" in source.sizes and files.stored_bytes(source.sizes)):
        raise _no_model(source)
    _fetch(source, files.config_files(source.sizes, settings.trust_remote_code))
    reader, config = reader_for(source.folder), read_config(source.folder, settings)
    if fine_tune:
        fine_tune.resize_vocabulary(config)
    if reader and settings.quantize == "4bit":
        raise ModelError(
            f"{source.name} is quantized already, and a second rounding would spoil it. "
            "Drop --quantize, or give the unquantized model."
        )
    names = files.weight_files(
        source.sizes, source.folder, settings.model_basename, not settings.safetensor
    )
    files.refuse_pointers(source.folder, names)
    headers = listing.read_headers(source, names)
    footprint = Footprint.of(source, names, headers, config, quantized=reader is not None)
    limit, quantize = context_limit(config, settings.max_seq_len), settings.quantize == "4bit"
    fit = Fit(settings, config, footprint, limit, device, dtype, device.free_bytes(), quantize)
    ram = sum(each.weights for each in embedders) + EMBEDDER_RUNTIME_BYTES * bool(embedders)
    fit = replace(fit, draft=draft.fit if draft else None, embedder=ram)
    fit = replace(fit, adapter_values=sum(each.values for each in (fine_tune, *adapters) if each))
    if settings.speculate and not draft:
        with_head = replace(fit, multi_token_head=_multi_token_bytes(config, headers or {}))
        fit = with_head if with_head.holds(ROOMY_CONTEXT) else fit
    plan = Plan(source, config, reader, names, headers, limit, fit, draft, embedders)
    plan = replace(plan, fine_tune=fine_tune, adapters=adapters)
    if fine_tune:
        plan = _noting(plan, f"{fine_tune.name} is an adapter, and runs on {source.name}.")
    if reader or settings.quantize != "auto" or fit.holds():
        return plan
    return _noting(
        replace(plan, fit=replace(fit, quantize=True)),
        f"The model does not fit the {device.name} as it is ({gigabytes(fit.weights)}), so it is "
        "packed to 4 bits as it loads, at some cost in quality. --quantize none forbids that.",
    )


def _multi_token_bytes(config: PreTrainedConfig, headers: listing.Headers) -> int:
    """Of a head that predicts further tokens, if it is of the kind that we read."""
    if not config.get_text_config(decoder=True).model_type.startswith("qwen3_5"):
        return 0
    return sum(x.size for name, x in headers.items() if name.startswith(("mtp.", "model.mtp.")))


def _from_branches(main: listing.Source, make: _Planner) -> Plan:
    if not (branches := _branches(main)):
        raise _no_model(main)
    plan = _best(branches, make)
    listed = ", ".join(f"{b.revision} ({gigabytes(files.stored_bytes(b.sizes))})" for b in branches)
    return _noting(
        plan,
        f"The main branch has no weights. Of the branches {listed}, the best that fits is "
        f"{plan.source.revision}. --revision picks another.",
    )


def _branch_that_fits(source: listing.Source, make: _Planner) -> list[str]:
    with contextlib.suppress(ModelError):  # advice is no reason for another error
        if (branches := _branches(source)) and (other := _best(branches, make)).fit.holds():
            return [f"--revision {other.source.revision}"]
    return []


def _best(branches: Sequence[listing.Source], make: _Planner) -> Plan:
    """The most bits that leave a roomy context, or else the longest context."""
    plans, faults = [], []
    for branch in branches:
        try:
            plans.append(plan := make(branch))
        except failures.DownloadError:
            raise
        except ModelError as fault:  # such as a format that we do not read
            faults.append(fault)
        else:
            if plan.fit.holds(ROOMY_CONTEXT) and not plan.quantize:
                return plan
    if not plans:
        raise faults[0]
    return max(plans, key=lambda plan: (plan.fit.context, not plan.quantize, -plan.fit.weights))


def _branches(source: listing.Source) -> list[listing.Source]:
    """The repo's other branches that have weights, largest first."""
    sized = [
        (files.stored_bytes(branch.sizes), branch) for branch in listing.other_branches(source)
    ]
    return [branch for size, branch in sorted(sized, key=lambda pair: -pair[0]) if size]


def _remedies(plan: Plan) -> Iterator[str]:
    fit = plan.fit
    method = files.read_json(plan.source.folder / "config.json").get("quantization_config") or {}
    for_vllm = not str(method.get("quant_method")).startswith("exl")  # it reads no ExLlama format
    yield from fit.remedies(packable=plan.reader is None, for_vllm=for_vllm)
    # At 4 bits, with embeddings in 16 and a GB of cache, a parameter takes about 0.65 bytes.
    if (billions := int((fit.free - WORKING_BYTES - 1e9) / 0.65e9)) > 0:
        yield f"a 4-bit model of up to about {billions} billion parameters"


def _noting(plan: Plan, choice: str) -> Plan:
    return replace(plan, choices=(*plan.choices, choice))


def _fetch(source: listing.Source, names: Sequence[str]) -> None:
    downloads.fetch(source, names)
    files.refuse_pointers(source.folder, names)


def _no_model(source: listing.Source) -> ModelError:
    if source.outage:
        return source.outage
    where = (
        source.name if source.revision in (None, "main") else f"{source.name} at {source.revision}"
    )
    if any(name.endswith(".gguf") for name in source.sizes):
        return ModelError(f"{where} is in GGUF format, which our own engine does not read.")
    if empty := [n for n, size in source.sizes.items() if n.endswith(".safetensors") and not size]:
        return ModelError(f"{empty[0]} in {where} is empty. Download it again.")
    if "adapter_config.json" in source.sizes:
        return ModelError(f"{where} is an adapter. Give a whole model here.")
    if "params.json" in source.sizes and "config.json" not in source.sizes:
        return ModelError(
            f"{where} has no config.json: it is in its maker's own layout. "
            "Use its edition for transformers, whose name often ends in -hf."
        )
    lacks = "config.json" if "config.json" not in source.sizes else "weights (*.safetensors)"
    inner = sorted(
        name.rpartition("/")[0] for name in source.sizes if name.endswith("/config.json")
    )
    inner = inner or sorted(
        name.rpartition("/")[0] for name in source.sizes if name.endswith("/adapter_config.json")
    )
    if inner and source.revision is None:
        return ModelError(f"{where} has no {lacks}. Did you mean {source.folder / inner[0]}?")
    return ModelError(f"{where} has no {lacks}. Check that it is a language model, and all there.")
