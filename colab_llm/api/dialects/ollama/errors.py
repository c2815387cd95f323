"""Errors in Ollama's shape."""

from colab_llm.api.http.errors import Failure
from colab_llm.api.http.streaming import Json

PATHS = "/api/"


def error_body(failure: Failure) -> Json:
    return {"error": failure.message}
