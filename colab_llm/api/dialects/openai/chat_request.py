"""The body of a chat completion."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from colab_llm.api.dialects.openai.fields import SharedFields
from colab_llm.api.fields.content import Content, content_of, result_as_content
from colab_llm.api.fields.sampling import PositiveMaxTokens, TopLogprobs
from colab_llm.api.fields.schemas import as_json
from colab_llm.api.fields.thinking import Effort, TemplateOptions, chat_of
from colab_llm.api.fields.tools import (
    SOME_TOOLS,
    Function,
    ToolChoice,
    Typed,
    with_tools,
)
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, should_be, unsupported
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Message, Request, Sampling, ToolCall


def _as_json_text(given: object) -> object:
    """Ollama's clients, and code that replays a call by hand, send the object itself."""
    return as_json(given) if isinstance(given, dict) else given


class Called(Body):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)] = ""

    def call(self, call_id: str) -> ToolCall:
        return ToolCall(call_id, self.name, self.arguments or "{}")


class Call(Body):
    id: str = ""
    function: Called


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: Called | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_tools_value_as_text(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("role") in ("tool", "function"):
            return {**given, "content": result_as_content(given.get("content"))}
        return given

    def message(self, param: str, legacy_id: str) -> Message:
        """`legacy_id` pairs a `function_call` with its result, since neither has an id."""
        if self.content is None and self.role == "user":
            raise RequestError(f"{param}.content: Field required.", f"{param}.content")
        content = content_of(self.content or "", f"{param}.content")
        match self.role:
            case "assistant":
                calls = [each.function.call(each.id) for each in self.tool_calls]
                calls += [self.function_call.call(legacy_id)] if self.function_call else []
                return Message("assistant", content, tuple(calls), self.reasoning_content)
            case "tool":
                return Message("tool", content, answers=self.tool_call_id)
            case "function":
                return Message("tool", content, answers=legacy_id)
        return Message("user" if self.role == "user" else "system", content)


class ChatTool(Typed):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _in_the_form_of_responses(cls, given: object) -> object:
        if isinstance(given, dict) and "name" in given and "function" not in given:
            return {**given, "function": given}
        return given


class Conversation(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    reasoning_effort: Effort | None = None
    """`none` turns thinking off, and any other turns it on."""
    chat_template_kwargs: TemplateOptions = Field({})
    """Variables for the chat template. Its `enable_thinking` wins over `reasoning_effort`."""
    continue_final_message: bool = False
    """Carry on the last message, which is the assistant's."""
    tools: Annotated[list[ChatTool], SOME_TOOLS] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], SOME_TOOLS] = Field([])
    """The older form of `tools`. The answer then has a `function_call`."""
    function_call: ToolChoice = "auto"

    def chat(self) -> Chat:
        if self.functions and self.tools:
            raise unsupported("functions", "it together with tools")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise unsupported("continue_final_message", "it unless the assistant spoke last")
        chat = chat_of(self._messages(), self.reasoning_effort, self.chat_template_kwargs)
        return replace(self._with_tools(chat), continues=self.continue_final_message)

    def _messages(self) -> Iterator[Message]:
        legacy_calls = 0
        for index, each in enumerate(self.messages):
            legacy_calls += each.function_call is not None
            yield each.message(f"messages[{index}]", f"call{legacy_calls:05}")

    def _with_tools(self, chat: Chat) -> Chat:
        functions = self.functions or [each.function for each in self.tools]
        tools = [each.tool() for each in functions]
        parallel = self.parallel_tool_calls and not self.functions
        choice = self.tool_choice if self.function_call == "auto" else self.function_call
        return with_tools(chat, tools, choice, parallel)


class ChatRequest(Conversation, SharedFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}]
        }
    )

    max_completion_tokens: PositiveMaxTokens = Field(
        None,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "max_new_tokens"),
    )
    """Also `max_tokens` or `max_new_tokens`. Default: until the model or its context ends."""
    logprobs: Annotated[bool | TopLogprobs, should_be("true, false or a count up to 20")] = False
    """A count, as in text completions, stands for `top_logprobs`."""
    top_logprobs: TopLogprobs = 0
    modalities: tuple[Any, ...] = ()
    """Only `text`."""
    web_search_options: Any = None

    def request(self, defaults: Sampling) -> Request:
        self._refuse_unsupported()
        chat = self.chat()
        if self.best_of > self.n and chat.tools and chat.tool_choice != "none":
            raise unsupported("best_of", "it with tools, as a call has no logprobs to rank it by")
        count = 0 if isinstance(self.logprobs, bool) else self.logprobs
        return replace(
            self.request_for(chat, defaults, self.max_completion_tokens),
            logprobs=(self.top_logprobs or count) if self.logprobs or self.top_logprobs else None,
        )

    def _refuse_unsupported(self) -> None:
        asked = {
            "modalities": any(modality != "text" for modality in self.modalities),
            "web_search_options": self.web_search_options is not None,
            "echo": self.echo,
            "suffix": self.suffix,
        }
        for name, is_asked in asked.items():
            if is_asked:
                raise unsupported(name, "it in a chat")
