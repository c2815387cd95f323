"""The two switches for thinking, which chat completions and responses share."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from colab_llm.api.fields.schemas import Schema
from colab_llm.api.http.streaming import Json
from colab_llm.generation import Chat, Message

_SWITCH = "enable_thinking"


def _has_a_sound_switch(options: Json) -> Json:
    if not isinstance(options.get(_SWITCH), bool | None):
        raise ValueError(f"{_SWITCH} should be true or false")
    return options


# Open WebUI has its users type this one.
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given),
]
TemplateOptions = Annotated[Schema, AfterValidator(_has_a_sound_switch)]


def chat_of(messages: Iterable[Message], effort: Effort | None, options: Json) -> Chat:
    thinking = options.get(_SWITCH)
    if thinking is None and effort:
        thinking = effort != "none"
    others = {name: value for name, value in options.items() if name != _SWITCH}
    return Chat(tuple(messages), thinking, template_options=others, effort=effort)
