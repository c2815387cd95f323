"""How each family frames a tool call, and how a chat template shows which style it uses."""

# ruff: noqa: RUF001  (DeepSeek's tokens have full-width bars)

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from colab_llm.chat.calls.values import GEMMA_QUOTE
from colab_llm.generation import Tool, ToolCall


@dataclass(frozen=True)
class ParameterTags:
    """An argument is `before_key + key + after_key + value + after_value`, with no escapes."""

    before_key: str
    after_key: str
    after_value: str
    padded: bool = False  # the value has a line break on each side
    cdata: bool = False  # it may stand in XML's CDATA brackets


@dataclass(frozen=True)
class CallStyle:
    """A call is `opener + head + arguments + tail + closer`, with its tool in place of NAME.

    Under a grammar the arguments are JSON in every style. Left alone, the model writes by `family`:
    - json: one object that holds the name and the arguments;
    - named: the name, and then JSON or the `parameters` tags;
    - python: `name(key=value)`;
    - declared: whatever `read_whole` reads, from the opener to the end of the answer.
    """

    family: Literal["json", "named", "python", "declared"]
    opener: str
    head: str
    tail: str
    closer: str = ""
    between: str | None = "\n"  # parallel calls; with None, only one can be forced
    brackets: tuple[str, str] | None = None  # one opener and closer, and all calls within these
    wrapper: tuple[str, str] = ("", "")  # around all the calls of an answer
    parameters: ParameterTags | None = None
    tags: tuple[str, ...] = ()  # others that the parser must see, where they are control tokens
    ends: tuple[str, ...] = ()  # tokens that hand over to the tools
    read_whole: Callable[[str, Sequence[Tool]], list[ToolCall]] | None = None

    @property
    def markup(self) -> str:
        """Holds every control token that a call may have."""
        around = vars(self.parameters).values() if self.parameters else ()
        parts = (*self.wrapper, self.opener, self.head, self.tail, self.closer, *self.tags, *around)
        return " ".join(part for part in parts if isinstance(part, str))


_JSON_HEAD = '{"name": "NAME", "arguments": '

HERMES = CallStyle("json", "<tool_call>", f"\n{_JSON_HEAD}", "}\n", "</tool_call>")
# For a model with no tool template, which does not know when to stop making calls.
PLAIN = replace(HERMES, between=None)
LLAMA = CallStyle(
    "json", "", '{"name": "NAME", "parameters": ', "}", between=None, ends=("<|eom_id|>",)
)
MISTRAL_LIST = CallStyle("json", "[TOOL_CALLS]", _JSON_HEAD, "}", between=", ", brackets=("[", "]"))
INKLING = CallStyle(
    "json",
    "<|content_invoke_tool_json|>",
    '{"name":"NAME","args":',
    "}",
    between=None,
    tags=("<|end_message|>",),
)
MISTRAL = CallStyle("named", "[TOOL_CALLS]", "NAME[ARGS]", "", between="", tags=("[CALL_ID]",))
GEMMA = CallStyle(
    "named",
    "<|tool_call>",
    "call:NAME",
    "",
    "<tool_call|>",
    between="",
    tags=(GEMMA_QUOTE,),
    ends=("<|tool_response>",),
)
# The model spells this header in several ways, which ChannelSplitter rewrites as this one.
HARMONY = CallStyle(
    "named",
    "<|channel|>commentary to=functions.",
    "NAME <|constrain|>json<|message|>",
    "",
    between=None,
)
DEEPSEEK_3_1 = CallStyle(
    "named",
    "<｜tool▁call▁begin｜>",
    "NAME<｜tool▁sep｜>",
    "",
    "<｜tool▁call▁end｜>",
    between="",
    wrapper=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_3 = replace(
    DEEPSEEK_3_1, head="function<｜tool▁sep｜>NAME\n```json\n", tail="\n```", between="\n"
)
QWEN_XML = CallStyle(
    "named",
    "<tool_call>",
    "\n<function=NAME>\n",
    "\n</function>\n",
    "</tool_call>",
    parameters=ParameterTags("<parameter=", ">", "</parameter>", padded=True),
)
# Qwen's coders often leave the outer tag out.
_QWEN_UNTAGGED = replace(QWEN_XML, opener="<function=", head="NAME>\n")
GLM = CallStyle(
    "named",
    "<tool_call>",
    "NAME\n",
    "",
    "</tool_call>",
    parameters=ParameterTags("<arg_key>", "</arg_key> <arg_value>", "</arg_value>"),
    ends=("<|observation|>",),
)
MINICPM = CallStyle(
    "named",
    "<function",
    ' name="NAME">',
    "",
    "</function>",
    parameters=ParameterTags("<param", '">', "</param>", cdata=True),
)
LFM = CallStyle(
    "python",
    "<|tool_call_start|>",
    "NAME(**",
    ")",
    "<|tool_call_end|>",
    between=", ",
    brackets=("[", "]"),
)
OLMO = CallStyle(
    "python", "<function_calls>", "NAME(**", ")", "</function_calls>", brackets=("", "")
)

_SIGNS = {
    r'<tool_call>\s*\{"name": ?"NAME"': HERMES,
    r"<tool_call>\s*<function=NAME>": QWEN_XML,
    r"<tool_call>NAME\s*<arg_key>": GLM,
    r'\[TOOL_CALLS\] ?\[\{"name": ?"NAME"': MISTRAL_LIST,
    r"\[TOOL_CALLS\]NAME\[(ARGS|CALL_ID)\]": MISTRAL,
    r"<\|tool_call>call:NAME\{": GEMMA,
    r"to=functions\.NAME": HARMONY,
    r"<｜tool▁sep｜>NAME\n```json": DEEPSEEK_3,
    r"NAME<｜tool▁sep｜>": DEEPSEEK_3_1,
    r'<function name="NAME"><param name=': MINICPM,
    r"<\|tool_call_start\|>\[NAME\(": LFM,
    r"<function_calls>NAME\(": OLMO,
    r'NAME<\|content_invoke_tool_json\|>\{"name":': INKLING,
    r'(\n|<\|python_tag\|>)\{"name": "NAME", "parameters": ': LLAMA,
}
# DeepSeek from 3.2, MiniMax and Muse differ only in the names of these tags.
_INVOKE = r'<(?P<wrapper>[^<>]+)>\s*<(?P<prefix>[^<>]*)invoke name="NAME">'


def style_in(rendered: str, name: str) -> CallStyle | None:
    """The style in which a template has written a call of `name`."""
    if invoke := re.search(_INVOKE.replace("NAME", name), rendered):
        wrapper, prefix = invoke["wrapper"], invoke["prefix"]
        return CallStyle(
            "named",
            f"<{prefix}invoke",
            ' name="NAME">\n',
            "\n",
            f"</{prefix}invoke>",
            wrapper=(f"<{wrapper}>\n", f"\n</{wrapper}>"),
            parameters=ParameterTags(f"<{prefix}parameter", '">', f"</{prefix}parameter>"),
        )
    found = (s for sign, s in _SIGNS.items() if re.search(sign.replace("NAME", name), rendered))
    return next(found, None)


def trained_styles(native: CallStyle | None, added_tokens: Container[str]) -> tuple[CallStyle, ...]:
    """Those that a model may write, whichever it is shown. Some templates write no call at all."""
    if native is QWEN_XML:
        return native, _QWEN_UNTAGGED, HERMES
    if native and native.family == "declared":  # no grammar is known for it
        return native, PLAIN
    if native:
        return (native,)
    by_token = (LFM, OLMO, DEEPSEEK_3, DEEPSEEK_3_1, MISTRAL_LIST, MISTRAL)
    return tuple(style for style in by_token if style.opener in added_tokens)
