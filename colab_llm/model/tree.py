"""transformers' module tree for a config's text side, with no weight allocated."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput

from colab_llm.errors import ModelError
from colab_llm.model.config import failed_code, invalid_config, is_remote


def empty_tree(config: PreTrainedConfig) -> Any:
    """Parameters are on the meta device. Buffers, which files lack, are computed as usual."""
    try:
        with without_storage():
            tree = _build(copy.deepcopy(config)).eval()
    except ModelError:
        raise
    except Exception as error:
        raise (failed_code if is_remote(config) else invalid_config)(error) from error
    for each in _configs(tree):
        each._experts_implementation = "eager"
    if tree._supports_attention_backend:
        use_attention(tree, "eager")  # SDPA would pass over softcaps and sinks
    return tree


@contextmanager
def without_storage() -> Iterator[None]:
    """Modules that are built within it have their parameters on the meta device."""
    with _NoStorage(), nn.modules.module.register_module_parameter_registration_hook(_to_meta):
        yield


def use_attention(tree: nn.Module, implementation: str) -> None:
    for config in _configs(tree):
        config._attn_implementation = implementation


def layers_of(tree: nn.Module) -> tuple[str, nn.ModuleList]:
    """The stack of decoder layers, and its name."""
    stacks = [(name, each) for name, each in tree.named_modules() if type(each) is nn.ModuleList]
    return max(
        stacks, key=lambda stack: len(list(stack[1].modules())), default=("", nn.ModuleList())
    )


@contextmanager
def watch_inputs(
    layers: nn.ModuleList, indices: Iterable[int], see: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """Shows `see` the hidden state that each call of some layers is given, and may then change."""

    def note(index: int, _: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if torch.is_tensor(hidden := given[0] if given else named.get("hidden_states")):
            see(index, hidden)

    with ExitStack() as hooks:
        for index in indices:
            hook = partial(note, index)
            hooks.enter_context(layers[index].register_forward_pre_hook(hook, with_kwargs=True))
        yield


def logits_of(tree: Any, backbone: Any, hidden: Tensor) -> Tensor:
    """float32 [T, vocabulary], by the tree's own code: families scale and cap their logits.

    A tree that cannot be cut before its LM head is its own backbone, and `hidden` its logits.
    """
    if backbone is tree:
        return hidden.float()
    backbone.forward = lambda *_, **__: _Computed(hidden[None])
    try:
        unread = hidden.new_empty((1, len(hidden)), dtype=torch.long)
        logits: Tensor = tree(input_ids=unread).logits[0]
    finally:
        del backbone.forward
    return logits.float()


@dataclass(frozen=True)
class _Computed:
    """Stands for any backbone's output."""

    last_hidden_state: Tensor

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _: str) -> None:
        return None


class _TextSide(PreTrainedModel):
    """For a multimodal family whose language model has no class with a head."""

    base_model_prefix = "model"
    _supports_attention_backend = _supports_sdpa = True

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(config, trust_remote_code=False, dtype=torch.float32)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.get_input_embeddings().weight

    def forward(self, **inputs: Any) -> Any:
        return CausalLMOutput(logits=self.lm_head(self.model(**inputs)[0]))


def _build(config: PreTrainedConfig) -> Any:
    if is_remote(config):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=True, dtype=torch.float32)
    text: Any = config.get_text_config(decoder=True)
    text.tie_word_embeddings = any(getattr(c, "tie_word_embeddings", False) for c in (config, text))
    if text.model_type == "rwkv":
        text.rescale_every = 0  # it rewrites weights to stay within float16, which we need not
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(text, trust_remote_code=False, dtype=torch.float32)
    if text is not config and type(text) in MODEL_MAPPING:
        return _TextSide(text)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, dtype=torch.float32
        )
    raise not_causal(config)


def not_causal(config: PreTrainedConfig) -> ModelError:
    return ModelError(
        f"This {config.model_type} model is not a causal language model, so it cannot write text. "
        "Pick one that is."
    )


def _configs(tree: nn.Module) -> list[Any]:
    held = (getattr(module, "config", None) for module in tree.modules())
    return list({id(each): each for each in held if isinstance(each, PreTrainedConfig)}.values())


def _to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


class _NoStorage(TorchFunctionMode):
    """Weights start as `torch.empty`, and one of them may be larger than the host's memory."""

    def __torch_function__(
        self, call: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call(*args, **(kwargs or {}) | ({"device": "meta"} if call is torch.empty else {}))
