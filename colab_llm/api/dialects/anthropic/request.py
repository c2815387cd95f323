"""The body of a request for a message."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field

from colab_llm.api.fields.content import (
    Content,
    PartField,
    as_parts,
    as_turns,
    content_of,
    joined,
    parts_of,
    result_as_content,
)
from colab_llm.api.fields.sampling import MaxTokens, Options
from colab_llm.api.fields.schemas import FINITE, Format, as_json
from colab_llm.api.fields.tools import SOME_TOOLS, Function, NamedTool, ToolChoice, with_tools
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, should_be, unsupported
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Message, Part, Request, Sampling, ToolCall

# Claude Code opens its system prompt with this line, which changes and would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
_Item = TypeVar("_Item")


def _listed(content: str | list[_Item]) -> list[_Item]:
    return [] if isinstance(content, str) else content


class ResultPart(PartField):
    tool_name: str = ""
    """A `tool_reference`'s: the deferred tool that a search has found."""

    def read(self, param: str) -> Iterator[Part]:
        if self.type == "tool_reference":
            yield f"The tool {self.tool_name} can now be called."
        else:
            yield from super().read(param)


class ContentBlock(PartField):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Annotated[dict[str, Any], FINITE] = Field({})
    tool_use_id: str | None = None
    content: Annotated[
        str | Annotated[list[ResultPart], Field(fail_fast=True)],
        BeforeValidator(lambda result: as_parts(result_as_content(result))),
    ] = ""
    is_error: bool = False

    def piece(self, role: Literal["system", "user", "assistant"], param: str) -> Message:
        match self.type, role:
            case "thinking" | "redacted_thinking", "assistant":
                return Message(role, "", reasoning=self.thinking)
            case "tool_use", "assistant":
                return Message(role, "", (ToolCall(self.id, self.name, as_json(self.input)),))
            case "tool_result", "user":
                parts = parts_of(self.content, param)
                if self.is_error:
                    opens_with_text = bool(parts) and isinstance(parts[0], str)
                    parts.insert(0, f"Error: {parts.pop(0) if opens_with_text else ''}")
                return Message("tool", joined(parts), answers=self.tool_use_id)
        return Message(role, content_of([self], param))


class InputMessage(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        str | Annotated[list[ContentBlock], Field(fail_fast=True)],
        BeforeValidator(as_parts),
        should_be("a string or a list of content blocks"),
    ]

    def pieces(self, param: str) -> Iterator[Message]:
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        pieces = (block.piece(self.role, param) for block in self.content)
        for role, run in groupby(pieces, lambda piece: piece.role):
            if role in ("system", "user"):
                yield Message(role, joined(part for piece in run for part in piece.parts))
            else:
                yield from run


class ClientTool(Function):
    defer_loading: bool = False
    """Keep it from the model until a tool's result refers to it."""

    @classmethod
    def accepts(cls, given: dict[str, object]) -> bool:
        return given.get("type") in (None, "custom")


class ToolUse(Body):
    type: Literal["auto", "none", "any", "required", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(name=self.name)
        return "required" if self.type == "any" else self.type


def _as_object(choice: object) -> object:
    """Proxies pass on OpenAI's bare word."""
    return {"type": choice} if isinstance(choice, str) else choice


class Thinking(Body):
    type: str
    """`disabled` turns thinking off, and any other turns it on."""


class OutputConfig(Body):
    format: Format | None = None


class MessageInput(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}]
        }
    )

    model: str | None = None
    """Any name, or none, gets the loaded model."""
    system: Content = ""
    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer carries it on."""
    tools: Annotated[list[ClientTool], SOME_TOOLS] = Field([])
    tool_choice: Annotated[ToolUse, BeforeValidator(_as_object)] = ToolUse()
    thinking: Thinking | None = None
    mcp_servers: tuple[Any, ...] = ()
    """Only empty."""

    def chat(self) -> Chat:
        if self.mcp_servers:
            raise unsupported("mcp_servers")
        turns = as_turns(
            piece
            for index, turn in enumerate(self.messages)
            for piece in turn.pieces(f"messages[{index}].content")
        )
        if not turns:
            raise RequestError("messages: They are all empty. Send some text.", "messages")
        chat = Chat(
            (*self._system(), *turns),
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            continues=turns[-1].role == "assistant" and not turns[-1].tool_calls,
        )
        choice = self.tool_choice
        blocks = (block for turn in self.messages for block in _listed(turn.content))
        found = {part.tool_name for block in blocks for part in _listed(block.content)}
        found.add(choice.name)
        return with_tools(
            chat,
            (each.tool() for each in self.tools if not each.defer_loading or each.name in found),
            choice.choice(),
            parallel=not choice.disable_parallel_tool_use,
        )

    def _system(self) -> list[Message]:
        system = self.system
        if isinstance(system, list):
            system = [part for part in system if not (part.text or "").startswith(_BILLING)]
        content = content_of(system, "system")
        return [Message("system", content)] if content else []


class MessageRequest(MessageInput, Options):
    max_tokens: MaxTokens = None
    """Default: until the model or its context ends."""
    stream: bool = False
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    """The older place of `output_config.format`."""

    def request(self, defaults: Sampling) -> Request:
        wanted = self.output_config.format or self.output_format
        request = self.request_for(self.chat(), defaults, self.max_tokens)
        return replace(request, constraint=wanted.constraint("output_config.format"))
