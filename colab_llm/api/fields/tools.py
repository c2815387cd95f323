"""The tools that a chat offers, and the choice among them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from colab_llm.api.fields.schemas import Schema
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, should_be
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Tool

Mode = Literal["auto", "none", "required"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=256)]
SOME_TOOLS = Field(max_length=limits.TOOLS, fail_fast=True)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def flattened(given: object) -> object:
    """Chat completions put a function's fields under `function`, and Responses do not."""
    if isinstance(given, dict) and isinstance(inner := given.get("function"), dict):
        return {**given, **inner}
    return given


def _as_choice(given: object) -> object:
    """A mode as its bare word, whichever API's spelling it has. A named tool is left an object."""
    if isinstance(given, dict) and given.get("type") in ("auto", "none", "any", "required"):
        given = given["type"]
    if isinstance(given, str):
        word = given.strip().lower()
        return {"any": "required", "": "auto"}.get(word, word)
    return given


class NamedTool(Body):
    type: Literal["function", "custom", "tool"] = "function"
    name: str

    _in_either_form = model_validator(mode="before")(flattened)


class AllowedTools(Body):
    type: Literal["allowed_tools"] = "allowed_tools"
    mode: Mode = "auto"
    tools: Annotated[list[NamedTool], SOME_TOOLS]

    @model_validator(mode="before")
    @classmethod
    def _in_either_form(cls, given: object) -> object:
        return given.get("allowed_tools", given) if isinstance(given, dict) else given


ToolChoice = Annotated[
    Mode | NamedTool | AllowedTools,
    BeforeValidator(_as_choice),
    should_be('"auto", "none", "required", a named function or allowed_tools'),
]


class Typed(Body):
    """A tool, of a type that the client runs. Its other fields depend on that, so it goes first."""

    @model_validator(mode="before")
    @classmethod
    def _runs_on_the_client(cls, given: object) -> object:
        if isinstance(given, dict) and not cls.accepts(given):
            raise ValueError(
                "This server does not support built-in tools, such as web search, or other tools "
                "of this type. Turn them off in the client"
            )
        return given

    @classmethod
    def accepts(cls, given: dict[str, object]) -> bool:
        return given.get("type") in (None, "function")


class Function(Typed):
    name: ToolName
    description: str = ""
    parameters: Schema = Field({}, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False
    """Refuse a schema that cannot be enforced in full."""

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or _NO_PARAMETERS, self.strict)


def with_tools(chat: Chat, tools: Iterable[Tool], choice: ToolChoice, parallel: bool) -> Chat:
    offered: dict[str, Tool] = {}
    for tool in tools:
        if offered.setdefault(tool.name, tool) != tool:
            raise RequestError("tools: Two tools have the same name. Rename one.", "tools")
    if len(offered) > limits.TOOLS:  # namespaces add up
        raise RequestError(f"tools: There are over {limits.TOOLS}. Offer fewer.", "tools")
    chosen: Mode | Tool
    try:
        if isinstance(choice, AllowedTools):
            offered = {each.name: offered[each.name] for each in choice.tools}
            chosen = choice.mode
        else:
            chosen = offered[choice.name] if isinstance(choice, NamedTool) else choice
    except KeyError:
        raise RequestError(
            "tool_choice: It names a tool that is not among the tools. Add it.", "tool_choice"
        ) from None
    if offered:
        return replace(
            chat, tools=tuple(offered.values()), tool_choice=chosen, parallel_calls=parallel
        )
    if chosen == "required":
        raise RequestError("tool_choice: A call needs a tool. Add one to tools.", "tool_choice")
    return chat
