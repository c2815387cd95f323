"""The seam between dialects and backends: a Request goes in and Events come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning
FinishReason = Literal["stop", "length", "tool_calls"]
DolaLayers = Literal["low", "high"] | tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is chosen. Each default leaves the model's distribution as it is."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical: float = 1.0
    repetition_penalty: float = 1.0  # counts the prompt too
    repetition_sustain: int = -1  # the full penalty holds for this many latest tokens; -1 for all
    repetition_decay: int = 0  # it then falls linearly to 1 over this many more
    presence_penalty: float = 0.0  # this and the next count the output alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    ignore_eos: bool = False
    suppress_tokens: tuple[int, ...] = ()  # never chosen, unless a grammar allows nothing else
    begin_suppress_tokens: tuple[int, ...] = ()  # likewise, for an answer's first token


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False  # the whole schema is enforced or refused; else what can be is enforced


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True, slots=True)
class Media:
    """A part of a message that is not text, as the client sent it. Backends get none."""

    kind: Literal["image", "audio", "file"]
    param: str = field(default="", compare=False)  # where the request has it, for errors
    source: str = field(default="", repr=False)  # an image's URL or bare base64, not yet checked


@dataclass(frozen=True, slots=True)
class Image:
    """A JPEG or PNG that has been checked, for a model that sees. It is upright and in RGB."""

    data: bytes = field(repr=False, compare=False)
    media_type: str
    digest: bytes  # the SHA-256 of `data`
    kind: Literal["image"] = "image"


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An Image in a prompt of tokens."""

    image: Image
    size: tuple[int, int]  # that the model's processor is given it in
    positions: tuple[int, ...]  # of the placeholder tokens that its embeddings replace


Part = str | Media | Image


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str | tuple[Part, ...]  # in parts only if some of it is not text
    tool_calls: tuple[ToolCall, ...] = ()  # an assistant's
    reasoning: str = ""  # an assistant's
    answers: str | None = None  # a tool's: the id of the call

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def text(self) -> str:
        """The content for a model that reads only text: a note stands for each other part."""
        return "\n".join(
            part if isinstance(part, str) else f"[{part.kind} omitted: this model reads only text]"
            for part in self.parts
        )


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation for the model's chat template. `thinking=None` takes the server's default."""

    messages: tuple[Message, ...]
    thinking: bool | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_calls: bool = True
    continues: bool = False  # the last message is the assistant's, and the answer carries it on
    template_options: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None  # one of EFFORTS, for a model whose thinking has levels

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)


@dataclass(frozen=True, slots=True)
class JsonSchema:
    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class OneOf:
    options: tuple[str, ...]


Constraint = JsonSchema | Regex | OneOf


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Chat | str | tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # only a cap: the context may end an answer sooner
    n: int = 1
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # report each token's log probability, and this many of the best
    echo: bool = False  # each choice starts with the prompt, which is then not a Chat
    constraint: Constraint | None = None  # on the answer's text, and not on thinking
    suffix: str | None = None  # the answer fills the gap between a text prompt and this
    prompt_format: str | None = None  # a name to wrap a text prompt in, or "none"; None: default
    cut_to_fit: bool = False  # a prompt that leaves no room for `max_tokens` loses its start
    best_of: int | None = None  # make this many choices, and give the `n` likeliest
    beams: int = 1  # above 1, the choices are the `n` best of a beam search
    dola_layers: DolaLayers | None = None  # None takes the server's default, and () turns it off
    caller: str = ""  # one key's requests share turns and cached prefixes, and other keys' do not
    model: str | None = None  # as the client named it. A name that is not served gets the default


@dataclass(frozen=True, slots=True)
class Token:
    text: str  # for part of a character, OpenAI's spelling: bytes:\xe2\x80
    utf8: bytes
    logprob: float | None  # before penalties and filters; None for a prompt's first token


@dataclass(frozen=True, slots=True)
class ScoredToken:
    token: Token
    best: tuple[Token, ...]  # most likely first
    offset: int  # where it starts in the choice's text, in characters


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of an answer. `text` is empty only if there are logprobs."""

    choice: int
    text: str
    logprobs: tuple[ScoredToken, ...] = ()


@dataclass(frozen=True, slots=True)
class Reasoning:
    """The next piece of the model's thinking, in answer to a Chat."""

    choice: int
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The next piece of a tool call. Calls come one after another, and each has a first piece."""

    choice: int
    index: int  # of the call, within the choice
    arguments: str  # a call's pieces add up to a JSON object, unless the choice is cut short
    id: str | None = None  # this and the name are in the first piece alone
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt, those served from the prefix cache
    reasoning_tokens: int = 0  # of the completion, those of thinking


@dataclass(frozen=True, slots=True)
class Finish:
    """A choice's last event, with the usage of that choice alone."""

    choice: int
    reason: FinishReason
    usage: Usage
    stop_string: str | None = None  # the one of the request's that ended it


Event = Text | Reasoning | ToolCallDelta | Finish
