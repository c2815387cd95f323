"""Stop strings, thinking and characters come out the same however the text is cut up."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from colab_llm.chat.calls.parser import CallParser
from colab_llm.chat.calls.styles import HERMES
from colab_llm.chat.stops import StopFilter
from colab_llm.chat.thinking import HARMONY, THINK, ChannelSplitter, ThinkingSplitter
from colab_llm.chat.vocabulary import Detokenizer, Vocabulary
from colab_llm.generation import Tool


@settings(max_examples=400)
@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3)
)
def test_text_ends_before_the_first_stop_to_be_completed(pieces, stops):
    whole = want = "".join(pieces)
    for end in range(len(whole) + 1):
        if hits := [stop for stop in stops if whole[:end].endswith(stop)]:
            want = whole[: end - max(map(len, hits))]
            break
    stream, got = StopFilter(stops), ""
    for piece in pieces:
        got += "" if stream.stopped else stream.feed(piece)
    got += "" if stream.stopped else stream.feed("", last=True)
    assert (got, stream.stopped) == (want, want != whole)


def test_only_text_that_may_begin_a_stop_is_held_back():
    stream = StopFilter(["END"])
    assert [stream.feed(piece) for piece in ("a E", "N", "ough E")] == ["a ", "", "ENough "]


BITS = ["<think>", "</think>", "<", "think>", "</", "\n", " ", "x"]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(BITS), max_size=9), st.integers(1, 9), st.booleans())
def test_thinking_is_what_stands_between_the_tags_at_the_start(bits, size, opened):
    text, want = "".join(bits), None
    pattern = r"\s*<think>\s*(?:(.*?)\s*</think>\n*(.*)|(.*))"
    if want := re.fullmatch(pattern, "<think>" * opened + text, re.DOTALL):
        want = (want[1] or want[3] or "", want[2] or "")
    splitter = ThinkingSplitter(opened)
    parts = [splitter.feed(text[at : at + size]) for at in range(0, len(text), size)]
    got = tuple(map("".join, zip(*parts, splitter.feed("", last=True), strict=True)))
    assert got == (want or ("", text))


def split(splitter, text, size):
    parts = [splitter.feed(text[at : at + size]) for at in range(0, len(text), size)]
    return tuple(map("".join, zip(*parts, splitter.feed("", last=True), strict=True)))


CALL_BITS = ["<tool_call>", '{"name": "f", "arguments": {}}', "</tool_call>", *BITS]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(CALL_BITS), max_size=9), st.integers(1, 9))
def test_calls_in_unclosed_thinking_are_found_however_it_is_cut_up(bits, size):
    def splitter():
        parser = CallParser([HERMES], [Tool("f", "", {})], parallel=True)
        return ThinkingSplitter(True, THINK, parser.openers, parser.start_of_final_calls)

    text = "".join(bits)
    assert split(splitter(), text, size) == splitter().feed(text, last=True)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(["analysis", "commentary", "final"]), st.text("a<|\n"))),
    st.integers(1, 40),
)
def test_each_channel_goes_to_the_thinking_or_the_answer(messages, size):
    text = "<|end|><|start|>assistant".join(f"<|channel|>{c}<|message|>{m}" for c, m in messages)
    thinking = "\n\n".join(message for channel, message in messages if channel == "analysis")
    answer = "\n\n".join(message for channel, message in messages if channel != "analysis")
    assert split(ChannelSplitter(HARMONY, with_calls=False), text, size) == (thinking, answer)


@pytest.fixture(scope="module")
def byte_level(smol, smol_gptq):
    return Vocabulary.load(smol_gptq, trust_remote_code=False)


@pytest.fixture(scope="module")
def sentencepiece():
    """Built like Llama 2's and Mistral's: a space before the text, and bytes for the rest."""
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "é", "▁a"]
    model = models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>"))


@given(text=st.text(" aé🦩龘\n.\ufffd"), cut=st.integers(0, 30))
def test_pieces_are_whole_characters_and_add_up_to_the_tokenizers_text(
    byte_level, sentencepiece, text, cut
):
    for vocabulary in (byte_level, sentencepiece):
        tokens = vocabulary.tokenizer.encode(text, add_special_tokens=False)
        prompt, rest = Detokenizer(vocabulary), Detokenizer(vocabulary, after=tokens[:cut])
        pieces = [*map(prompt.feed, tokens[:cut]), *map(rest.feed, tokens[cut:]), rest.flush()]
        assert "".join(pieces) == vocabulary.tokenizer.decode(tokens)


def test_part_of_a_character_is_spelt_in_bytes(byte_level, sentencepiece):
    for vocabulary in (byte_level, sentencepiece):
        tokens = vocabulary.tokenizer.encode("🦩", add_special_tokens=False)
        assert b"".join(map(vocabulary.utf8, tokens)).strip() == "🦩".encode()
        assert vocabulary.spelling(tokens[-1]) == r"bytes:\xa9"


def test_control_tokens_and_padding_rows_show_nothing(byte_level):
    assert byte_level.decode([*byte_level.tokenizer.encode("a<|im_end|>b"), 10**6]) == "ab"
