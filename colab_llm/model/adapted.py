"""The last step in loading a model with adapters: what only a whole model can show."""

import torch

from colab_llm.errors import ModelError
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import CacheSize, Chunk
from colab_llm.kernels.low_rank import AdaptedLinear
from colab_llm.model.adapters import ALONE
from colab_llm.model.base import Model
from colab_llm.model.layers.swaps import Swapped


def check_adapters(model: Model) -> None:
    """Raises ModelError if they cannot share a batch. It compiles their kernels too."""
    if not any(isinstance(module, AdaptedLinear) for module in model.tree.modules()):
        return
    chunks = [Chunk([0] * 3, 0, [1], adapter=1), Chunk([0] * 2, 0, [2], slot=1)]
    packed, spans = pack(chunks, 5)
    batch = Batch.view(torch.from_numpy(packed).to(model.device), 5, spans)
    model.hidden_states(batch, model.new_cache(CacheSize(3, slots=2)))
    head = model.tree.get_output_embeddings()
    for name, module in model.tree.named_modules() if model.selection else ():
        is_adapted = isinstance(module, Swapped) and isinstance(module.linear, AdaptedLinear)
        # The head is given some of a step's rows, and a dense weight is worked out once for all.
        if is_adapted and (module is head or "dense" in vars(module)):
            raise ModelError(
                f"An adapter changes {name}, which cannot be applied beside the base. {ALONE}"
            )
