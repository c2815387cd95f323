"""A chat as the text that a model was trained on, by its own template or a prompt format."""

import contextlib
import hashlib
import inspect
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from jinja2 import TemplateSyntaxError

from colab_llm.chat import history, image_marks
from colab_llm.chat.calls import styles
from colab_llm.chat.calls.response_template import declared_style
from colab_llm.chat.calls.styles import CallStyle
from colab_llm.chat.formats import NAMES, PromptFormat, for_repo
from colab_llm.chat.thinking import ALL_TAGS, THINK, USUAL_EFFORTS, channels_in, nearest_effort
from colab_llm.chat.vocabulary import ControlTokens, Vocabulary
from colab_llm.errors import RequestError, SettingsError
from colab_llm.generation import EFFORTS, Chat, Message, Tool, ToolCall

MAX_RENDER_SECONDS = 10.0  # of CPU. Gemma 4's template takes time by the square of the messages
_MANY_MESSAGES = 512
_HERE = "\ufdd1"  # a noncharacter, to find a message in a template's output
_Apply = Callable[[Sequence[Message], Sequence[Tool]], str]
_SERVERS_OWN = re.compile(r"messages|conversations|\w+_tokens?")


@dataclass(frozen=True)
class RenderedChat:
    text: str
    style: CallStyle  # that the model has been shown for its calls
    in_answer: bool  # the text ends inside the answer, which the client has begun
    in_thinking: bool  # it ends inside the thinking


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

        self._controls = ControlTokens(
            word
            for word, token in vocabulary.added.items()
            if token in vocabulary.special or word in source or word.startswith(("<|", "<\uff5c"))
        )
        known = (t for place in (source, vocabulary.added) for t in ALL_TAGS if t.close in place)
        self.tags = next(known, None)
        self.channels = channels_in(source)
        self._in_parts = self._arguments_as_text = self._writes_images = False
        self._image_markup = ("", "", "")
        if self._after([Message("user", _HERE)]) is None:  # some multimodal ones read only lists
            self._in_parts = True
            self._in_parts = self._after([Message("user", _HERE)]) is not None
        self._has_switch = "enable_thinking" in source
        self._efforts = self._probe_efforts(source)

        if not (loop := self._probe_tool_loop()):  # DeepSeek's take the arguments as a string
            self._arguments_as_text = True
            loop = self._probe_tool_loop()
            self._arguments_as_text = bool(loop)
        written = styles.style_in(loop, "probe")
        if loop and not written:
            with contextlib.suppress(Exception):  # a template's own
                written = declared_style(
                    vocabulary, lambda turn: self._apply([Message("user", "x"), turn], cue=False)
                )
        self.trained_styles = styles.trained_styles(written, vocabulary.added)
        self._style = written if "probed tool" in loop and "probed result" in loop else None
        # Gemma 4's template moves the text before a call to after its result, and ends the turn.
        self._misplaces_text = False
        if written is styles.GEMMA:
            self._misplaces_text = _HERE not in self._probe_tool_loop(_HERE).split("call:probe")[0]

        stops = chosen.stops if chosen else ()
        self.stops = tuple(stop for stop in stops if stop not in vocabulary.added)
        ends = self.channels.answer_ends if self.channels else [self._end_of_turn(vocabulary.added)]
        self.end_tokens = frozenset(
            vocabulary.added[end] for end in (*stops, *ends) if end in vocabulary.added
        )

    def render(self, chat: Chat, thinking: bool) -> RenderedChat:
        """`thinking` holds where the chat does not say. Raises RequestError."""
        options = self._options(chat, thinking)
        tools = () if chat.tool_choice == "none" else chat.tools
        tags, messages, prefill = self.tags or THINK, list(chat.messages), ""
        if chat.continues and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            prefill = messages.pop().text
        messages = history.thinking_apart(messages, tags)
        # A template would take a prefill's thinking out, or put an empty block before it.
        prefills_thinking = prefill.lstrip().startswith((tags.open, tags.close))
        cue = prefills_thinking or not prefill
        if not cue:
            messages.append(Message("assistant", _HERE))
        with _time_limit(len(messages)):
            text, style = self._first_that_renders(messages, tools, options, cue)
        if prefills_thinking:
            is_closed = tags.close in prefill
            return RenderedChat(self._with_thinking(text, prefill), style, is_closed, not is_closed)
        if prefill:
            text = text[: text.rindex(_HERE)] + self.as_text(prefill)
            return RenderedChat(text, style, in_answer=True, in_thinking=False)
        return RenderedChat(text, style, False, text.rstrip().endswith(tags.open + tags.label))

    def learn_images(self, markup: tuple[str, str, str]) -> None:
        """`markup` is the model's token for an image, with what goes before and after it."""
        self._image_markup, self._writes_images = markup, True
        try:
            self._apply([Message("user", f"{image_marks.mark(0)}x")])
        except Exception:  # a template's own
            self._writes_images = False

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
        options = {
            **self._controls.as_text(given),
            "enable_thinking": thinking,
            "thinking": thinking,
        }
        effort = chat.effort if thinking else None
        if not (thinking or self._has_switch):
            effort = "none"  # or as little as the model can
        elif thinking and not effort and not self._has_switch and "none" in self._efforts:
            effort = "medium"  # the level is the only switch, and it may be off by default
        if effort and self._efforts:
            options.setdefault("reasoning_effort", nearest_effort(effort, self._efforts))
        return options

    def _with_thinking(self, cued: str, prefill: str) -> str:
        """`prefill` in place of the thinking that the template began, with its tags as tokens."""
        tags = self.tags or THINK
        thought, closing, answer = prefill.lstrip().partition(tags.close)
        opening = tags.open if thought.startswith(tags.open) else ""
        if opening:
            begun = f"{re.escape(tags.open + tags.label)}\\s*"
            cued = re.sub(f"({begun})?({re.escape(tags.close)}\\s*)?\\Z", "", cued, count=1)
        else:
            cued = re.sub(f"{re.escape(tags.close)}\\s*\\Z", "", cued)
        thought = self.as_text(thought.removeprefix(opening))
        return cued + opening + thought + closing + self.as_text(answer)

    def _first_that_renders(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], cue: bool
    ) -> tuple[str, CallStyle]:
        apply = partial(self._apply, options=options, cue=cue)
        for repaired, native in self._repairs(messages, tools):
            try:
                shown = tools if native else ()
                if _loses_system(apply, repaired, shown):
                    continue
                if native and self._misplaces_text:
                    text = self._apply_with_text_first(apply, repaired, shown)
                else:
                    text = apply(repaired, shown)
            except Exception:  # a template's own, which may quote the messages
                continue
            if cue or _HERE in text:
                return text, native or styles.PLAIN
        raise RequestError(
            "The model's chat template refuses these messages. End them with one from the user, "
            "or send the model's prompt format to /v1/completions.",
            "messages",
        )

    def _repairs(
        self, messages: list[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[list[Message], CallStyle | None]]:
        """Ever plainer forms of a conversation, each with its style if tools are left native."""
        has_tools = bool(tools) or any(m.tool_calls or m.role == "tool" for m in messages)
        if self._style or not has_tools:
            arranged = messages
            if self._style is styles.HARMONY:
                arranged = history.text_as_thinking(arranged)
            if self._style in (styles.HARMONY, styles.LLAMA):
                arranged = history.one_call_a_turn(arranged)
            strict = self.chosen and self.chosen.name in NAMES  # our formats expect strict turns
            if self._misplaces_text and has_tools:  # or a model's turn is left open, or unopened
                arranged = history.results_answered(arranged)
            elif not strict:
                yield arranged, self._style
            answered = history.results_answered(arranged)
            for turns in [arranged] if answered == arranged else [arranged, answered]:
                yield history.alternating(turns, system_role=True), self._style
                yield history.alternating(turns, system_role=False), self._style
        if has_tools:
            plain = history.tools_as_text(messages, tools)
            yield history.alternating(plain, system_role=True), None
            yield history.alternating(plain, system_role=False), None

    def _apply_with_text_first(
        self, apply: _Apply, messages: list[Message], tools: Sequence[Tool]
    ) -> str:
        """With each message's text before its first call, where the model wrote it."""
        silent = [replace(m, content="") if m.tool_calls else m for m in messages]
        texts = [
            self.as_text(message.text.strip()) if index == 0 else ""
            for message in messages
            for index in range(len(message.tool_calls))
        ]
        opener = styles.GEMMA.opener
        start, *calls = apply(silent, tools).split(opener)
        return start + "".join(
            text + opener + call for text, call in zip(texts, calls, strict=True)
        )

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        cue: bool = True,
    ) -> str:
        definitions = [{"type": "function", "function": history.definition(t)} for t in tools]
        with_tools = tools or any(message.tool_calls for message in messages)
        short_ids = "[TOOL_CALLS]" in self._tool_source
        turns = _turns(messages, self._in_parts, short_ids, self._arguments_as_text)
        in_parts: list[int] = []  # the images that the template is to write
        for message, turn in zip(messages, turns, strict=True):
            if self._writes_images and message.role == "user":
                pieces = image_marks.pieces(message.text)
                if images := [piece for piece in pieces if isinstance(piece, int)]:
                    turn["content"] = list(map(_content_part, pieces))
                    in_parts += images
        text: str = self._tokenizer.apply_chat_template(
            self._controls.as_text(turns),
            tools=self._controls.as_text(definitions) or None,
            chat_template=self._tool_source if with_tools else self._source,
            add_generation_prompt=cue,
            tokenize=False,
            **(options or {}),
        )
        return self._with_marks(text, in_parts)

    def _with_marks(self, text: str, written: list[int]) -> str:
        """With a mark for the token of each image, whether the template has `written` it or not.

        Few templates know of images in a tool's result.
        """
        before, token, after = self._image_markup
        text = image_marks.MARK.sub(lambda mark: before + mark[0] + after, text)
        start, *rest = text.split(token) if written else [text]
        marks = map(image_marks.mark, written)
        return start + "".join(mark + piece for mark, piece in zip(marks, rest, strict=True))

    def _probe_tool_loop(self, text: str = "") -> str:
        """How it writes a tool, a call after `text`, and the result. Empty if it refuses them."""
        messages = [
            Message("user", "x"),
            Message("assistant", text, (ToolCall("1", "probe", '{"a": "b"}'),)),
            Message("tool", "probed result", answers="1"),
        ]
        with contextlib.suppress(Exception):
            return self._apply(messages, [Tool("probe", "probed tool", {})])
        return ""

    def _probe_efforts(self, source: str) -> list[str]:
        """The values of `reasoning_effort` that it knows. gpt-oss's lists none, and takes three."""
        if "reasoning_effort" not in source:
            return []
        named = [level for level in EFFORTS if re.search(f"[\"']{level}[\"']", source)]
        accepted = []
        for level in named if len(named) > 1 else USUAL_EFFORTS:
            with contextlib.suppress(Exception):
                options = {"reasoning_effort": level, "enable_thinking": True}
                self._apply([Message("user", "x")], options=options)
                accepted.append(level)
        return accepted if accepted != ["none"] else []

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


class _TooSlow(BaseException):
    """Not an Exception, which would pass for the template's refusal of the messages."""


@contextlib.contextmanager
def _time_limit(messages: int) -> Iterator[None]:
    """Jinja has none, so this thread is traced. That slows it, and a short chat needs no limit."""
    deadline, calls = time.thread_time() + MAX_RENDER_SECONDS, count()

    def on_call(*_: object) -> None:
        if next(calls) % 1024 == 0 and time.thread_time() > deadline:
            raise _TooSlow

    earlier = sys.gettrace()
    sys.settrace(on_call if messages > _MANY_MESSAGES else earlier)
    try:
        yield
    except _TooSlow:
        raise RequestError(
            f"The model's chat template takes more than {MAX_RENDER_SECONDS:g} s over "
            f"these {messages} messages. Send fewer.",
            "messages",
        ) from None
    finally:
        sys.settrace(earlier)


def _loses_system(apply: _Apply, messages: list[Message], tools: Sequence[Tool]) -> bool:
    """Some templates drop a system message in silence: always, or in some places."""
    if not (systems := sum(m.role == "system" for m in messages)):
        return False
    outline = [replace(m, content=_HERE if m.role == "system" else "x") for m in messages]
    bare_tools = [Tool(tool.name, "", {}) for tool in tools[:1]]
    return apply(outline, bare_tools).count(_HERE) < systems


def _content_part(piece: str | int) -> dict[str, str]:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image"}


def _turns(
    messages: Sequence[Message], in_parts: bool, short_ids: bool, arguments_as_text: bool
) -> list[dict[str, Any]]:
    """A key that does not apply is left out, as templates test for its presence."""

    def identifier(given: str) -> str:  # Mistral's are nine letters or digits
        return hashlib.sha256(given.encode()).hexdigest()[:9] if short_ids else given

    turns, names = [], {}
    for message in messages:
        content = [{"type": "text", "text": message.text}] if in_parts else message.text
        turn: dict[str, Any] = {"role": message.role, "content": content}
        if message.reasoning:
            turn["reasoning_content"] = turn["reasoning"] = turn["thinking"] = message.reasoning
        for call in message.tool_calls:
            names[call.id] = call.name
            arguments = call.arguments if arguments_as_text else history.arguments_of(call)
            function = {"name": call.name, "arguments": arguments}
            entry = {"type": "function", "id": identifier(call.id), "function": function}
            turn.setdefault("tool_calls", []).append(entry)
        if message.role == "tool":
            answers = message.answers or ""
            turn |= {"tool_call_id": identifier(answers), "name": names.get(answers, "unknown")}
        turns.append(turn)
    return turns
