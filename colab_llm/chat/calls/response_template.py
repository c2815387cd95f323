"""Calls in a syntax that only the model's own `response_template` describes.

transformers reads those, once a call is whole. Its patterns may end a value early, so a call counts
only if the chat template writes all of it back.
"""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from colab_llm.chat.calls.styles import CallStyle
from colab_llm.chat.history import definition
from colab_llm.chat.vocabulary import BREAK, Vocabulary
from colab_llm.generation import Message, Tool, ToolCall

_PROBE = ToolCall("1", "probe", '{"a": "b"}')
_PROBE_TOOL = Tool("probe", "", {"type": "object", "properties": {"a": {"type": "string"}}})


def declared_style(vocabulary: Vocabulary, render: Callable[[Message], str]) -> CallStyle | None:
    """None unless the model's own call is read back. `render` writes a chat that ends so."""
    tokenizer = vocabulary.tokenizer
    if not getattr(tokenizer, "response_template", None):
        return None
    if "tools" not in inspect.signature(tokenizer.parse_response).parameters:
        return None  # before transformers 5.15 it would turn the string "7" into a number
    plain = set(vocabulary.tokens_in(render(Message("assistant", "x"))))
    with_call = render(Message("assistant", "", (_PROBE,)))
    tags = [tag for tag in vocabulary.tokens_in(with_call) if tag not in plain]
    if not tags:
        return None
    opener = tags[0]

    def written(calls: Sequence[ToolCall]) -> str:
        text = render(Message("assistant", "", tuple(calls))).replace(BREAK, "")
        return text[text.find(opener) :]

    def read(text: str, tools: Sequence[Tool]) -> list[ToolCall]:
        try:
            offered = [{"type": "function", "function": definition(tool)} for tool in tools]
            message: dict[str, Any] = tokenizer.parse_response(text, prefix="", tools=offered)
            calls = [_as_call(each["function"]) for each in message["tool_calls"]]
            return [] if _characters(text) - _characters(written(calls)) else calls
        except Exception:  # whatever the model's patterns and template make of this text
            return []

    if read(written([_PROBE]), [_PROBE_TOOL]) != [_PROBE]:
        return None
    return CallStyle("declared", opener, "", "", tags=tuple(tags), read_whole=read)


def _as_call(function: dict[str, Any]) -> ToolCall:
    arguments = json.dumps(dict(function["arguments"]), ensure_ascii=False, allow_nan=False)
    return ToolCall(_PROBE.id, str(function["name"]), arguments)


def _characters(text: str) -> Counter[str]:
    """A template may order the keys otherwise, space them otherwise, and write `True`."""
    return Counter("".join(text.lower().split()))
