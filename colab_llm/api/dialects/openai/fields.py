"""The request fields that chat and text completions share."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from colab_llm.api.fields.sampling import Options
from colab_llm.api.fields.schemas import ANY_OBJECT, BOUNDED, Format, Schema
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, parse_json, unsupported
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Constraint, JsonSchema, OneOf, Regex, Request, Sampling


def _from_text(schema: object) -> object:
    try:
        return parse_json(schema.encode()) if isinstance(schema, str) else schema
    except RequestError:
        raise ValueError("Input should be a JSON schema, as an object or as text") from None


_SchemaOrText = Annotated[Schema, BeforeValidator(_from_text)]
_Pattern = Annotated[str, BOUNDED]
_Choices = Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True), BOUNDED]


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Format):
    json_schema: NamedSchema | None = None

    def constraint(self, param: str) -> JsonSchema | None:
        if self.type == "json_schema" and self.json_schema:
            return JsonSchema(self.json_schema.schema_)
        return super().constraint(param)


class StructuredOutputs(Body):
    json_: _SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Pattern | None = None
    choice: _Choices | None = None
    grammar: Any = None
    structural_tag: Any = None


class SharedFields(Options):
    n: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    """Start each choice with the prompt. Not for chat."""
    suffix: str = ""
    """The text after the gap to fill, for a model with fill-in-the-middle tokens. Not for chat."""
    best_of: int = Field(1, ge=1, le=limits.CHOICES_PER_PROMPT)
    """Make this many choices, and give the `n` likeliest."""
    num_beams: int = Field(1, ge=1, le=limits.BEAMS)
    """Above 1, the choices are the `n` best of a beam search."""
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    """As in vLLM: one of `json`, `json_object`, `regex` and `choice`."""
    guided_json: _SchemaOrText | None = None
    guided_regex: _Pattern | None = None
    guided_choice: _Choices | None = None
    guided_grammar: Any = None
    cache_salt: str = Field("", max_length=256)
    """With the owner's key: requests share cached prefixes and turns only with the same salt."""

    def request_for(
        self, prompt: Chat | str | tuple[int, ...], defaults: Sampling, max_tokens: int | None
    ) -> Request:
        return replace(
            super().request_for(prompt, defaults, max_tokens),
            n=self.n,
            best_of=self.best_of if self.best_of not in (1, self.n) else None,
            beams=self.num_beams,
            constraint=self._constraint(),
            caller=self.cache_salt,
        )

    def _constraint(self) -> Constraint | None:
        newer = self.structured_outputs
        if self.guided_grammar:
            raise unsupported("guided_grammar", "grammars")
        if newer.grammar or newer.structural_tag:
            raise unsupported("structured_outputs", "grammars or structural tags")
        asked: list[Constraint | None] = [
            self.response_format.constraint("response_format"),
            ANY_OBJECT if newer.json_object else None,
            *(JsonSchema(each) for each in (newer.json_, self.guided_json) if each is not None),
            *(Regex(each) for each in (newer.regex, self.guided_regex) if each),
            *(OneOf(each) for each in (newer.choice, self.guided_choice) if each),
        ]
        first = next(filter(None, asked), None)
        if any(each not in (None, first) for each in asked):
            raise RequestError(
                "response_format: The answer can be held to one schema, regex or list of choices. "
                "Send only one.",
                "response_format",
            )
        return first
