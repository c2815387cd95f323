"""Keeps a reasoning model's thinking apart from its answer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from colab_llm.chat.stops import start_of_partial
from colab_llm.generation import EFFORTS


class ThinkingTags(NamedTuple):
    open: str
    close: str
    label: str = ""  # a word after the opening tag


THINK = ThinkingTags("<think>", "</think>")
ALL_TAGS = (
    ThinkingTags("<|channel>", "<channel|>", "thought"),
    ThinkingTags("[THINK]", "[/THINK]"),
    THINK,
)


USUAL_EFFORTS = ("low", "medium", "high")  # gpt-oss's, whose template would take any word


def nearest_effort(wanted: str, levels: Sequence[str]) -> str:
    """Of a template's `levels`: the higher of two, and `none` only if that is wanted."""
    known = [level for level in EFFORTS if level in levels and level != "none"]
    if wanted in levels or not known:
        return wanted
    rank = EFFORTS.index(wanted)
    return min(reversed(known), key=lambda level: abs(EFFORTS.index(level) - rank))


class ThinkingSplitter:
    """Thinking counts only at the very start. Its tags and their white space are dropped."""

    def __init__(
        self,
        opened: bool,
        tags: ThinkingTags = THINK,
        call_openers: Sequence[str] = (),
        start_of_calls: Callable[[str], int] = len,
    ) -> None:
        """`opened`: the prompt ends with the opening tag.

        A model may go from thinking to a tool call with no closing tag, but it may also just draft
        one. So thinking is held from any of `call_openers` on, and if the answer ends with no
        closing tag, it is the answer from `start_of_calls` on.
        """
        self.has_thought = opened
        self._open, self._close = tags.open + tags.label, tags.close
        self._call_openers, self._start_of_calls = call_openers, start_of_calls
        self._inside: Literal["start", "thinking", "answer"] = "thinking" if opened else "start"
        self._after_tag = opened
        self._held = ""

    def feed(self, piece: str, last: bool = False, cut: bool = False) -> tuple[str, str]:
        """The thinking and the answer that `piece` makes certain. `cut`: it ends unfinished."""
        text, self._held, thought = self._held + piece, "", ""
        if self._inside == "start":
            if text.lstrip().startswith(self._open):
                text = text.lstrip().removeprefix(self._open)
                self._inside, self._after_tag, self.has_thought = "thinking", True, True
            elif self._open.startswith(text.lstrip()) and not last:
                text, self._held = "", text
            else:
                self._inside = "answer"
        if self._inside == "thinking":
            thought, closed, text = self._trimmed(text).partition(self._close)
            if closed:
                thought, self._inside, self._after_tag = thought.rstrip(), "answer", True
            elif not last:
                certain = self._certain(thought)
                thought, self._held = thought[:certain], thought[certain:]
            elif not cut and (start := self._start_of_calls(thought)) < len(thought):
                thought, text = thought[:start].rstrip(), thought[start:]
        return thought, self._trimmed(text)

    def _certain(self, thought: str) -> int:
        """How many characters of it are thinking, whatever follows."""
        openers = [at for opener in self._call_openers if (at := thought.find(opener)) >= 0]
        partial = start_of_partial(thought, [self._close, *self._call_openers])
        return len(thought[: min([partial, *openers])].rstrip())

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip() if self._inside == "thinking" else text.lstrip("\r\n")
            self._after_tag = not text
        return text


@dataclass(frozen=True)
class Channels:
    """An answer as a series of messages, each with a header that says what it is for."""

    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]
    next_message: str  # after a message, and before the next one's header
    thinking_header: str
    answer_header: str
    thinking_sign: str  # a word that only the headers of thinking have
    answer_ends: tuple[str, ...] = ()
    other_tokens: tuple[str, ...] = ()

    @property
    def markup(self) -> str:
        """Holds every control token that the splitter must see."""
        headers = (self.next_message, self.thinking_header, self.answer_header)
        return " ".join((*self.header_ends, *self.message_ends, *headers, *self.other_tokens))


HARMONY = Channels(
    header_ends=("<|message|>",),
    message_ends=("<|end|>", "<|call|>"),
    next_message="<|end|><|start|>assistant",
    thinking_header="<|channel|>analysis<|message|>",
    answer_header="<|channel|>final<|message|>",
    thinking_sign="analysis",
    answer_ends=("<|return|>", "<|call|>"),
    other_tokens=("<|constrain|>",),
)
_MUSE = Channels(
    header_ends=("<|message|>",),
    message_ends=("<|eom|>",),
    next_message="<|eom|><|start|>assistant",
    thinking_header=" to=self<|message|>",
    answer_header=" to=user<|message|>",
    thinking_sign="to=self<",
    answer_ends=("<|eot|>",),
)
_INKLING = Channels(
    header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    message_ends=("<|end_message|>",),
    next_message="<|end_message|><|message_model|>",
    thinking_header="<|content_thinking|>",
    answer_header="<|content_text|>",
    thinking_sign="<|content_thinking|>",
    answer_ends=("<|content_model_end_sampling|>",),
)
_CHANNEL_SIGNS = {"<|channel|>": HARMONY, "to=self": _MUSE, "<|content_thinking|>": _INKLING}
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def channels_in(template_source: str) -> Channels | None:
    for sign, channels in _CHANNEL_SIGNS.items():
        if sign in template_source and channels.header_ends[0] in template_source:
            return channels
    return None


class ChannelSplitter:
    """ThinkingSplitter's twin for gpt-oss and others that answer in Channels."""

    def __init__(self, channels: Channels, with_calls: bool) -> None:
        """`with_calls`: a call keeps its header, in the one spelling that CallParser reads."""
        self.has_thought = False
        self._channels, self._with_calls = channels, with_calls
        self._inside: Literal["header", "thinking", "answer"] = "header"
        self._has_answered = self._has_header = False
        self._held = ""

    def feed(self, piece: str, last: bool = False, cut: bool = False) -> tuple[str, str]:
        """The thinking and the answer that `piece` makes certain. `cut`: it ends unfinished."""
        text, written = self._held + piece, {"thinking": "", "answer": ""}
        while True:
            in_header = self._inside == "header"
            ends = self._channels.header_ends if in_header else self._channels.message_ends
            found = [(at, end) for end in ends if (at := text.find(end)) >= 0]
            if not found:
                break
            at, end = min(found)
            before, text = text[:at], text[at + len(end) :]
            if in_header:
                lead = self._begin_message(before + end)
                written[self._inside] += lead
            else:
                written[self._inside] += before
                self._inside = "header"
        if not in_header:
            certain = len(text) if last else start_of_partial(text, ends)
            written[self._inside] += text[:certain]
            text = text[certain:]
        elif last and not (cut or self._has_header or "<|" in text):  # it answered with no header
            written["answer"] += text
        self._held = text
        return written["thinking"], written["answer"]

    def _begin_message(self, header: str) -> str:
        """Gives what is written before the message's own text."""
        self._has_header = True
        recipient = _RECIPIENT.search(header)
        if self._channels.thinking_sign in header and not recipient:
            lead = "\n\n" if self.has_thought else ""
            self._inside, self.has_thought = "thinking", True
            return lead
        lead = "\n\n" if self._has_answered else ""
        self._inside, self._has_answered = "answer", True
        if self._with_calls and recipient:
            name = recipient[1]
            return f"{lead}<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        if self._with_calls and header.endswith("<|content_invoke_tool_json|>"):
            return f"{lead}<|content_invoke_tool_json|>"
        return lead
