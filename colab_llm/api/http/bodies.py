"""From a request's bytes to a checked model."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import (
    BaseModel,
    ConfigDict,
    GetPydanticSchema,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.types import Message

from colab_llm.api.http import limits
from colab_llm.api.http.errors import invalid_request
from colab_llm.concurrency import on_thread
from colab_llm.errors import RequestError

_READ_AT_ONCE = 2**14  # bytes: less work than a trip to a thread is worth
_Model = TypeVar("_Model", bound=BaseModel)
# `Field(fail_fast=True)` for a dict, where pydantic takes that only from 2.14.
FAIL_FAST = GetPydanticSchema(lambda kind, handler: cast(Any, {**handler(kind), "fail_fast": True}))


class Body(BaseModel):
    """A JSON object from a client. Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


def should_be(expected: str) -> WrapValidator:
    """One sentence for any fault in a field.

    pydantic would report each branch of a union apart, and quote the keys of a dict.
    """

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {expected}") from None

    return WrapValidator(validate)


def unsupported(param: str, what: str = "it") -> RequestError:
    return RequestError(f"{param}: This server does not support {what}. Leave it out.", param)


def parse_json(raw: bytes) -> dict[str, Any]:
    """Unlike json.loads, this refuses NaN, lone surrogates, deep nesting and endless values."""
    try:
        text = raw.decode(json.detect_encoding(raw))
        if _too_many_values(text) and _too_many_values(_outside_strings(text)):
            raise RequestError(
                f"The request has over {limits.JSON_VALUES:,} values, or over "
                f"{limits.JSON_CONTAINERS:,} objects and lists. Send less at a time."
            )
        parsed = from_json(text, allow_inf_nan=False)
    except UnicodeDecodeError:
        raise RequestError("The request is not valid UTF-8.") from None
    except ValueError as error:  # it gives a position and quotes nothing
        raise RequestError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise RequestError("The request must be a JSON object.")
    return parsed


def _too_many_values(text: str) -> bool:
    containers = text.count("[") + text.count("{")
    values = containers + text.count(",") + text.count(":")
    return containers > limits.JSON_CONTAINERS or values > limits.JSON_VALUES


def _outside_strings(text: str) -> str:
    """Or a first part of that, if it is enough to be past the limit on values."""
    unescaped = text.replace("\\\\", "__").replace('\\"', "__")
    return "".join(unescaped.split('"', 2 * limits.JSON_VALUES + 2)[::2])


def message_bytes(message: Message) -> bytes:
    """Of a WebSocket's text or binary message."""
    return message.get("bytes") or (message.get("text") or "").encode()


def parse_message(message: Message) -> dict[str, Any]:
    return parse_json(message_bytes(message))


async def read_body(model: type[_Model], raw: bytes) -> _Model:
    def read() -> _Model:
        try:
            return model.model_validate(parse_json(raw))
        except ValidationError as error:
            raise invalid_request(error.errors(include_input=False)[0]) from None

    return await on_thread(read) if len(raw) > _READ_AT_ONCE else read()


class JsonRoute(APIRoute):
    """Reads its body with read_body, under any content type: `curl -d` says that it is a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not self.body_field:
            return handle
        model = cast(type[Body], self.body_field.field_info.annotation)

        async def read_and_handle(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            request = _ReadRequest(request.scope, request.receive)
            request.checked = await read_body(model, await request.body())
            return await handle(request)

        return read_and_handle


class _ReadRequest(Request):
    checked: Body  # FastAPI takes an instance as it is

    async def json(self) -> Body:
        return self.checked
