"""JSON that is passed on as the client wrote it, and so is bounded here: schemas and the like."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field
from pydantic_core import from_json

from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body
from colab_llm.errors import RequestError
from colab_llm.generation import JsonSchema

_Value = TypeVar("_Value")
ANY_OBJECT = JsonSchema({"type": "object"})


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # 1e999 is valid JSON
        raise ValueError("Input should hold only finite numbers") from None


def _finite(value: _Value) -> _Value:
    as_json(value)
    return value


def object_in(arguments: str) -> dict[str, Any]:
    """Of a model's call, the whole fields: none, if a client could not send them back."""
    try:
        fields = _finite(from_json(arguments, allow_partial=True))
    except ValueError:  # also for half a surrogate pair, or for nesting past the limit
        return {}
    return fields if isinstance(fields, dict) else {}


def _bounded(value: _Value) -> _Value:
    if len(as_json(value)) > limits.SCHEMA_CHARACTERS:
        raise ValueError(f"Input should be at most {limits.SCHEMA_CHARACTERS:,} characters of JSON")
    return value


FINITE = AfterValidator(_finite)
BOUNDED = AfterValidator(_bounded)
Schema = Annotated[dict[str, Any], BOUNDED]


class Format(Body):
    """The form of an answer's text."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Schema | None = Field(None, alias="schema")

    def constraint(self, param: str) -> JsonSchema | None:
        if self.type == "text":
            return None
        if self.schema_ is not None:
            return JsonSchema(self.schema_)
        if self.type == "json_schema":
            raise RequestError(f"{param}: The type json_schema needs a schema.", param)
        return ANY_OBJECT
