"""What a model's step asks of attention, found by running one with a stand-in for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface

from colab_llm.kernels.shapes import AttentionShape
from colab_llm.model.tree import use_attention

SURVEY = "colab_llm_survey"
FAR = 1 << 19  # a position past any window
_HARMLESS = {"position_ids", "cache_position", "logits_to_keep"}  # tensors that only pass through
_WAITING = {
    *("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("unique_consecutive", "_unique2", "bincount", "lift_fresh"),
}


class Unpaged(Exception):
    """The model cannot run on the paged cache. The message says why."""


@dataclass
class _Found:
    attention: list[AttentionShape] = field(default_factory=list)
    keys: list[Tensor] = field(default_factory=list)


def survey(backbone: Any, tokens: Tensor) -> list[AttentionShape]:
    found, positions = _Found(), torch.arange(tokens.shape[1], device=tokens.device)[None]
    use_attention(backbone, SURVEY)
    # With a mask given, transformers does not read the positions back to look for packed sequences.
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tokens), "step": found}
    backbone(input_ids=tokens, use_cache=False, **inputs)
    if not found.attention:
        raise Unpaged("its family takes no attention backend")
    return found.attention


class Watch(TorchDispatchMode):
    """Notes whether anything done within it could not be captured in a CUDA graph."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.waits = False

    def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = call.overloadpacket.__name__
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.waits |= name in _WAITING or by_mask or (name == "where" and len(args) == 1)
        return call(*args, **kwargs or {})


@dataclass(frozen=True)
class _Mask:
    """Not a tensor, so that a model that works on its mask fails the survey."""

    window: int | None

    def __getitem__(self, _: Any) -> Self:
        return self  # cut to the step's length


def _mask(*, mask_function: Callable[..., Tensor], **_: Any) -> _Mask | None:
    """Some families state their window in the mask alone. None is for any other pattern."""
    keys, zero = torch.arange(FAR + 64), torch.tensor(0)
    try:
        here, further = (mask_function(zero, zero, zero + at, keys) for at in (FAR, FAR + 37))
    except (IndexError, RuntimeError):
        return None
    if torch.equal(here, keys <= FAR):
        return _Mask(None)
    window = int(here.sum())
    slides = torch.equal(further, (keys <= FAR + 37) & (keys > FAR + 37 - window))
    return _Mask(window) if slides else None


def _attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    step: _Found,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise Unpaged("its attention mask is neither causal nor a sliding window")
    if extra := {name for name, each in rest.items() if torch.is_tensor(each)} - _HARMLESS:
        raise Unpaged(f"its attention takes {'sinks' if 's_aux' in extra else min(extra)}")
    (_, heads, length, size), kv_heads = query.shape, key.shape[1]
    reuses = next((index for index, seen in enumerate(step.keys) if seen is key), None)
    step.keys.append(key)
    step.attention.append(
        AttentionShape(heads, kv_heads, size, attention_mask.window, softcap=softcap, reuses=reuses)
    )
    return query.new_zeros(1, length, heads, value.shape[3]), None


AttentionInterface.register(SURVEY, _attention)
AttentionMaskInterface.register(SURVEY, _mask)
