"""The body of a request for a response."""

import pickle
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field

from colab_llm.api.dialects.responses.items import FORGOTTEN, Item
from colab_llm.api.dialects.responses.store import Store
from colab_llm.api.dialects.responses.tools import Offer, OfferedTool, offers
from colab_llm.api.fields.content import as_turns
from colab_llm.api.fields.sampling import Options, PositiveMaxTokens, TopLogprobs
from colab_llm.api.fields.schemas import Format
from colab_llm.api.fields.thinking import Effort, TemplateOptions, chat_of
from colab_llm.api.fields.tools import SOME_TOOLS, ToolChoice, with_tools
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import FAIL_FAST, Body, should_be, unsupported
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Message, Request, Sampling

_Metadata = Annotated[dict[str, str], FAIL_FAST, should_be("an object of strings")]


class History(NamedTuple):
    pieces: tuple[Message, ...]  # one for each item
    added: tuple[Offer, ...]  # the tools that items have brought
    offered: tuple[Offer, ...]  # those, and the request's own


class NamedFormat(Format):
    name: str | None = None


class TextOptions(Body):
    format: NamedFormat = NamedFormat()


class ReasoningOptions(Body):
    effort: Effort | None = None
    """`none` turns thinking off, and any other turns it on."""


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseRequest(Options):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 64}]}
    )

    input: Annotated[
        list[Item],
        Field(max_length=limits.MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    """Keep the response in memory, for this key alone."""
    stream: bool = False
    max_output_tokens: PositiveMaxTokens = None
    tools: Annotated[list[OfferedTool], SOME_TOOLS] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateOptions = Field({})
    include: list[str] = Field([], fail_fast=True)
    """`message.output_text.logprobs` adds logprobs."""
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, a conversation that is too long loses its oldest turns."""
    metadata: _Metadata = Field({})
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    def history(self, store: Store) -> History:
        for name in ("background", "conversation", "prompt"):
            if getattr(self, name):
                raise unsupported(name)
        earlier: tuple[Message, ...] = ()
        added: tuple[Offer, ...] = ()
        if self.previous_response_id:
            if not (previous := store.get(self.previous_response_id)):
                raise RequestError(
                    f"previous_response_id: {FORGOTTEN} Send the whole conversation as input.",
                    "previous_response_id",
                )
            earlier, added = previous.asked + previous.output, pickle.loads(previous.added)
        if not 0 < len(earlier) + len(self.input) <= limits.MESSAGES:
            raise RequestError(
                f"input: With earlier turns, it should have 1 to {limits.MESSAGES} items.", "input"
            )
        added += tuple(offers(tool for item in self.input for tool in item.tools))
        said = (
            item.piece(store, f"input[{index}]")
            for index, item in enumerate(self.input)
            if item.type != "additional_tools"
        )
        return History((*earlier, *said), added, self._offered(added))

    def _offered(self, added: tuple[Offer, ...]) -> tuple[Offer, ...]:
        """A search may find a tool twice, or one that `tools` has too: the latest stays."""
        by_name = {offer.tool.name: offer for offer in added}
        own = (offer for offer in offers(self.tools) if offer.tool.name not in by_name)
        return (*own, *by_name.values())

    def chat(self, history: History) -> Chat:
        opening = [Message("system", self.instructions)] if self.instructions else []
        if not (messages := opening + as_turns(history.pieces)):
            raise RequestError("input: It has only tools. Add a message.", "input")
        chat = chat_of(messages, self.reasoning.effort, self.chat_template_kwargs)
        tools = (offer.tool for offer in history.offered)
        return with_tools(chat, tools, self.tool_choice, self.parallel_tool_calls)

    def request(self, history: History, defaults: Sampling) -> Request:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            self.request_for(self.chat(history), defaults, self.max_output_tokens),
            constraint=self.text.format.constraint("text.format"),
            logprobs=self.top_logprobs if scored else None,
        )
