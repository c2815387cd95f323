import contextlib
import json
import re
import shutil
from dataclasses import replace

import pytest
from transformers import dynamic_module_utils

from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.errors import ContextLengthError, ModelError, RequestError
from colab_llm.generation import Chat, Message, Request, Sampling, Tool
from tests.chat.families import TEMPLATES, prompts_of, shown, vocabulary
from tests.local_engine import expected

SWITCHED = "{{ messages[0].content }}{{ '<think>\n' if enable_thinking else '<think></think>' }}"


@pytest.fixture
def prompts(tiny):
    return prompts_of(Vocabulary.load(tiny, False), context=64)


def chat(content="hello", thinking=None):
    return Request(Chat((Message("user", content),), thinking))


def test_messages_go_through_the_models_template(prompts, tiny):
    want = expected(tiny)
    assert list(prompts.encode(chat(want["messages"][0]["content"])).tokens) == want["prompt_ids"]


def test_files_saved_on_windows_give_the_same_prompt(prompts, tiny, tmp_path):
    for file in [*tiny.glob("*.json"), tiny / "chat_template.jinja"]:
        (tmp_path / file.name).write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    saved = prompts_of(Vocabulary.load(tmp_path, False), context=64)
    assert saved.encode(chat()) == prompts.encode(chat())


def test_a_repos_own_tokenizer_code_runs_only_when_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with contextlib.suppress(ModelError):  # transformers may do without the code, or refuse
        Vocabulary.load(folder, False)
    assert not mark.exists()
    assert type(Vocabulary.load(folder, True).tokenizer).__name__ == "Own"


TURNS = (
    "{% for m in messages[skip:] %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)


@pytest.mark.parametrize(
    ("opening", "want"),
    [
        ("{% set skip = 0 %}", "[S\n\nhi\n\nA\n\nB][C][D]"),
        ("{% set skip = 1 %}({{ messages[0].content }})", "(S\n\nhi)[A\n\nB][C][D]"),
    ],
)
def test_a_strict_template_gets_a_history_that_it_takes(opening, want):
    prompts = prompts_of(vocabulary(opening + TURNS))
    turns = [("system", "S"), ("assistant", "hi"), ("user", "A"), ("user", "B")]
    turns += [("assistant", "<think>\nhm\n</think>\n\nC"), ("user", "D")]
    prompt = prompts.encode(Request(Chat(tuple(Message(*turn) for turn in turns))))
    assert prompts.vocabulary.tokenizer.decode(prompt.tokens) == want


def test_a_control_token_in_a_message_stays_text(prompts):
    end = prompts.vocabulary.tokenizer.eos_token_id
    assert prompts.encode(chat("a<|im_end|>b")).tokens.count(end) == 1


@pytest.mark.parametrize(
    ("server", "asked", "thinks"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_thinking_is_off_unless_the_request_or_the_server_asks(server, asked, thinks):
    prompt = prompts_of(vocabulary(SWITCHED), thinking=server).encode(chat(thinking=asked))
    assert prompt.opens_thinking == thinks


def test_a_system_message_that_a_template_would_drop_goes_into_the_first_turn():
    source = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    request = Request(Chat((Message("system", "S"), Message("user", "U"))))
    assert shown(prompts_of(vocabulary(source)), request) == "[S\n\nU]"


def test_a_template_that_reads_only_lists_of_parts_gets_those():
    source = "{% for part in messages[0].content if part.text %}[{{ part.text }}]{% endfor %}"
    assert shown(prompts_of(vocabulary(source)), chat()) == "[hello]"


def test_earlier_thinking_reaches_the_template_apart_from_the_answer():
    source = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}"
    turns = (Message("assistant", "<think>a</think>A"), Message("assistant", "B", reasoning="b"))
    assert shown(prompts_of(vocabulary(source)), Request(Chat(turns))) == "(a)A(b)B"


def test_an_answer_may_carry_on_the_last_message(prompts):
    messages = (Message("user", "Hi"), Message("assistant", "Well,"))
    want = prompts.vocabulary.tokenizer.apply_chat_template(
        [{"role": m.role, "content": m.content} for m in messages], continue_final_message=True
    )
    assert list(prompts.tokenize(Chat(messages, continues=True))) == want["input_ids"]


def test_template_options_reach_the_template_as_text():
    prompts = prompts_of(vocabulary("{{ date }}"))
    tokens = prompts.tokenize(Chat((Message("user", ""),), template_options={"date": "<|im_end|>"}))
    assert prompts.decode(tokens) == "<|im_end|>"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools", "bos_token"])
def test_template_options_cannot_take_over(prompts, name):
    with pytest.raises(RequestError, match="Template options"):
        prompts.tokenize(Chat((Message("user", ""),), template_options={name: "x"}))


def test_the_token_that_ends_a_turn_ends_an_answer_though_no_config_lists_it():
    words = vocabulary(TEMPLATES["no tools"].replace("im_end", "eot_id"), special=["<|eot_id|>"])
    assert prompts_of(words).encode(chat()).end_tokens == {words.added["<|eot_id|>"]}


def test_there_is_never_a_second_bos():
    prompts = prompts_of(vocabulary("{{ bos_token * 2 + messages[0].content }}", bos=True))
    requests = [Request("<s>hi"), Request("hi"), chat("hi")]
    assert {shown(prompts, request) for request in requests} == {"<s>hi"}


@pytest.mark.parametrize(
    ("prompt", "more", "want"),
    [
        ("0" * 999 + "12", {}, "<s>" + "0" * 27 + "12"),
        ("0" * 999 + "12", {"max_tokens": 10**6}, "<s>" + "0" * 17 + "12"),
        ("012", {}, "<s>012"),
        ("0" * 999 + "12", {"prompt_format": "mistral"}, r"<s>\[INST\] 0+12 \[/INST\]"),
    ],
)
def test_a_prompt_that_is_cut_to_fit_keeps_its_bos_its_format_and_its_end(prompt, more, want):
    prompts = prompts_of(vocabulary(bos=True), context=40)
    request = Request(prompt, **{"max_tokens": 10, "cut_to_fit": True} | more)
    assert re.fullmatch(want, shown(prompts, request)) and len(prompts.encode(request).tokens) <= 30
    as_ids = replace(request, prompt=prompts.tokenize(prompt))
    assert more or prompts.encode(as_ids).tokens == prompts.encode(request).tokens


def test_a_prompt_far_past_the_context_is_not_tokenized_whole(monkeypatch):
    words, sizes = vocabulary(TEMPLATES["hermes"]), []
    prompts, encode, endless = prompts_of(words, context=64), words.encode, "word " * 10**5
    monkeypatch.setattr(words, "encode", lambda text: sizes.append(len(text)) or encode(text))
    prompts.encode(Request(endless, cut_to_fit=True))
    for prompt in (endless, Chat((Message("user", "hi"),), tools=(Tool("f", endless, {}),))):
        with pytest.raises(ContextLengthError):
            prompts.encode(Request(prompt))
    assert 0 < sum(sizes) < 5000


def test_a_prompt_must_leave_room_for_an_answer_unless_it_is_only_scored(prompts):
    assert len(prompts.encode(Request((5,) * 64, max_tokens=0)).tokens) == 64
    for request in (Request((5,) * 64), chat("word " * 40), Request("word " * 10**6)):
        with pytest.raises(ContextLengthError, match="64 tokens"):
            prompts.encode(request)


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (Request(""), "prompt"),
        (Request((320,)), "prompt"),
        (Request((-1,)), "prompt"),
        (Request("hi", Sampling(logit_bias={320: 1})), "logit_bias"),
    ],
)
def test_what_would_crash_the_engine_is_refused(prompts, request_, param):
    with pytest.raises(RequestError) as refusal:
        prompts.encode(request_)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception(messages[0].content) }}", "refuses")],
)
def test_a_missing_or_refusing_template_is_explained_without_the_prompt(template, message):
    prompts = prompts_of(vocabulary(template))
    with pytest.raises(RequestError, match=message) as refusal:
        prompts.encode(chat("my secret"))
    assert "secret" not in str(refusal.value)


def test_a_folder_with_no_tokenizer_is_refused(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        Vocabulary.load(tmp_path, False)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_a_processor_would_find_is_used(prompts, tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "model")
    source = (folder / "chat_template.jinja").read_text("utf-8")
    (folder / "chat_template.jinja").unlink()
    (folder / name).write_text(json.dumps({"chat_template": source}), "utf-8-sig")
    assert prompts_of(Vocabulary.load(folder, False)).encode(chat()) == prompts.encode(chat())


def test_a_template_that_takes_too_long_over_many_messages_is_stopped(monkeypatch):
    monkeypatch.setattr("colab_llm.chat.template.MAX_RENDER_SECONDS", 0.05)
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.content }}"
    prompts = prompts_of(vocabulary(cubic + "{% endfor %}" * 3))
    with pytest.raises(RequestError, match=r"these 1000 messages\. Send fewer"):
        prompts.encode(Request(Chat((Message("user", ""),) * 1000)))
