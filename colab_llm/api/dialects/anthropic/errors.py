"""Errors in Anthropic's shape."""

from colab_llm.api.http.errors import TOO_LONG, Failure
from colab_llm.api.http.streaming import Json

PATHS = "/v1/messages"
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(failure: Failure) -> Json:
    other = "api_error" if failure.status >= 500 else "invalid_request_error"
    # Anthropic's errors have no code, so agents look for these words, and then compact.
    opening = "prompt is too long: " if failure.code == TOO_LONG else ""
    error = {"type": _TYPES.get(failure.status, other), "message": opening + failure.message}
    return {"type": "error", "error": error}
