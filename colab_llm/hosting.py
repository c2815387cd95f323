"""The hosted notebooks that we may be running on, and their secret stores."""

import os
from typing import Literal

from colab_llm.errors import SettingsError

OWNER_KEY = "COLAB_LLM_API_KEY"
_GRANT = "Turn on its Notebook access in the Secrets panel, and run the cell again."


def hosted_notebook() -> Literal["colab", "kaggle"] | None:
    # Kaggle's image is built on Colab's and keeps its variables, so it is tested first.
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else None


class Secrets:
    """The secrets of one start, from the environment and else from the notebook's store.

    Use it on the thread that runs the cell: Colab asks the browser and waits on the kernel.
    """

    def __init__(self) -> None:
        self._not_granted: list[str] = []
        self._unanswered: list[str] = []

    def get(self, name: str) -> str | None:
        """Raises SettingsError if the owner's key is there but withheld."""
        return os.environ.get(name, "").strip() or self._from_the_store(name).strip() or None

    @property
    def notes(self) -> tuple[str, ...]:
        """Which secrets could not be read, and why."""
        notes = [
            f"The secret {name} is not used, as this notebook has no access to it. {_GRANT}"
            for name in self._not_granted
        ]
        if self._unanswered:
            notes.append(
                "The request for the notebook's secrets timed out, so these are not used even if "
                f"they are set: {', '.join(self._unanswered)}. Run the cell again with the "
                "notebook open in a browser, or set them as environment variables."
            )
        return tuple(notes)

    def _from_the_store(self, name: str) -> str:
        if self._unanswered:  # each further request would wait as long
            self._unanswered.append(name)
            return ""
        try:
            return _ask_the_store(name) or ""
        except Exception as error:
            # By name, as Colab's versions differ in which of these they have. Any other error
            # means that there is no such secret, or no kernel to ask through.
            kind = type(error).__name__
            if kind == "NotebookAccessError" and name == OWNER_KEY:
                raise SettingsError(
                    f"This notebook has no access to the secret {name}, and without it every key "
                    f"would change. {_GRANT}"
                ) from None
            if kind == "NotebookAccessError":
                self._not_granted.append(name)
            elif kind == "TimeoutException" or isinstance(error, ConnectionError | TimeoutError):
                self._unanswered.append(name)
            return ""


def _ask_the_store(name: str) -> str | None:
    value: str | None
    if hosted_notebook() == "kaggle":
        from kaggle_secrets import UserSecretsClient

        value = UserSecretsClient().get_secret(name)
    else:
        from google.colab import userdata

        value = userdata.get(name)
    return value
