"""All that the routes stand on."""

from collections.abc import Callable
from dataclasses import dataclass

from colab_llm.backends.base import Embedder
from colab_llm.backends.manager import ModelManager
from colab_llm.team.ledger import Ledger
from colab_llm.team.roster import Team


@dataclass(frozen=True)
class Service:
    models: ModelManager
    embedder: Embedder | None
    team: Team
    ledger: Ledger
    url: Callable[[], str]  # for links. It changes with the tunnel, and a Host header can be forged
