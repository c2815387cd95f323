"""Tells which requests carry on the same conversation, without keeping their text."""

from colab_llm.generation import Chat, Request

_STEP = 256  # characters or tokens of a raw prompt
_MOST = 64


def prefixes(request: Request) -> list[int]:
    """A hash of each of the prompt's beginnings, shortest first. A system prompt is not one."""
    prompt, digest = request.prompt, hash(request.caller)
    if not isinstance(prompt, Chat):
        steps = range(0, min(len(prompt), _STEP * _MOST), _STEP)
        return [digest := hash((digest, prompt[at : at + _STEP])) for at in steps]
    found = []
    for message in prompt.messages:
        digest = hash((digest, message.role, message.parts))
        if message.role != "system":
            found.append(digest)
    return found


def is_follow_up(request: Request) -> bool:
    """Whether a server may hold enough of it to be worth some waiting."""
    steps = len(prefixes(request))
    return steps > (1 if isinstance(request.prompt, Chat) else 4)
