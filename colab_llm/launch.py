"""`serve()`, the entry point for programs and notebooks."""

from __future__ import annotations

import importlib.util
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module

    from colab_llm.server import Server
    from colab_llm.server.state import View


def serve(
    repo_id: str | PathLike[str] | Module | None = None,
    *,
    tokenizer: Any = None,
    quiet: bool = False,
    replaces: Server | None = None,
    **options: Any,
) -> Server:
    """Start a server and return its handle once the model answers and the tunnel has settled.

    `repo_id` may also be a live transformers or PEFT model, with its `tokenizer`. A second such
    call gives the running server the new weights, so that its links go on working.
    `options` are the command line's flags, with underscores, `api_key` and `upstream_key`.
    Progress, links and keys are shown unless `quiet`; in a notebook, keys only on a click. A server
    that this process runs on the same port is stopped once the options have been checked, and so is
    the one that it `replaces`.
    Raises ColabLLMError if the model cannot be served.
    """
    # Imported here so that `import colab_llm`, and with it `--help`, does no work.
    from colab_llm.errors import SettingsError
    from colab_llm.hosting import Secrets
    from colab_llm.server import Server
    from colab_llm.settings import SECRETS, Settings

    secrets = Secrets()
    for name in SECRETS:
        options[name] = options.get(name) or secrets.get(f"COLAB_LLM_{name.upper()}")

    def view(server: Server) -> View | None:
        return None if quiet else _view(server)

    def start(options: dict[str, Any], earlier: Server | None) -> Server:
        server = Server(Settings.parse(**options), secrets)
        return server.start(view(server), replaces or earlier)

    if repo_id is None or isinstance(repo_id, str | PathLike):
        if tokenizer is not None:
            raise SettingsError("A tokenizer goes with a live model. A repo or folder has its own.")
        return start(options | {"repo_id": repo_id}, None)
    from colab_llm.notebook.live_model import serve_live

    return serve_live(repo_id, tokenizer, options, start, view)


def _view(server: Server) -> View:
    from colab_llm.notebook.clicks import in_a_kernel

    if in_a_kernel() and importlib.util.find_spec("ipywidgets"):
        from colab_llm.notebook.view import NotebookView

        return NotebookView(server)
    from colab_llm.server.terminal import TerminalView

    return TerminalView(shows_keys=not in_a_kernel())  # a cell's output is saved with its notebook
