"""A request measured against the context before it is sent, as our own engine would do."""

from dataclasses import replace

from colab_llm.backends.upstream import wire
from colab_llm.backends.upstream.peer import Peer
from colab_llm.backends.upstream.remote import ASSUMED_CONTEXT
from colab_llm.chat.history import alternating
from colab_llm.chat.image_marks import marked, unmarked
from colab_llm.errors import ContextLengthError, RequestError
from colab_llm.generation import Chat, Request

_LONGEST_TOKEN = 64  # characters, on average over any real prompt


async def fit(peer: Peer, request: Request, context: int | None) -> tuple[Request, int]:
    """The request with a `max_tokens` that there is room for, and its prompt's tokens if known."""
    prompt = request.prompt
    name = "messages" if isinstance(prompt, Chat) else "prompt"
    if context and (size := wire.size(prompt)) > context * _LONGEST_TOKEN:
        if isinstance(prompt, Chat) or not request.cut_to_fit:
            raise _too_long(context, f"{size} characters", name)
        prompt = prompt[-context * _LONGEST_TOKEN :]
    if not context or not (peer.tokenizes or isinstance(prompt, tuple)):
        # Left out, a text completion would end after OpenAI's default of 16 tokens.
        wanted = request.max_tokens
        if wanted is None and not isinstance(prompt, Chat):
            wanted = (context or ASSUMED_CONTEXT) // 2
        return replace(request, prompt=prompt, max_tokens=wanted), 0
    if isinstance(prompt, Chat):
        prompt, tokens = await tokenize_chat(peer, prompt)
    else:
        tokens = prompt if isinstance(prompt, tuple) else await peer.tokenize(prompt)
    count = len(tokens)
    if request.suffix:
        count += len(await peer.tokenize(request.suffix)) + 3 if peer.tokenizes else 0
    wanted = context if request.max_tokens is None else request.max_tokens
    excess = count + min(wanted, context // 2) - context
    if request.cut_to_fit and not isinstance(prompt, Chat) and 0 < excess < len(tokens) - 1:
        start = await peer.tokenize("") if peer.tokenizes else ()  # BOS, where there is one
        start = start if tokens[: len(start)] == start else ()
        prompt, count = start + tokens[len(start) + excess :], count - excess
        if request.suffix:  # the gap is between texts
            prompt = await peer.decode(prompt)
    if not count:
        raise RequestError("The prompt is empty. Send some text.", name)
    if count + (wanted != 0) > context:
        raise _too_long(context, f"{count} tokens", name)
    return replace(request, prompt=prompt, max_tokens=min(wanted, context - count)), count


async def tokenize_chat(peer: Peer, chat: Chat) -> tuple[Chat, tuple[int, ...]]:
    """The chat in a form that the upstream's template takes, and its tokens."""
    try:
        return chat, await peer.tokenize(chat)
    except ContextLengthError:
        raise
    except RequestError:
        if any(message.tool_calls or message.answers for message in chat.messages):
            raise
        texts, images = marked(chat.messages)
        for system_role in (True, False):
            messages = tuple(unmarked(each, images) for each in alternating(texts, system_role))
            if messages != chat.messages:
                try:
                    repaired = replace(chat, messages=messages)
                    return repaired, await peer.tokenize(repaired)
                except RequestError:
                    continue
        raise


def _too_long(context: int, size: str, name: str) -> ContextLengthError:
    return ContextLengthError(
        f"This model's maximum context length is {context} tokens, answer included, "
        f"and the prompt has {size}. Shorten it.",
        name,
    )
