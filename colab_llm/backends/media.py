"""Images, audio and files in a chat, for a model that reads only text."""

from dataclasses import replace
from itertools import dropwhile

from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Media


def as_text(chat: Chat) -> Chat:
    """With a note in place of each. Raises RequestError if the user's question itself has one.

    A client sends its whole history with every turn, so to refuse media there, or in a tool's
    result, would end the conversation for good.
    """
    if all(isinstance(message.content, str) for message in chat.messages):
        return chat
    if asked_about := _asked_about(chat):
        param = asked_about[0].param
        raise RequestError(
            f"{param}: This server does not support images, audio or files other than "
            "plain text. Send only text.",
            param,
        )
    messages = tuple(replace(message, content=message.text) for message in chat.messages)
    return replace(chat, messages=messages)


def _asked_about(chat: Chat) -> list[Media]:
    messages = chat.messages[:-1] if chat.continues else chat.messages
    latest_first = [message for message in reversed(messages) if message.role != "system"]
    if not latest_first or latest_first[0].role != "user":
        return []
    # Agents pass on a tool's image in a user's message, straight after the tool's result.
    before = next(dropwhile(lambda message: message.role == "user", latest_first), None)
    if before and before.role == "tool":
        return []
    return [part for part in latest_first[0].parts if isinstance(part, Media)]
