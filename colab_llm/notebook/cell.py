"""The notebook's cells: from the form to a running server, and how a cell ends."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from IPython.display import clear_output

from colab_llm.errors import SettingsError
from colab_llm.hosting import OWNER_KEY, Secrets, hosted_notebook
from colab_llm.notebook.card import has_ended
from colab_llm.notebook.clicks import wait_until
from colab_llm.notebook.messages import errors_as_one_line
from colab_llm.server import Server

_NOBODY_HAS_A_KEY = (
    "Stopped: a saved run shows no panel, so nobody could get a key. Run the notebook in the "
    "editor, or give it a COLAB_LLM_API_KEY secret."
)

_DRIVE = Path("/content/drive")

_latest: Server | None = None
_latest_options: dict[str, Any] = {}


def run_cell(
    serve: Callable[..., Server], *, keep_links_on_drive: bool = False, **form: Any
) -> Server | None:
    """Call `serve` with the form's options. Returns None if an interrupt stopped the server.

    A field left at `auto` or blank is not passed on, so that its COLAB_LLM_* variable applies.
    """
    global _latest, _latest_options
    options = {name: value for name, value in form.items() if _is_filled_in(value)}
    try:
        with errors_as_one_line():
            if keep_links_on_drive:
                options["state"] = _state_on_drive()
            # Even on another port, since one GPU holds one model.
            _latest = serve(**options, replaces=_latest) if _latest else serve(**options)
            _latest_options = options
            _see_out(_latest)
    except KeyboardInterrupt:
        if _latest:
            _latest.stop()
        _say_stopped()
        return None
    return _latest


@contextlib.contextmanager
def some_server(serve: Callable[..., Server]) -> Iterator[Server]:
    """The one that `run_cell` left running, else one of its model with no tunnel, for the block."""
    with errors_as_one_line():
        if _latest and not has_ended(_latest.state):
            yield _latest
        else:
            print("Starting the model…", flush=True)
            private = {"tunnel": "none", "expires": None, "quiet": True}
            with serve(**_latest_options | private) as server:
                yield server


def _state_on_drive() -> Path:
    """Mounts Google Drive, which asks the user's leave. Raises SettingsError."""
    untick = "or untick keep_links_on_drive."
    if hosted_notebook() != "colab":
        raise SettingsError(
            "Only Colab can mount Google Drive. Untick keep_links_on_drive, and set "
            "COLAB_LLM_STATE to a folder that lasts."
        )
    secrets = Secrets()
    if not secrets.get(OWNER_KEY):
        missing = f"Links can only last if the owner's key does. Add a secret {OWNER_KEY}, {untick}"
        raise SettingsError(" ".join(secrets.notes) or missing)
    if not (_DRIVE / "MyDrive").is_dir():
        from google.colab import drive

        try:
            drive.mount(str(_DRIVE))
        except Exception as error:  # it has several kinds for a refusal or a timeout
            raise SettingsError(
                f"Google Drive was not mounted ({error}). Run the cell again and allow it, {untick}"
            ) from None
    return _DRIVE / "MyDrive" / "colab_llm"


def _see_out(server: Server) -> None:
    if not hosted_notebook():
        return
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch" and server.state.key_is_new:
        server.stop()  # or Save & Run All would spend hours of the user's GPU quota
        print(_NOBODY_HAS_A_KEY)
    else:
        # Colab draws a thread's changes to widgets only while a cell runs.
        print("Stop this cell to stop the server.", flush=True)
        wait_until(lambda: has_ended(server.state))
        server.wait()  # raises what ended it
        _say_stopped()


def _say_stopped() -> None:
    clear_output()  # its URL and its hints are no longer true
    print("Stopped. Run this cell to start again.")


def _is_filled_in(value: object) -> bool:
    return not isinstance(value, str) or value.strip() not in ("", "auto")
