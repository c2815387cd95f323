"""Repairs to a conversation, for templates that will not take it as clients send it."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from colab_llm.chat.thinking import ThinkingSplitter, ThinkingTags
from colab_llm.generation import Message, Tool, ToolCall

NO_PARAMETERS: Mapping[str, Any] = {"type": "object", "properties": {}}
_TOOL_GUIDE = """You can call these tools:

{tools}

To call one, write its name and its arguments as JSON between these tags, and wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If no tool is needed, answer as usual."""


def thinking_apart(messages: Sequence[Message], tags: ThinkingTags) -> list[Message]:
    """Templates find earlier thinking by its tags, which they miss once those are made text."""

    def split(message: Message) -> Message:
        thought, answer = ThinkingSplitter(False, tags).feed(message.text, last=True)
        return replace(message, content=answer, reasoning=message.reasoning or thought)

    return [split(m) if m.role == "assistant" else m for m in messages]


def alternating(messages: Sequence[Message], system_role: bool) -> list[Message]:
    """User and assistant in turn, from the user, after one system message if `system_role`.

    A greeting that comes before the user has spoken counts as a system message.
    """
    spoken = (i for i, m in enumerate(messages) if m.role == "user" or m.tool_calls)
    first = next(spoken, None)
    as_system = system_role and first is not None
    opening = [Message("system" if as_system else "user", m.text) for m in messages[:first]]
    rest = [replace(m, role="user") if m.role == "system" else m for m in messages[len(opening) :]]
    joined: list[Message] = []
    for speaker, group in groupby([*opening, *rest], lambda m: m.role):
        run = list(group)
        content = "\n\n".join(m.text for m in run if m.text)
        calls = tuple(call for m in run for call in m.tool_calls)
        if speaker == "tool":
            joined += run
        else:
            joined.append(Message(speaker, content, calls, run[-1].reasoning))
    return joined


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Parallel calls as turns of one call each, with its result after it."""
    turns: list[list[Message]] = []
    waiting: dict[str | None, deque[list[Message]]] = defaultdict(deque)  # by the call's id
    for message in messages:
        if message.tool_calls:
            for index, call in enumerate(message.tool_calls):
                speaker = Message("assistant", "") if index else message
                turns.append([replace(speaker, tool_calls=(call,))])
                waiting[call.id].append(turns[-1])
        elif message.role == "tool" and waiting[message.answers]:
            waiting[message.answers].popleft().append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def results_answered(messages: Sequence[Message]) -> list[Message]:
    """With an empty answer wherever the user speaks right after a tool's result."""
    answered: list[Message] = []
    for message in messages:
        if message.role == "user" and answered and answered[-1].role == "tool":
            answered.append(Message("assistant", ""))
        answered.append(message)
    return answered


def text_as_thinking(messages: Sequence[Message]) -> list[Message]:
    """For gpt-oss, whose template takes thinking or text before a call, but not both."""
    return [
        replace(m, content="", reasoning=f"{m.reasoning}\n\n{m.text}")
        if m.tool_calls and m.reasoning and m.text
        else m
        for m in messages
    ]


def tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that knows no tools: definitions, calls and results in Hermes' syntax."""

    def dumped(**fields: object) -> str:
        return json.dumps(fields, ensure_ascii=False)

    def as_text(message: Message) -> Message:
        if message.role == "tool":
            return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
        calls = [
            f"<tool_call>\n{dumped(name=call.name, arguments=arguments_of(call))}\n</tool_call>"
            for call in message.tool_calls
        ]
        content = "\n".join(filter(None, [message.text, *calls]))
        return replace(message, content=content, tool_calls=())

    listed = "\n".join(dumped(**definition(tool)) for tool in tools)
    guide = [Message("system", _TOOL_GUIDE.format(tools=listed))] if tools else []
    at = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    return [*messages[:at], *guide, *map(as_text, messages[at:])]


def without_old_turns(history: Sequence[Message]) -> tuple[Message, ...]:
    """Less the older half of the user's turns and their answers. Empty if there is but one."""
    starts = [index for index, piece in enumerate(history) if piece.role == "user"]
    if len(starts) < 2:
        return ()
    cut = starts[len(starts) // 2]
    return (*(piece for piece in history[:cut] if piece.role == "system"), *history[cut:])


def definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or NO_PARAMETERS
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def arguments_of(call: ToolCall) -> Mapping[str, Any]:
    """Agents send back calls that were cut short, and the conversation must be able to go on."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # it may spell a lone surrogate
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}
