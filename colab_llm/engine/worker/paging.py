"""Pages in a CPU's cache just ahead of its use, while the engine is idle.

RAM is taken when it is first written, which in a virtual machine can cost a fifth of a prefill.
"""

from colab_llm.engine.block_manager import BlockPool
from colab_llm.kernels.blocks import blocks_for
from colab_llm.model.base import Cache

BLOCKS_AHEAD = blocks_for(1024)


class CachePager:
    def __init__(self, cache: Cache, pool: BlockPool) -> None:
        self._pool = pool
        # A sliding window's smaller pool is soon all in use.
        self._paged = {layer: 0 for layer in cache.layers if len(layer) == pool.size + 1}

    def page_in(self) -> bool:
        """One layer's share, so that a request waits for little. False if there was none left."""
        first = self._pool.first_unused
        end = first + BLOCKS_AHEAD
        for layer, paged in self._paged.items():
            if paged < end:
                layer[max(first, paged) : end].zero_()
                self._paged[layer] = end
                return True
        return False
