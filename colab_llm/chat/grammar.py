"""Constraints and forced calls as grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from colab_llm.chat import schemas
from colab_llm.chat.calls.styles import CallStyle
from colab_llm.chat.grammar_check import fault_in, refusal
from colab_llm.chat.history import NO_PARAMETERS
from colab_llm.chat.thinking import Channels, ThinkingTags
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Constraint, JsonSchema, OneOf, Regex, Request, Tool

MAX_FORCED_CALLS = 8  # or a small model would repeat a call until the context is full


def grammar_for(
    request: Request,
    vocabulary: Vocabulary,
    style: CallStyle | None,
    thinking: ThinkingTags | Channels | None,
    in_thinking: bool,
) -> str:
    """A forced call, or else the constraint, or a call in its place. Raises RequestError.

    With `thinking` the model may think first, and with `in_thinking` it is doing so.
    """
    forced = is_forced(request)
    param = "tools" if forced else "response_format"
    if forced and not style:
        raise RequestError("tool_choice asks for a call. List the tools too.", "tool_choice")
    if not vocabulary.tokenizer.is_fast:
        raise RequestError(
            "This model's tokenizer is the repo's own code, which no grammar can follow. "
            "Ask without structured output or a forced call.",
            param,
        )
    constraint = None if forced else request.constraint
    tools: Sequence[Tool] = ()
    parallel = False
    if style and isinstance(chat := request.prompt, Chat):
        named = chat.tool_choice if isinstance(chat.tool_choice, Tool) else None
        tools, parallel = [named] if named else chat.tools, chat.parallel_calls and not named

    def built(tools: Sequence[Tool]) -> str:
        grammar = _GrammarBuilder(vocabulary, thinking, in_thinking)
        if style and tools:
            grammar.allow_calls(style, tools, parallel)
        if constraint:
            grammar.allow(constraint)
        return grammar.text()

    if not (fault := fault_in(text := built(tools))):
        return text
    if not fault.is_limit:  # only now is it worth the work to look at each part of each schema
        if isinstance(constraint, JsonSchema):
            schemas.require_enforceable(constraint.schema, "response_format", "response_format")
        if not (fault := fault_in(text := built(schemas.enforceable_tools(tools)))):
            return text
    if constraint and tools and not fault_in(built(())):
        param = "tools"
    raise refusal(param, fault, param)


def is_forced(request: Request) -> bool:
    return isinstance(request.prompt, Chat) and request.prompt.tool_choice not in ("auto", "none")


class _GrammarBuilder:
    """Each `allow` adds one way to answer."""

    def __init__(
        self, vocabulary: Vocabulary, thinking: ThinkingTags | Channels | None, in_thinking: bool
    ) -> None:
        self._vocabulary, self._thinking, self._in_thinking = vocabulary, thinking, in_thinking
        self._header = thinking.answer_header if isinstance(thinking, Channels) else ""
        self._answers: list[str] = []
        self._rules: list[str] = []

    def allow(self, constraint: Constraint) -> None:
        answer = "TEXT"
        match constraint:
            case JsonSchema(schema):
                answer = self._json(schema, strict=True)
            case Regex(pattern):
                self._rules.append(f"TEXT: /{regex_to_lark(pattern or '()', use_ascii='d')}/")
            case OneOf(options):
                self._rules.append(f"TEXT: {' | '.join(map(_quoted, options))}")
        self._answers.append(f"{self._markup(self._header)} {answer}")

    def allow_calls(self, style: CallStyle, tools: Sequence[Tool], parallel: bool) -> None:
        """The frame is the model's own. The arguments are JSON in every style."""
        before_name, after_name = style.head.split("NAME")
        calls = []
        for tool in tools:
            name = _quoted(tool.name)[1:-1]
            if style.opener:
                head = [self._markup(before_name), _quoted(name), self._markup(after_name)]
            else:  # in JSON's own lexemes, or the lexer could not turn from it to a JSON answer
                lexemes = re.split(r'("[^"]*")', before_name + name + after_name)
                head = [_quoted(lexeme) for lexeme in lexemes if lexeme]
            schema = {**(tool.parameters or NO_PARAMETERS), "type": "object"}
            calls.append(" ".join([*head, self._json(schema, tool.strict)]))
        call = f"({' | '.join(calls)}) {self._markup(style.tail)}"
        if style.brackets:
            before, after = style.opener + style.brackets[0], style.brackets[1] + style.closer
        else:
            before, after = style.wrapper
            call = f"{self._markup(style.opener)} {call} {self._markup(style.closer)}"
        self._rules.append(f"call: {call}")
        series = "call"
        if parallel and style.between is not None:
            series += f" ({self._markup(style.between)} call){{0,{MAX_FORCED_CALLS - 1}}}"
        if not (self._header and style.opener.startswith("<|")):  # which is a channel's header
            before = self._header + before
        self._answers.append(f"{self._markup(before)} {series} {self._markup(after)}")

    def text(self) -> str:
        start, rules = f"({' | '.join(self._answers)})", self._rules
        if thinking := self._thinking:
            if isinstance(thinking, Channels):
                opening, closing, gap = thinking.thinking_header, thinking.next_message, ""
            else:
                opening, closing, gap = thinking.open + thinking.label, thinking.close, '"\\n\\n"?'
            if self._control_tokens(closing):
                thought = f"thought: ANY {self._markup(closing)}"
            else:
                thought = f"thought[lazy]: ANY {_quoted(closing)}"
            rules = [*rules, thought, "ANY: /(?s:.*)/"]
            if self._in_thinking:
                start = f"thought {gap} {start}"
            else:
                start = f"({self._markup(opening)} thought {gap})? {start}"
        return "\n".join([f"start: {start}", *rules])

    def _json(self, schema: Mapping[str, Any], strict: bool) -> str:
        name = f"json{len(self._rules)}"
        self._rules.append(f"{name}: {schemas.as_rule(schema, strict)}")
        return name

    def _markup(self, text: str) -> str:
        """`text`, in which the model's control tokens stand as tokens."""
        controls = self._control_tokens(text)
        parts = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
        added = self._vocabulary.added
        return " ".join(f"<[{added[p]}]>" if p in controls else _quoted(p) for p in parts if p)

    def _control_tokens(self, text: str) -> list[str]:
        """By llguidance's rule, under which such a token never matches text."""
        vocabulary = self._vocabulary
        return [
            word
            for word in vocabulary.tokens_in(text)
            if vocabulary.added[word] in vocabulary.special or word.startswith("<")
        ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
