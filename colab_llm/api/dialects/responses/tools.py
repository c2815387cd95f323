"""The kinds of tool that a response may offer. To the model, each is a function."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, model_validator

from colab_llm.api.fields.schemas import BOUNDED, object_in
from colab_llm.api.fields.tools import SOME_TOOLS, Function, flattened
from colab_llm.api.http.bodies import Body
from colab_llm.api.http.streaming import Json
from colab_llm.generation import Tool

SEARCH = "tool_search"
_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def qualified(namespace: str, name: str) -> str:
    """What the model calls a tool of a namespace."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _unset(value: object) -> bool:
    return not value


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Annotated[str, BOUNDED] = ""


class SingleTool(Function):
    type: str = "function"
    """`function`, or `custom` for a tool that takes one text."""
    format: InputFormat | None = Field(None, exclude_if=_unset)

    _in_either_form = model_validator(mode="before")(flattened)

    @classmethod
    def accepts(cls, given: dict[str, object]) -> bool:
        return given.get("type") in (None, "function", "custom")

    def tool(self) -> Tool:
        if self.type != "custom":
            return super().tool()
        told = f"{self.description}\nPass the tool's text, whole, as the string `input`."
        if self.format and self.format.definition:
            told += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(self.name, told.lstrip(), _TEXT)


class OfferedTool(SingleTool):
    """One tool, a `namespace` of them, or a `tool_search` that the client runs."""

    tools: Annotated[list[SingleTool], SOME_TOOLS] = Field([], exclude_if=_unset)

    @model_validator(mode="before")
    @classmethod
    def _name_the_nameless(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") in (SEARCH, "web_search"):
            return {**given, "name": given["type"]}
        return given

    @classmethod
    def accepts(cls, given: dict[str, object]) -> bool:
        match given:
            case {"type": "namespace"} | {"type": "tool_search", "execution": "client"}:
                return True
            # Codex's default: a search of the server's own index alone, and ours has nothing in it.
            case {"type": "web_search", "external_web_access": False}:
                return True
        return super().accepts(given)


class Offer(NamedTuple):
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    given: SingleTool
    namespace: str

    def call(self, arguments: str, is_whole: bool) -> Json:
        """An item's fields. Half a patch or a script would be run, so none of it is given."""
        named = {"name": self.given.name} | (
            {"namespace": self.namespace} if self.namespace else {}
        )
        if self.given.type == "function":
            return {"type": "function_call", **named, "arguments": arguments}
        fields = object_in(arguments) if is_whole else {}
        if self.given.type == SEARCH:
            return {"type": "tool_search_call", "execution": "client", "arguments": fields}
        texts = (text for text in (fields.get("input"), *fields.values()) if isinstance(text, str))
        return {"type": "custom_tool_call", **named, "input": next(texts, "")}


def offers(tools: Iterable[OfferedTool]) -> list[Offer]:
    found = []
    for each in tools:
        if each.type == "namespace":
            for inner in each.tools:
                tool = replace(inner.tool(), name=qualified(each.name, inner.name))
                found.append(Offer(tool, inner, each.name))
        elif each.type != "web_search":
            found.append(Offer(each.tool(), each, ""))
    return found
