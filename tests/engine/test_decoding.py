"""Grammars, beam search and DoLa, against the regex module, transformers and the paper."""

import re
from collections import defaultdict

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from colab_llm.engine.decoding.dola import contrast
from colab_llm.engine.messages import Cancel
from colab_llm.engine.sampling.grammars import Grammars
from colab_llm.generation import Sampling
from tests.engine.drafting import vocabulary
from tests.local_engine import expected, job, run, start, tokens


def test_grammars_share_a_batch_with_free_jobs_and_a_broken_one_fails_alone(tiny):
    (engine, ready), want = start(tiny), expected(tiny)
    prompt, patterns = want["prompt_ids"], [r"\d{3}-[a-f]{2}", "(yes|no|ü)!"]
    engine.receive(vocabulary(tiny, ready))
    held = [
        job(i, prompt, 30, Sampling(seed=i), grammar=LLMatcher.grammar_from_regex(pattern))
        for i, pattern in enumerate(patterns)
    ]
    *answers, free, broken = run(engine, *held, job(8, prompt), job(9, prompt, grammar="start: ("))
    for pattern, outputs in zip(patterns, answers, strict=True):
        assert re.fullmatch(pattern, AutoTokenizer.from_pretrained(tiny).decode(tokens(outputs)))
        assert outputs[-1].finish == "stop"
    assert tokens(free) == want["greedy_ids"]
    assert [output.finish for output in broken] == ["grammar"]


@torch.inference_mode()
def test_a_grammar_is_compiled_once_for_all_choices_and_keys_take_turns(tiny, monkeypatch):
    (engine, ready), compiled, compile_one = start(tiny), [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda g, x: compiled.append(x) or compile_one(g, x))
    engine.receive(vocabulary(tiny, ready))
    grammars = [LLMatcher.grammar_from_regex(f"{letter}+") for letter in "abcd"]
    for number, caller in enumerate(["ana", "ana", "ana", "bo"]):
        more = {"grammar": grammars[number], "caller": caller}
        engine.receive([job(10 * number + choice, [5], 2, **more) for choice in range(4)])
    finished = 0
    while not engine.idle:
        finished += sum(output.finish in ("stop", "length") for output in engine.step())
    assert (compiled, finished) == ([grammars[at] for at in (0, 3, 1, 2)], 16)


def test_a_number_ends_however_much_the_model_likes_digits_but_a_string_of_them_need_not(tiny):
    (engine, ready), tokenizer = start(tiny), AutoTokenizer.from_pretrained(tiny)
    engine.receive(vocabulary(tiny, ready))
    liking = {tokenizer.convert_tokens_to_ids(c): bias for c, bias in {"7": 90, "]": 50}.items()}
    finishes = []
    for kind in ("number", "string"):
        schema = {"type": "array", "items": {"type": kind}, "minItems": 1}
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
        [outputs] = run(engine, job(0, [5], 60, Sampling(0, logit_bias=liking), grammar=grammar))
        finishes.append((tokenizer.decode(tokens(outputs)).count("7"), outputs[-1].finish))
    assert finishes == [(32, "stop"), (58, "length")]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Twelve tokens, so that a search meets its end tokens often."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=12, num_hidden_layers=6, initializer_range=0.3, **sizes)
    model, folder = AutoModelForCausalLM.from_config(config).eval(), tmp_path_factory.mktemp("m")
    model.save_pretrained(folder)
    return model, start(folder, cache_tokens=160)[0]


@torch.inference_mode()
@pytest.mark.parametrize("seed", range(6))
def test_a_beam_search_finds_what_transformers_finds(small, seed):
    (model, engine), beams, ends = small, 2 + seed % 3, [2, 5][: 1 + seed % 2]
    prompt = torch.randint(12, (1, 13), generator=torch.Generator().manual_seed(seed))
    penalty = 1.0 if seed < 3 else 1.3
    found = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=beams,
        num_return_sequences=2,
        max_new_tokens=12,
        eos_token_id=ends,
        pad_token_id=-1,
        repetition_penalty=penalty,
    )
    sampling, got = Sampling(repetition_penalty=penalty, seed=0), defaultdict(list)
    engine.receive(
        [job(4, prompt[0].tolist(), 12, sampling, end_tokens=frozenset(ends), beams=beams, best=2)]
    )
    while not engine.idle:
        for output in engine.step():
            got[output.id].append(output)
    assert [tokens(got[4]), tokens(got[5])] == [row[row >= 0][13:].tolist() for row in found]
    assert all(outputs[-1].finish for outputs in got.values())


@torch.inference_mode()
def test_a_cancelled_search_frees_all_its_beams(small):
    engine = small[1]
    engine.receive([job(0, [3] * 20, 50, beams=4)])
    assert [engine.step() for _ in range(3)] == [[], [], []]
    engine.receive(Cancel(0))
    assert engine.idle and engine.scheduler.pool.free == 10


@torch.no_grad()
def dola_from_the_paper(model, prompt, layers, count):
    text = list(prompt)
    for _ in range(count):
        output = model(torch.tensor([text]), output_hidden_states=True)
        final = output.logits[0, -1].double().softmax(0)
        early = [model.lm_head(output.hidden_states[j][0, -1]).double().softmax(0) for j in layers]

        def divergence(q, p=final):
            middle = (p + q) / 2
            return (torch.xlogy(p, p / middle).sum() + torch.xlogy(q, q / middle).sum()) / 2

        contrast = (final / max(early, key=divergence)).log()
        text.append(int(contrast.where(final >= 0.1 * final.max(), -torch.inf).argmax()))
    return text[len(prompt) :]


def test_dola_tells_apart_layers_that_share_almost_nothing_with_the_last():
    final, early = torch.zeros(50_000), torch.zeros(2, 50_000)
    final[:2] = 40
    early[:, 2] = 40
    early[0, 0], early[1, 1] = 21, 20  # so the second is the further, and token 0 its surprise
    assert contrast(final, early, final).argmax() == 0


def test_dola_follows_the_paper_beside_a_plain_job(small):
    model, engine = small
    prompt, choices = [1, 7, 3, 9, 4], {"low": [0, 2], "high": [3, 5], (1, 4, 5): [1, 4, 5]}
    jobs = [job(i, prompt, 10, dola_layers=layers) for i, layers in enumerate(choices)]
    *got, plain = map(tokens, run(engine, *jobs, job(9, prompt, 10)))
    assert got == [dola_from_the_paper(model, prompt, layers, 10) for layers in choices.values()]
    assert plain not in got and plain == tokens(*run(engine, job(9, prompt, 10)))
