"""Turns the Hub client's errors into messages that name the cause and the next step."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Literal

from huggingface_hub import constants, errors, get_token

from colab_llm.errors import ColabLLMError, ModelError
from colab_llm.hub.catalogue import suggestion

# With None the client finds its own. False sends none, as the Hub has refused the one at hand.
HubToken = str | Literal[False] | None

_WHERE = "in the environment or the notebook's secrets"
_RENEW = f"Make a new one at https://huggingface.co/settings/tokens and set HF_TOKEN, {_WHERE}"


class DownloadError(ModelError):
    """The Hub did not give what was asked for, through no fault of the model."""


@contextlib.contextmanager
def explained(repo_id: str, token: HubToken) -> Iterator[None]:
    try:
        yield
    except ColabLLMError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(
            "The model is neither a folder nor a Hub id. An id looks like Qwen/Qwen3-8B-AWQ."
            + suggestion(repo_id)
        ) from error
    except Exception as error:  # the client's transports and Xet each have their own
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        advice = _advice(repo_id, wrapped or error, token)
        if advice.startswith("was not found"):
            advice += suggestion(repo_id)
        raise DownloadError(f"{repo_id} {advice}") from error


def is_token_refused(error: BaseException, token: HubToken) -> bool:
    """A valid token that lacks access gets 403 or 404, and never 401."""
    was_sent = get_token() if token is None else token
    return bool(was_sent) and _status(error) == 401


def is_disk_full(error: BaseException) -> bool:
    return os.strerror(errno.ENOSPC) in str(error)  # Xet's error has the words, and no number


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _advice(repo_id: str, error: BaseException, token: HubToken) -> str:
    """Never the error's own words, which may hold a signed URL."""
    status, set_token = _status(error), f"set HF_TOKEN, {_WHERE}"
    is_stale = token is False or is_token_refused(error, token)
    stale = f"the Hub refused your token, which has expired or is not valid. {_RENEW}"
    if isinstance(error, errors.GatedRepoError):
        if is_stale:
            return f"is gated, and {stale}."
        return f"is gated. Accept its terms at https://huggingface.co/{repo_id} and {set_token}."
    if status in (401, 404) and is_stale:
        if token is not False:
            return f"could not be downloaded: {stale}."
        return f"was not found on the Hub. Check the name. If it is private: {stale}."
    if status == 403 and "fine-grained" in str(getattr(error, "server_message", "")):
        return f"cannot be read with this token. Allow it to read the repo, or {set_token}."
    if status in (401, 403, 404):
        return f"was not found on the Hub. Check the name; if it is private, {set_token}."
    if status == 429:
        return f"was refused for too many requests (HTTP 429). Wait a minute, or {set_token}."
    if is_disk_full(error):
        return "filled the disk. Free some, or set HF_HOME to a larger disk."
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"cannot be saved in {constants.HF_HUB_CACHE}. Set HF_HOME to a folder of your own."
    cause = f"HTTP {status}" if status else type(error).__name__
    return f"could not be downloaded ({cause}). Try again: finished files are kept."
