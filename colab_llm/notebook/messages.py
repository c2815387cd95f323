"""Messages as a notebook shows them: on one line, and with its own names for the options."""

import contextlib
import re
from collections.abc import Iterator

from colab_llm.errors import ColabLLMError
from colab_llm.settings import Settings

_FIELDS = {"repo_id": "model"} | {n: n for n in ("revision", "tunnel", "teammates", "expires")}
_OF_THE_BENCHMARK = ("url", "users", "prompts", "tokens", "rounds", "seconds", "output")
_VALUE = r"\d[\w.]*\b|auto|none|false|cloudflare|ngrok|cpu|cuda|vllm|[a-z]*float\d+"
_FLAG = re.compile(rf"(?<![\w-])--([a-z][a-z-]*)(?: ({_VALUE})\b)?")


def reworded(message: object) -> str:
    """The package's messages name the command line's flags, and routes."""
    text = _FLAG.sub(_option, str(message)).replace(" or with POST /admin/keys", "")
    text = re.sub(r"(^|\. )the `", r"\1The `", text)
    return text.replace("GET /health shows", "The panel shows")


def _option(found: re.Match[str]) -> str:
    name, value = found[1].replace("-", "_"), found[2]
    if name not in Settings.model_fields and name not in _OF_THE_BENCHMARK:
        return found[0]  # another program's
    if value:
        literal = value if value.isdigit() else "False" if value == "false" else f'"{value}"'
        return f"`{_FIELDS.get(name, name)}={literal}`"
    return f"the `{_FIELDS[name]}` field" if name in _FIELDS else f"the `{name}` argument"


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    """IPython shows the line in place of a traceback, and Run all still halts at the cell."""
    try:
        yield
    except (ColabLLMError, KeyboardInterrupt) as error:
        line = f"Error: {reworded(error)}" if isinstance(error, ColabLLMError) else "Interrupted."
        error._render_traceback_ = lambda: [line]  # type: ignore[union-attr]
        raise
