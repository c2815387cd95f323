"""`serve()`, the entry point for programs and notebooks."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from os import PathLike

    from colab_llm.server import Server
    from colab_llm.server.state import View


def serve(
    repo_id: str | PathLike[str] | None = None,
    *,
    quiet: bool = False,
    replaces: Server | None = None,
    **options: Any,
) -> Server:
    """Start a server and return its handle once the model answers and the tunnel has settled.

    `options` are the command line's flags, with underscores, `api_key` and `upstream_key`.
    Progress, links and keys are shown unless `quiet`; in a notebook, keys only on a click. A server
    that this process runs on the same port is stopped once the options have been checked, and so is
    the one that it `replaces`.
    Raises ColabLLMError if the model cannot be served.
    """
    # Imported here so that `import colab_llm`, and with it `--help`, does no work.
    from colab_llm.hosting import Secrets
    from colab_llm.server import Server
    from colab_llm.settings import SECRETS, Settings

    secrets = Secrets()
    for name in SECRETS:
        options[name] = options.get(name) or secrets.get(f"COLAB_LLM_{name.upper()}")
    server = Server(Settings.parse(repo_id=repo_id, **options), secrets)
    return server.start(None if quiet else _view(server), replaces)


def _view(server: Server) -> View:
    from colab_llm.notebook.clicks import in_a_kernel

    if in_a_kernel() and importlib.util.find_spec("ipywidgets"):
        from colab_llm.notebook.view import NotebookView

        return NotebookView(server)
    from colab_llm.server.terminal import TerminalView

    return TerminalView(shows_keys=not in_a_kernel())  # a cell's output is saved with its notebook
