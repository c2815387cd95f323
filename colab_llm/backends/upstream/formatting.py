"""Prompt formats, applied here so that they work on any upstream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

import jinja2

from colab_llm.backends.upstream import wire
from colab_llm.chat import formats
from colab_llm.chat.formats import PromptFormat
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Event, Message, Request, Text


@dataclass(frozen=True)
class Formatting:
    chats: PromptFormat | None  # None leaves a chat to the upstream's template
    has_template: bool
    raw: str | None  # the name for a text prompt whose request gives none

    def apply(self, request: Request) -> Request:
        prompt, name = request.prompt, request.prompt_format
        request = replace(request, prompt_format=None)
        if isinstance(prompt, Chat):
            return self._chat(request, prompt)
        is_plain = isinstance(prompt, str) and not request.suffix
        name = (name or (is_plain and not request.echo and self.raw) or "none").strip().lower()
        if name == "none":
            return request
        if not (is_plain and isinstance(prompt, str)) or (request.echo and name == "chat"):
            raise RequestError(
                "prompt_format: It cannot go with a suffix, token ids or this echo. Leave it out.",
                "prompt_format",
            )
        if name == "chat":
            return self._chat(request, Chat((Message("user", prompt),), thinking=False))
        named = formats.named(name)
        return replace(request, prompt=named.wrap(prompt), stop=request.stop + named.stops)

    def _chat(self, request: Request, chat: Chat) -> Request:
        if not self.chats:
            if self.has_template:
                return replace(request, prompt=chat)
            raise RequestError(
                "This model has no chat template. Start the server with --prompt-format and a "
                f"Jinja file or one of: {', '.join(formats.NAMES)}.",
                "messages",
            )
        uses_tools = wire.offered(chat) or any(m.tool_calls or m.answers for m in chat.messages)
        if uses_tools or chat.template_options:
            name = "tools" if uses_tools else "chat_template_kwargs"
            raise RequestError(f"{name}: This prompt format has none. Leave them out.", name)
        messages = chat.messages
        try:
            text = self.chats.wrap(messages[:-1] if chat.continues else messages)
        except jinja2.TemplateError:  # its words could quote the messages
            raise RequestError(
                "The prompt format refuses these messages. End them with the user's.", "messages"
            ) from None
        text += messages[-1].text if chat.continues else ""
        return replace(request, prompt=text, stop=request.stop + self.chats.stops)


async def without_first_space(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """For a chat that was sent as text, whose answer follows a label such as `ASSISTANT:`."""
    begun = set()
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text) and event.choice not in begun:
                begun.add(event.choice)
                event = replace(event, text=event.text.removeprefix(" "))
                if not (event.text or event.logprobs):
                    continue
            yield event
