"""A chat as the text that a model was trained on, by its own template or a prompt format."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateSyntaxError

from colab_llm.chat import history
from colab_llm.chat.calls.styles import LLAMA, PLAIN, Style, style_in
from colab_llm.chat.controls import Controls
from colab_llm.chat.formats import NAMES, PromptFormat, for_repo
from colab_llm.chat.thinking import ALL_TAGS, THINK
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import RequestError, SettingsError
from colab_llm.generation import Chat, Message, Tool, ToolCall

_HERE = "\ufdd1"  # a noncharacter, to find a message in a template's output
_NO_PARAMETERS = {"type": "object", "properties": {}}
_SERVERS_OWN = re.compile(r"messages|conversations|\w+_tokens?")


@dataclass(frozen=True)
class Rendered:
    text: str
    style: Style  # that the model has been shown for its calls
    begun: bool  # the text ends inside the answer


class ChatTemplate:
    """What a template can do is found by trying it, since no two are written alike."""

    def __init__(self, vocabulary: Vocabulary, chosen: PromptFormat | None = None) -> None:
        """With no format chosen it is the model's own, which must exist."""
        self._tokenizer, self.chosen = vocabulary.tokenizer, chosen
        own = chosen.source if chosen else self._tokenizer.chat_template
        sources: dict[str, str] = own if isinstance(own, dict) else {"default": own}
        self._source = sources.get("default") or next(iter(sources.values()))
        self._tool_source = sources.get("tool_use", self._source)
        source = self._source + self._tool_source

        self._controls = Controls(
            word
            for word, token in vocabulary.added.items()
            if token in vocabulary.special or word in source or word.startswith(("<|", "<\uff5c"))
        )
        known = (t for place in (source, vocabulary.added) for t in ALL_TAGS if t.close in place)
        self.tags = next(known, None)
        self._in_parts = False
        if self._after([Message("user", _HERE)]) is None:  # some multimodal ones read only lists
            self._in_parts = True
            self._in_parts = self._after([Message("user", _HERE)]) is not None
        self._style = self._native_style()
        stops = chosen.stops if chosen else ()
        self.stops = tuple(stop for stop in stops if stop not in vocabulary.added)
        ends = {*stops, self._end_of_turn(vocabulary.added)}
        self.end_tokens = frozenset(
            vocabulary.added[end] for end in ends if end in vocabulary.added
        )

    def render(self, chat: Chat, thinking: bool) -> Rendered:
        """`thinking` holds where the chat does not say. Raises RequestError."""
        options = self._options(chat, thinking)
        tools = () if chat.tool_choice == "none" else chat.tools
        messages, begun = list(chat.messages), ""
        if chat.continues and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            begun = messages.pop().text
        messages = history.thinking_apart(messages, self.tags or THINK)
        messages += [Message("assistant", _HERE)] if begun else []
        for repaired, native in self._repairs(messages, tools):
            with contextlib.suppress(Exception):  # a template's own, which may quote the messages
                shown = tools if native else ()
                if self._loses_system(repaired, shown, options, cue=not begun):
                    continue
                text = self._apply(repaired, shown, options, cue=not begun)
                if begun:
                    text = text[: text.rindex(_HERE)] + self.as_text(begun)
                return Rendered(text, native or PLAIN, bool(begun))
        raise RequestError(
            "The model's chat template refuses these messages. End them with one from the user, "
            "or send the model's prompt format to /v1/completions.",
            "messages",
        )

    def require_works(self, name: str) -> None:
        try:
            fault = "" if _HERE in self._apply([Message("user", _HERE)]) else "it shows no message"
        except Exception as error:  # whatever the owner's template raises
            fault = f"{type(error).__name__}: {error}"
        if fault:
            raise SettingsError(
                f"--prompt-format {name} does not work as a chat template ({fault}). "
                "Mend it: it is given `messages`, each with a role and content."
            )

    def syntax_error(self) -> str | None:
        """Any other error may be the template's refusal of these very messages."""
        with contextlib.suppress(Exception):
            try:
                self._apply([Message("user", _HERE)])
            except TemplateSyntaxError as error:
                return f"line {error.lineno}: {error.message}"
        return None

    def as_text(self, text: str) -> str:
        typed: str = self._controls.as_text(text)
        return typed

    def _options(self, chat: Chat, thinking: bool) -> dict[str, Any]:
        given = chat.template_options
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters
        if any(name in reserved or _SERVERS_OWN.fullmatch(name) for name in given):
            raise RequestError(
                "Template options cannot set the template, its messages, tools or tokens, "
                "or how it is tokenized. Remove those.",
                "chat_template_kwargs",
            )
        asked = [chat.thinking, given.get("enable_thinking"), given.get("thinking"), thinking]
        thinking = next(each for each in asked if isinstance(each, bool))
        return {**self._controls.as_text(given), "enable_thinking": thinking, "thinking": thinking}

    def _repairs(
        self, messages: list[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[list[Message], Style | None]]:
        """Ever plainer forms of a conversation, each with its style if tools are left native."""
        has_tools = bool(tools) or any(m.tool_calls or m.role == "tool" for m in messages)
        if self._style or not has_tools:
            arranged = history.one_call_a_turn(messages) if self._style is LLAMA else messages
            if not (self.chosen and self.chosen.name in NAMES):  # ours expect strict turns
                yield arranged, self._style
            yield history.alternating(arranged, True), self._style
            yield history.alternating(arranged, False), self._style
        if has_tools:
            plain = history.tools_as_text(messages, tools)
            yield history.alternating(plain, True), None
            yield history.alternating(plain, False), None

    def _loses_system(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], cue: bool
    ) -> bool:
        """Some templates drop a system message in silence: always, or in some places."""
        if not (count := sum(m.role == "system" for m in messages)):
            return False
        outline = [replace(m, content=_HERE if m.role == "system" else "x") for m in messages]
        bare = [Tool(tool.name, "", _NO_PARAMETERS) for tool in tools[:1]]
        return self._apply(outline, bare, options, cue).count(_HERE) < count

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        cue: bool = True,
    ) -> str:
        definitions = [{"type": "function", "function": history.definition(t)} for t in tools]
        with_tools = tools or any(message.tool_calls for message in messages)
        turns = _turns(messages, self._in_parts, short_ids="[TOOL_CALLS]" in self._tool_source)
        text: str = self._tokenizer.apply_chat_template(
            self._controls.as_text(turns),
            tools=self._controls.as_text(definitions) or None,
            chat_template=self._tool_source if with_tools else self._source,
            add_generation_prompt=cue,
            tokenize=False,
            **(options or {}),
        )
        return text

    def _native_style(self) -> Style | None:
        """None unless the template shows definitions and results, and calls that we can parse."""
        messages = [
            Message("user", "x"),
            Message("assistant", "", (ToolCall("1", "probe", '{"a": "b"}'),)),
            Message("tool", "probed result", answers="1"),
        ]
        with contextlib.suppress(Exception):
            text = self._apply(messages, [Tool("probe", "probed tool", _NO_PARAMETERS)])
            if "probed tool" in text and "probed result" in text:
                return style_in(text, "probe")
        return None

    def _end_of_turn(self, added: Mapping[str, int]) -> str:
        """The token after an answer, which the configs of many uploads fail to list."""
        turn = [Message("user", "x"), Message("assistant", _HERE)]
        after = self._after(turn) or self._after([*turn, Message("user", "x")]) or ""
        return max((word for word in added if after.startswith(word)), key=len, default="")

    def _after(self, messages: Sequence[Message]) -> str | None:
        """What the template writes after the marked message, if it shows that at all."""
        with contextlib.suppress(Exception):
            return self._apply(messages, cue=False).split(_HERE, 1)[1].lstrip()
        return None


def choose_template(
    vocabulary: Vocabulary, repo: str, chosen: PromptFormat | None
) -> tuple[ChatTemplate | None, tuple[str, ...]]:
    """The one chosen, else the model's own, else one by its name; with notes for the owner."""
    if chosen:
        template = ChatTemplate(vocabulary, chosen)
        template.require_works(chosen.name)
        return template, ()
    lack = "The model has no chat template"
    if vocabulary.tokenizer.chat_template:
        if not (fault := (template := ChatTemplate(vocabulary)).syntax_error()):
            return template, ()
        lack = f"The model's chat template is broken ({fault})"
    if guess := for_repo(repo):
        note = (
            f"{lack}, so chats use the {guess.name} format, going by its name. "
            "--prompt-format picks another."
        )
        return ChatTemplate(vocabulary, guess), (note,)
    return None, (f"{lack}. To serve chats too, add --prompt-format.",)


def _turns(messages: Sequence[Message], in_parts: bool, short_ids: bool) -> list[dict[str, Any]]:
    """A key that does not apply is left out, as templates test for its presence."""

    def identifier(given: str) -> str:  # Mistral's are nine letters or digits
        return hashlib.sha256(given.encode()).hexdigest()[:9] if short_ids else given

    turns, names = [], {}
    for message in messages:
        content = [{"type": "text", "text": message.text}] if in_parts else message.text
        turn: dict[str, Any] = {"role": message.role, "content": content}
        if message.reasoning:
            turn["reasoning_content"] = turn["reasoning"] = message.reasoning
        for call in message.tool_calls:
            names[call.id] = call.name
            function = {"name": call.name, "arguments": history.arguments_of(call)}
            entry = {"type": "function", "id": identifier(call.id), "function": function}
            turn.setdefault("tool_calls", []).append(entry)
        if message.role == "tool":
            answers = message.answers or ""
            turn |= {"tool_call_id": identifier(answers), "name": names.get(answers, "unknown")}
        turns.append(turn)
    return turns
