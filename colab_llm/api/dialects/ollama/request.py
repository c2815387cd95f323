"""The bodies of /api/chat and /api/generate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from colab_llm.api.dialects.openai.chat_request import ChatMessage, ChatTool
from colab_llm.api.fields.content import joined
from colab_llm.api.fields.sampling import Options, TopLogprobs
from colab_llm.api.fields.schemas import ANY_OBJECT, Schema
from colab_llm.api.fields.thinking import Effort
from colab_llm.api.fields.tools import SOME_TOOLS, with_tools
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import Body, should_be, unsupported
from colab_llm.backends.base import ModelInfo
from colab_llm.generation import Chat, JsonSchema, Media, Message, Request, ToolCall

_Images = Annotated[list[str], Field(fail_fast=True)]
_REPEAT_LAST_N = 64  # Ollama's default


def _with_images(message: Message, images: list[str], param: str) -> Message:
    """They go before the text, as in Ollama."""
    media = [Media("image", f"{param}[{index}]", data) for index, data in enumerate(images)]
    return replace(message, content=joined([*media, *message.parts]))


class ModelOptions(Options):
    """Those for loading a model, such as `num_ctx`, are the owner's to set, and are ignored."""

    num_predict: int = Field(-1, le=limits.INT64)
    """0 or less: until the model or its context ends."""
    repetition_penalty: float | None = Field(None, ge=0, le=100, alias="repeat_penalty")
    repetition_sustain: int | None = Field(None, ge=-1, le=limits.INT32, alias="repeat_last_n")

    def request(self, prompt: Chat | str, model: ModelInfo) -> Request:
        cap = self.num_predict if self.num_predict > 0 else None
        request = self.request_for(prompt, model.sampling, cap)
        sampling = request.sampling
        if 0 in (self.repetition_penalty, self.repetition_sustain):
            sampling = replace(sampling, repetition_penalty=1.0, repetition_sustain=-1)
        elif self.repetition_penalty and not self.repetition_sustain:
            window = -1 if "repetition_sustain" in model.lacks else _REPEAT_LAST_N
            sampling = replace(sampling, repetition_sustain=window)
        return replace(request, sampling=sampling)


class Generation(Body):
    model: str | None = None
    """Any name, or none, gets the loaded model."""
    stream: bool = True
    options: Annotated[ModelOptions, BeforeValidator(lambda given: given or {})] = ModelOptions()
    format: Annotated[Literal["", "json"] | Schema, should_be('"json" or a JSON schema')] = ""
    think: Annotated[bool | Effort | None, should_be("true, false or a level such as high")] = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    truncate: bool = True
    """A chat that is too long loses its oldest turns."""
    keep_alive: Any = None
    """The model stays loaded, whatever this is."""

    def prompt_for_model(self) -> Chat | str | None:
        """None where the client only asks for the model to be loaded."""
        raise NotImplementedError

    def request(self, prompt: Chat | str, model: ModelInfo) -> Request:
        constraint = JsonSchema(self.format) if isinstance(self.format, dict) else ANY_OBJECT
        return replace(
            self.options.request(prompt, model),
            constraint=constraint if self.format else None,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            model=self.model,
        )

    def _chat(self, messages: tuple[Message, ...]) -> Chat:
        if isinstance(self.think, str):
            return Chat(messages, self.think != "none", effort=self.think)
        return Chat(messages, self.think)


class OllamaMessage(ChatMessage):
    reasoning_content: str = Field("", validation_alias="thinking")
    images: _Images = Field([])
    tool_name: str = ""


class OllamaChatRequest(Generation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    messages: list[OllamaMessage] = Field([], max_length=limits.MESSAGES, fail_fast=True)
    """If the last is the assistant's, the answer carries it on."""
    tools: Annotated[list[ChatTool], SOME_TOOLS] = Field([])

    def prompt_for_model(self) -> Chat | None:
        if not (messages := tuple(self._messages())):
            return None
        continues = messages[-1].role == "assistant" and not messages[-1].tool_calls
        chat = replace(self._chat(messages), continues=continues)
        return with_tools(chat, (each.function.tool() for each in self.tools), "auto", True)

    def _messages(self) -> Iterator[Message]:
        """Ollama's calls need no id: a result answers the first open call of its tool's name."""
        unanswered: list[ToolCall] = []
        for index, given in enumerate(self.messages):
            param = f"messages[{index}]"
            message = given.model_copy(update={"content": given.content or ""}).message(param, "")
            if message.tool_calls:
                unanswered = [
                    replace(call, id=call.id or f"call_{index}_{number}")
                    for number, call in enumerate(message.tool_calls)
                ]
                message = replace(message, tool_calls=tuple(unanswered))
            elif message.role == "tool" and not message.answers and unanswered:
                near = unanswered[: limits.TOOLS]
                place = next((n for n, call in enumerate(near) if call.name == given.tool_name), 0)
                message = replace(message, answers=unanswered.pop(place).id)
            yield _with_images(message, given.images, f"{param}.images")


class GenerateRequest(Generation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello!"}]})

    prompt: str = ""
    system: str = ""
    images: _Images = Field([])
    suffix: str = ""
    raw: bool = False
    """Give the model the prompt as it is, with no chat template."""
    template: str = ""
    context: list[Any] = Field([])

    def prompt_for_model(self) -> Chat | str | None:
        if self.template:
            raise unsupported("template", "Go templates, but takes a whole prompt with `raw`")
        if self.context:
            raise unsupported("context", "it, but takes earlier turns at /api/chat")
        if not (self.prompt or self.suffix or self.images):
            return None
        if self.raw or self.suffix:
            if self.images:
                raise unsupported("images", "them with `raw` or a suffix")
            return self.prompt
        question = _with_images(Message("user", self.prompt), self.images, "images")
        return self._chat(
            (Message("system", self.system), question) if self.system else (question,)
        )

    def request(self, prompt: Chat | str, model: ModelInfo) -> Request:
        request = super().request(prompt, model)
        if isinstance(prompt, Chat):
            return request
        return replace(request, suffix=self.suffix or None, prompt_format="none")
