"""Every error that users see. A message says what happened and what to do next.

No message holds a key, a token or any part of a prompt.
"""


class ColabLLMError(Exception):
    """The root of the tree."""


class SettingsError(ColabLLMError):
    """An option is unknown, has a bad value or cannot be honoured on this machine."""


class ModelError(ColabLLMError):
    """The model cannot be found, downloaded, read or fitted."""


class TunnelError(ColabLLMError):
    """A tunnel cannot be opened."""


class ProgramError(ColabLLMError):
    """Another maker's program cannot be had or run. With `final`, trying again cannot help."""

    def __init__(self, message: str, final: bool = False) -> None:
        super().__init__(message)
        self.final = final


class EngineError(ColabLLMError):
    """The engine failed, through no fault of the request."""


class CrashError(EngineError):
    """A child process ended. Anyone may see `summary`: it names no path and quotes no program."""

    def __init__(self, summary: str, message: str | None = None) -> None:
        super().__init__(message or summary)
        self.summary = summary


class NotReadyError(ColabLLMError):
    """The model is not serving at the moment."""


class BusyError(ColabLLMError):
    """A queue is full, or a client tries too often. It may try again in `seconds`."""

    def __init__(self, message: str, seconds: int = 5) -> None:
        super().__init__(message)
        self.seconds = seconds


class RequestError(ColabLLMError):
    """A request cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """The prompt does not fit the model's context."""
