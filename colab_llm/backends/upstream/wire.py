"""A Request in OpenAI's words, and the names of what it asks for beyond plain text."""

import base64
import json
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import groupby
from typing import Any

from colab_llm.generation import (
    Chat,
    Image,
    JsonSchema,
    Message,
    OneOf,
    Part,
    Regex,
    Request,
    Sampling,
    Tool,
)

_NEUTRAL = Sampling()
_FILTERS = ("top_k", "min_p", "typical")
_WINDOW = ("repetition_sustain", "repetition_decay")
_CONSTRAINTS = {JsonSchema: "response_format", Regex: "regex", OneOf: "choice"}


def needs(request: Request) -> Iterator[str]:
    """Sampling's fields by their own names, and the rest by their names in a request."""
    sampling = request.sampling
    for name in (field.name for field in fields(Sampling)):
        has_no_effect = (name in _FILTERS and sampling.temperature == 0) or (
            name in _WINDOW and sampling.repetition_penalty == 1
        )
        if getattr(sampling, name) != getattr(_NEUTRAL, name) and not has_no_effect:
            yield name
    if request.constraint:
        yield _CONSTRAINTS[type(request.constraint)]
    asked: dict[str, object] = {
        "logprobs": request.logprobs is not None,
        "echo": request.echo and request.logprobs is not None,
        "suffix": request.suffix,
        "num_beams": request.beams > 1,
        "dola_layers": request.dola_layers,
        "prompt": isinstance(request.prompt, tuple),
    }
    if isinstance(chat := request.prompt, Chat):
        asked |= {
            "tool_choice": chat.tool_choice not in ("auto", "none"),
            "continue_final_message": chat.continues,
            "chat_template_kwargs": chat.template_options,
        }
    yield from (name for name, is_asked in asked.items() if is_asked)


def offered(chat: Chat) -> tuple[Tool, ...]:
    return () if chat.tool_choice == "none" else chat.tools


def images_after_results(chat: Chat) -> Chat:
    """OpenAI's protocol has only text in a tool's result, so its images follow from the user."""
    messages: list[Message] = []
    for role, grouped in groupby(chat.messages, lambda message: message.role):
        run = list(grouped)
        if role == "tool" and (images := [image for each in run for image in each.images]):
            run = [*map(_with_pointers, run), Message("user", tuple(images))]
        messages += run
    return replace(chat, messages=tuple(messages))


def _with_pointers(result: Message) -> Message:
    texts = (part if isinstance(part, str) else "[The image follows.]" for part in result.parts)
    return replace(result, content="\n".join(texts))


def chat_fields(chat: Chat) -> dict[str, Any]:
    body: dict[str, Any] = {"messages": [_message(each) for each in chat.messages]}
    if tools := offered(chat):
        choice = chat.tool_choice
        body["tools"] = [_function(**_described(tool)) for tool in tools]
        body["tool_choice"] = _function(name=choice.name) if isinstance(choice, Tool) else choice
        body["parallel_tool_calls"] = chat.parallel_calls
    return body


def template_fields(chat: Chat) -> dict[str, Any]:
    """vLLM's additions, which others have taken up."""
    body: dict[str, Any] = {
        "chat_template_kwargs": {**chat.template_options, "enable_thinking": bool(chat.thinking)}
    }
    if chat.continues:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def openai_body(request: Request, model: str) -> dict[str, Any]:
    sampling, prompt, logprobs = request.sampling, request.prompt, request.logprobs
    biases = {**sampling.logit_bias, **dict.fromkeys(sampling.suppress_tokens, -100)}
    body: dict[str, Any] = {
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "max_tokens": request.max_tokens,
        "seed": sampling.seed,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": {str(token): bias for token, bias in biases.items()} or None,
        "stop": request.stop or None,
    }
    if isinstance(prompt, Chat):
        body |= chat_fields(prompt)
        body |= {} if logprobs is None else {"logprobs": True, "top_logprobs": logprobs}
    else:
        body |= {"prompt": prompt, "logprobs": logprobs, "suffix": request.suffix or None}
        body["echo"] = request.echo or None
    if isinstance(request.constraint, JsonSchema):
        schema = {"name": "answer", "schema": request.constraint.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {name: value for name, value in body.items() if value is not None}


def size(prompt: Chat | str | tuple[int, ...]) -> int:
    """Roughly in characters."""
    if not isinstance(prompt, Chat):
        return len(prompt) * (1 if isinstance(prompt, str) else 4)
    calls = sum(len(call.arguments) for each in prompt.messages for call in each.tool_calls)
    tools = sum(len(json.dumps(_described(tool))) for tool in offered(prompt))
    return calls + tools + sum(len(each.text) for each in prompt.messages)


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, **_function(name=call.name, arguments=call.arguments)}
        for call in message.tool_calls
    ]
    optional = {
        "tool_calls": calls,
        "tool_call_id": message.answers,
        "reasoning_content": message.reasoning,
    }
    given = {name: value for name, value in optional.items() if value}
    content = list(map(_part, message.parts)) if message.images else message.text
    return {"role": message.role, "content": content, **given}


def _part(part: Part) -> dict[str, Any]:
    if not isinstance(part, Image):
        return {"type": "text", "text": part}
    url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _described(tool: Tool) -> dict[str, Any]:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return described | ({"strict": True} if tool.strict else {})


def _function(**details: Any) -> dict[str, Any]:
    return {"type": "function", "function": details}
