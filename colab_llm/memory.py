"""How full the model's device is, from the engine up to the metrics and the panel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Memory:
    """Of the model's device, in bytes. KV cache blocks count while a request holds them."""

    used: int
    total: int
    held_pages: int = 0
    preemptions: int = 0  # since the engine started
