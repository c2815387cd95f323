"""One choice's engine outputs as events: tokens to text, thinking and calls."""

from collections.abc import Iterator
from itertools import islice

from colab_llm.backends.outgoing import Outgoing, new_call_id
from colab_llm.chat.calls.parser import ArgumentsPiece, CallParser
from colab_llm.chat.grammar import is_forced
from colab_llm.chat.prompts import Prompt
from colab_llm.chat.stops import StopFilter
from colab_llm.chat.thinking import ChannelSplitter, ThinkingSplitter
from colab_llm.chat.vocabulary import Detokenizer, Vocabulary
from colab_llm.engine.messages import Output, Score
from colab_llm.errors import EngineError, RequestError
from colab_llm.generation import (
    Chat,
    Event,
    Finish,
    FinishReason,
    Reasoning,
    Request,
    ScoredToken,
    Text,
    Token,
    ToolCallDelta,
    Usage,
)


class Choice:
    def __init__(
        self, index: int, request: Request, prompt: Prompt, vocabulary: Vocabulary
    ) -> None:
        self.finished = False
        self._index, self._request, self._prompt = index, request, prompt
        self._vocabulary = vocabulary
        self._parser: CallParser | None = None
        if prompt.styles and isinstance(chat := request.prompt, Chat):
            self._parser = CallParser(prompt.styles, chat.tools, chat.parallel_calls)
        self._thinking = _thinking_splitter(prompt, self._parser)
        self._only_calls = is_forced(request)  # so text could only be a call cut short
        markups = [each.markup for each in (*prompt.styles, prompt.channels) if each]
        # Code editors stop at control tokens.
        shown = (*request.stop, *vocabulary.tokens_in(" ".join(markups)))
        self._text = Detokenizer(vocabulary, () if prompt.starts_text else prompt.tokens, shown)
        self._stops = StopFilter(
            request.stop + (() if request.sampling.ignore_eos else prompt.stops)
        )
        self._echo = Detokenizer(vocabulary) if request.echo else None
        self._echoed = 0  # prompt tokens
        self._generated = self._thought = 0  # tokens
        self._answering, self._calls = False, 0
        self._written = 0  # characters: those not yet sent are held by the stop filter
        self._out = Outgoing(index)

    def feed(self, output: Output) -> Iterator[Event]:
        if output.finish == "overflow":
            raise EngineError(
                "The model's numbers overflowed on this request. Start the server with "
                "--dtype bfloat16, or --dtype float32 on a T4."
            )
        if output.finish == "image":
            raise EngineError(
                "The model could not encode an image, perhaps for lack of memory. Send a smaller "
                "one. The server's log file has the details."
            )
        if output.finish == "grammar":
            raise RequestError(
                "The schema or pattern is too complex to follow, or this model's tokens cannot "
                "spell it. Simplify it.",
                "response_format" if self._request.constraint else "tools",
            )
        if self._echo:
            yield from self._echo_prompt(self._echo, output.prompt_scores)
        if output.prompt_scores is not None:
            return
        piece, token = "", output.token
        last, cut = bool(output.finish), output.finish == "length"
        self._generated += token is not None
        if output.finish == "stop":
            token = None  # an end token counts, but is not part of the answer
        if token is not None:
            piece = self._text.feed(token)
        if last:
            piece += self._text.flush()
        if self._thinking:
            thought, piece = self._thinking.feed(piece, last, cut)
            if thought:
                yield Reasoning(self._index, thought)
        self._answering |= bool(piece)
        if token is not None and output.score:
            self._out.scored.append(self._describe(token, output.score))
        if self._thinking and self._thinking.has_thought and not self._answering:
            self._out.scored.clear()  # logprobs are the answer's alone
            is_end_token = token is None and output.token is not None
            self._thought = self._generated - is_end_token
        parser = self._parser
        for part in parser.feed(piece, last, cut) if parser else (piece,):
            if not isinstance(part, str):
                yield from self._call(part)
            elif not self._only_calls:
                yield from self._write(part)
            if self._stops.stopped:
                break
        if last or self._stops.stopped or (parser and parser.done):
            yield from self._finish(output)

    def _write(self, piece: str, last: bool = False) -> Iterator[Text]:
        """Stop strings apply to text alone, so they cannot break a call."""
        self._written += len(piece)
        return self._out.send(self._stops.feed(piece, last), everything=False)

    def _call(self, piece: ArgumentsPiece) -> Iterator[Event]:
        identifier = None
        if piece.name is not None:
            yield from self._write("", last=True)
            self._calls += 1
            identifier = new_call_id()
        self._out.scored.clear()
        yield ToolCallDelta(self._index, self._calls - 1, piece.arguments, identifier, piece.name)

    def _finish(self, output: Output) -> Iterator[Event]:
        self.finished = True
        found = self._stops.found
        if found is None:
            yield from self._out.send(self._stops.feed("", last=True), everything=not self._calls)
        whole = found is not None or output.finish == "stop" or (self._parser and self._parser.done)
        reason: FinishReason = "length" if not whole else "tool_calls" if self._calls else "stop"
        usage = Usage(
            len(self._prompt.tokens), self._generated, output.cached_tokens, self._thought
        )
        yield Finish(self._index, reason, usage, found if found in self._request.stop else None)

    def _echo_prompt(self, echo: Detokenizer, scores: list[Score] | None) -> Iterator[Text]:
        """Scores are described as they come. The text follows when the prompt is done."""
        tokens = self._prompt.tokens
        if self._request.logprobs is not None:
            known: list[Score | None] = [*([] if self._echoed else [None]), *(scores or [])]
            for token, score in zip(islice(tokens, self._echoed, None), known, strict=False):
                self._out.scored.append(self._describe(token, score))
                self._written += len(echo.feed(token))
            self._echoed += len(known)
        if scores is None:
            text = self._prompt.text or self._vocabulary.decode(tokens)
            yield from self._out.send(text, everything=True)
            self._written, self._echo = self._out.sent, None

    def _describe(self, token: int, score: Score | None) -> ScoredToken:
        def described(token: int, logprob: float | None) -> Token:
            return Token(self._vocabulary.spelling(token), self._vocabulary.utf8(token), logprob)

        best = tuple(described(*each) for each in score.best) if score else ()
        return ScoredToken(described(token, score.logprob if score else None), best, self._written)


def _thinking_splitter(
    prompt: Prompt, parser: CallParser | None
) -> ThinkingSplitter | ChannelSplitter | None:
    if prompt.channels:
        return ChannelSplitter(prompt.channels, with_calls=parser is not None)
    if not prompt.tags:
        return None
    if not parser:
        return ThinkingSplitter(prompt.opens_thinking, prompt.tags)
    return ThinkingSplitter(
        prompt.opens_thinking, prompt.tags, parser.openers, parser.start_of_final_calls
    )
