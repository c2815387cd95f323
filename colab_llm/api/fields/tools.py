"""The tools that a chat offers, and the choice among them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, model_validator

from colab_llm.api.fields.schemas import Schema
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Tool

Mode = Literal["auto", "none", "required"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=256)]
SOME_TOOLS = Field(max_length=limits.TOOLS, fail_fast=True)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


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


def with_tools(
    chat: Chat,
    tools: Iterable[Tool],
    mode: Mode,
    parallel: bool,
    named: str | None = None,
    allowed: Iterable[str] | None = None,
) -> Chat:
    """`named` is the one tool to call, and `allowed` narrows those on offer."""
    offered: dict[str, Tool] = {}
    for tool in tools:
        if offered.setdefault(tool.name, tool) is not tool:
            raise RequestError("tools: Two tools have the same name. Rename one.", "tools")
    if len(offered) > limits.TOOLS:  # namespaces add up
        raise RequestError(f"tools: There are over {limits.TOOLS}. Offer fewer.", "tools")
    try:
        if allowed is not None:
            offered = {name: offered[name] for name in allowed}
        choice = mode if named is None else offered[named]
    except KeyError:
        raise RequestError(
            "tool_choice: It names a tool that is not among the tools. Add it.", "tool_choice"
        ) from None
    if offered:
        return replace(
            chat, tools=tuple(offered.values()), tool_choice=choice, parallel_calls=parallel
        )
    if mode == "required":
        raise RequestError("tool_choice: A call needs a tool. Add one to tools.", "tool_choice")
    return chat
