"""A request's prompt as tokens that the model can take, with the rules for its answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from colab_llm.chat import formats
from colab_llm.chat.calls.styles import CallStyle
from colab_llm.chat.grammar import grammar_for, is_forced
from colab_llm.chat.image_marks import marked
from colab_llm.chat.images import ImageLayouts
from colab_llm.chat.infill import Infill
from colab_llm.chat.template import ChatTemplate
from colab_llm.chat.thinking import THINK, Channels, ThinkingTags
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import ContextLengthError, RequestError
from colab_llm.generation import Chat, Message, PromptImage, Request


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    opens_thinking: bool = False
    grammar: str | None = None  # for llguidance, and known to compile: the output is held to it
    end_tokens: frozenset[int] = frozenset()  # beside the model's own
    stops: tuple[str, ...] = ()  # the prompt format's, and the model's own
    tags: ThinkingTags | None = None  # if the answer may start with thinking
    channels: Channels | None = None  # if the answer comes in those, in place of `tags`
    # Of the tool calls that the answer may hold. The prompt asks for the first.
    styles: tuple[CallStyle, ...] = ()
    starts_text: bool = False  # the answer is a text of its own, and does not carry one on
    text: str | None = None  # what the tokens spell, where that is the request's own text
    images: tuple[PromptImage, ...] = ()


class Prompts:
    def __init__(
        self,
        vocabulary: Vocabulary,
        context: int,
        model_tokens: int,  # rows of the embedding, which may differ from the tokenizer's count
        thinking: bool,  # where a request does not say
        template: ChatTemplate | None = None,
        raw_format: str | None = None,  # likewise
        stop_strings: tuple[str, ...] = (),  # the model's own
        layouts: ImageLayouts | None = None,  # if the model sees
    ) -> None:
        self._stop_strings, self._layouts = stop_strings, layouts
        if layouts and template:
            template.learn_images(layouts.markup)
        self.vocabulary, self.context, self.model_tokens = vocabulary, context, model_tokens
        self._thinking, self._raw_format = thinking, raw_format
        self._chats = template
        self._others: dict[formats.PromptFormat, ChatTemplate] = {}
        self._infill = Infill.of(vocabulary, model_tokens)

    def encode(self, request: Request) -> Prompt:
        """Raises RequestError. It takes a while on a long text, so call it on a thread."""
        given = request.prompt
        param = "messages" if isinstance(given, Chat) else "prompt"
        _refuse_mixtures(request)
        if isinstance(given, Chat):
            prompt = self._chat(given, self._template("chat"), param, self.context)
        elif not isinstance(given, str):
            prompt = Prompt(self._cut(given, self._room(request)) if request.cut_to_fit else given)
        elif request.suffix:
            prompt = self._gap(request, given, request.suffix)
        else:
            prompt = self._text(request, given)
        if not prompt.tokens:
            raise RequestError("The prompt is empty. Send some text.", param)
        if len(prompt.tokens) + (request.max_tokens != 0) > self.context:
            raise self._too_long(f"{len(prompt.tokens)} tokens", param)
        self._require_known(prompt.tokens, param)
        self._require_known(request.sampling.logit_bias, "logit_bias")
        ends = frozenset(token for token in prompt.end_tokens if token < self.model_tokens)
        stops = prompt.stops + self._stop_strings
        return self._constrained(request, replace(prompt, end_tokens=ends, stops=stops))

    def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            return self._chat(prompt, self._template("chat"), "messages", None).tokens
        return self.vocabulary.opened(self.vocabulary.encode(prompt))

    def decode(self, tokens: Sequence[int]) -> str:
        self._require_known(tokens, "tokens")
        return self.vocabulary.decode(tokens)

    def _template(self, name: str) -> ChatTemplate:
        if name != "chat":
            if (chosen := formats.named(name)) not in self._others:
                self._others[chosen] = ChatTemplate(self.vocabulary, chosen)
            return self._others[chosen]
        if not self._chats:
            raise RequestError(
                "This model has no chat template, so a prompt format is needed. Start the server "
                f"with --prompt-format and a Jinja file or one of: {', '.join(formats.NAMES)}.",
                "messages",
            )
        return self._chats

    def _chat(self, chat: Chat, template: ChatTemplate, param: str, limit: int | None) -> Prompt:
        vocabulary = self.vocabulary
        characters = sum(len(message.text) for message in chat.messages)
        if limit and characters > limit * vocabulary.longest:  # no need to render it
            raise self._too_long(f"{characters} characters", param)
        messages, images = marked(chat.messages)
        rendered = template.render(replace(chat, messages=tuple(messages)), self._thinking)
        layouts = self._layouts if images else None
        text = layouts.expand(rendered.text, images) if layouts else rendered.text
        encoded = self._whole(text, param) if limit else vocabulary.encode(text)
        tokens = vocabulary.opened(encoded, add=template.chosen is not None)
        styles: tuple[CallStyle, ...] = ()
        if chat.tools and chat.tool_choice != "none":
            styles = tuple(dict.fromkeys((rendered.style, *template.trained_styles)))
        call_ends = [end for style in styles for end in style.ends if end in vocabulary.added]
        may_think = not rendered.in_answer
        return Prompt(
            tokens,
            images=layouts.place(rendered.text, images, tokens) if layouts else (),
            opens_thinking=rendered.in_thinking,
            end_tokens=template.end_tokens | {vocabulary.added[end] for end in call_ends},
            stops=template.stops,
            tags=(template.tags or THINK) if may_think and not template.channels else None,
            channels=template.channels if may_think else None,
            styles=styles,
            starts_text=not rendered.in_answer,
        )

    def _text(self, request: Request, text: str) -> Prompt:
        # An echo scores the text as it was sent, and a code editor's gap is no instruction.
        plain = request.echo or request.suffix is not None
        name = request.prompt_format or (None if plain else self._raw_format) or "none"
        if (name := name.strip().lower()) != "none":
            return self._wrapped(request, text, self._template(name))
        if not request.cut_to_fit:
            return Prompt(self.vocabulary.opened(self._whole(text, "prompt")), text=text)
        room = self._room(request)
        tokens = self.vocabulary.opened(self.vocabulary.encode_enough(text, room, end=True)[0])
        return Prompt(self._cut(tokens, room), text=text if len(tokens) <= room else None)

    def _wrapped(self, request: Request, text: str, template: ChatTemplate) -> Prompt:
        def wrap(text: str) -> Prompt:
            return self._chat(Chat((Message("user", text),)), template, "prompt", self.context)

        if request.cut_to_fit:  # the text loses its start, and the format stays whole
            room = max(1, self._room(request) - len(wrap("x").tokens) - 2)  # the seams may cost two
            tokens, _ = self.vocabulary.encode_enough(template.as_text(text), room, end=True)
            text = self.vocabulary.decode(tokens[-room:]) if len(tokens) > room else text
        prompt = wrap(text)
        # Raw text has no place for thinking, so a model with channels starts in that of answers.
        header = self.vocabulary.encode(prompt.channels.answer_header) if prompt.channels else []
        return Prompt(
            (*prompt.tokens, *header),
            end_tokens=prompt.end_tokens,
            stops=prompt.stops,
            starts_text=not request.echo,
        )

    def _gap(self, request: Request, prefix: str, suffix: str) -> Prompt:
        if not (infill := self._infill):
            raise RequestError(
                "This model has no fill-in-the-middle tokens. Remove suffix, or serve a model "
                "such as Qwen2.5-Coder, CodeLlama 7B, StarCoder2 or DeepSeek Coder.",
                "suffix",
            )
        prefix, suffix = infill.as_text(prefix, suffix)
        if request.cut_to_fit:  # what is nearest to the gap is kept
            room = max(2, self._room(request) - len(infill.frame([], [])))
            before = self.vocabulary.encode_enough(prefix, room, end=True)[0]
            after = self.vocabulary.encode_enough(suffix, room)[0]
            after = after[: max(room - len(before), room // 4)]
            before = before[max(0, len(before) + len(after) - room) :]
        else:
            before, after = self._whole(prefix, "prompt"), self._whole(suffix, "suffix")
        return Prompt(tuple(infill.frame(before, after)), end_tokens=frozenset(infill.markers))

    def _constrained(self, request: Request, prompt: Prompt) -> Prompt:
        if not (request.constraint or is_forced(request)):
            return prompt
        tags = prompt.tags if prompt.opens_thinking or self._may_think(prompt) else None
        style = next((each for each in prompt.styles if each.family != "declared"), None)
        thinking = prompt.channels or tags
        grammar = grammar_for(request, self.vocabulary, style, thinking, prompt.opens_thinking)
        return replace(prompt, grammar=grammar, stops=(), tags=tags, starts_text=False)

    def _may_think(self, prompt: Prompt) -> bool:
        """Unless the model has no such tags, or the template has closed them for it."""
        tags = prompt.tags and self._template("chat").tags
        return tags is not None and tags.close not in self.vocabulary.decode(prompt.tokens[-8:])

    def _whole(self, text: str, param: str) -> list[int]:
        tokens, whole = self.vocabulary.encode_enough(text, self.context)
        if not whole:
            raise self._too_long(f"over {len(tokens) - self.vocabulary.longest} tokens", param)
        return tokens

    def _room(self, request: Request) -> int:
        """For a prompt that may be cut. It keeps half the context, whatever the answer asks."""
        answer = self.context if request.max_tokens is None else request.max_tokens
        return self.context - min(answer, self.context // 2)

    def _cut(self, tokens: tuple[int, ...], room: int) -> tuple[int, ...]:
        opening = self.vocabulary.opening
        kept = len(opening) if tokens[: len(opening)] == opening else 0
        return tokens[:kept] + tokens[kept + max(0, len(tokens) - room) :]

    def _require_known(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.model_tokens:
            raise RequestError(
                f"This model's token ids run from 0 to {self.model_tokens - 1}. "
                f"Remove the others from {param}.",
                param,
            )

    def _too_long(self, size: str, param: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self.context} tokens, answer included, "
            f"and the prompt has {size}. Shorten it.",
            param,
        )


def _refuse_mixtures(request: Request) -> None:
    given = request.prompt
    wraps = (request.prompt_format or "none").strip().lower() != "none"
    if request.suffix and (request.echo or not isinstance(given, str)):
        raise RequestError("suffix needs a text prompt and no echo. Remove one of them.", "suffix")
    if wraps and (request.suffix or not isinstance(given, str)):
        raise RequestError(
            "prompt_format needs a text prompt and no suffix. Remove one of them.", "prompt_format"
        )
    if request.constraint and isinstance(given, Chat) and given.continues:
        raise RequestError(
            "A constrained answer cannot carry on a message. End with one from the user.",
            "messages",
        )
