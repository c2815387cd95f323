import json
from dataclasses import replace

import pytest
from transformers import GenerationConfig

from colab_llm.errors import ModelError
from colab_llm.generation import Request, Sampling, Text
from colab_llm.model.defaults import read_defaults
from tests.chat.families import answered, prompts_of, text_of, vocabulary
from tests.local_engine import expected, job, run, start, tokens


def defaults(folder, **generation):
    (folder / "config.json").write_text('{"eos_token_id": 0}')
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_defaults(folder)


def test_sampling_and_end_tokens_come_from_both_configs(tmp_path):
    got = defaults(tmp_path, temperature=0.6, top_k=20, top_p=None, eos_token_id=[7, 8])
    assert (got.sampling, got.end_tokens) == (Sampling(temperature=0.6, top_k=20), {0, 7, 8})


def test_other_spellings_of_off(tmp_path):
    assert defaults(tmp_path, do_sample=False, top_k=-1).sampling == Sampling(temperature=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", "many"), ("temperature", -1), ("repetition_penalty", 0), ("min_p", float("nan"))],
)
def test_a_value_that_would_spoil_every_answer_is_refused_at_load(tmp_path, name, value):
    with pytest.raises(ModelError, match=f"bad {name}"):
        defaults(tmp_path, **{name: value})


def test_a_multimodal_repo_keeps_its_end_tokens_with_its_text_model(tmp_path):
    config = {"eos_token_id": -1, "text_config": {"eos_token_id": [1, 106]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_defaults(tmp_path).end_tokens == {1, 106}


@pytest.mark.parametrize("off", ["false", " False ", 0])
def test_values_are_read_as_people_type_them(tmp_path, off):
    got = defaults(tmp_path, do_sample=off, top_k=20.0, top_p="0.5", eos_token_id=[5.0, "6", None])
    assert (got.sampling, got.end_tokens) == (Sampling(0, 20, 0.5), {0, 5, 6})


@pytest.mark.parametrize(
    ("name", "value"),
    [("eos_token_id", "</s>"), ("eos_token_id", 5.5), ("do_sample", "maybe"), ("top_p", -1)],
)
def test_a_value_with_no_clear_meaning_is_refused_and_not_dropped(tmp_path, name, value):
    with pytest.raises(ModelError, match=f"generation_config.json has a bad {name}"):
        defaults(tmp_path, **{name: value})


def test_with_no_generation_config_the_models_config_is_read_as_transformers_reads_it(tmp_path):
    config = {
        "do_sample": True,
        "top_k": 7,
        "top_p": None,
        "text_config": {"top_k": 9, "top_p": 0.8},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    want, got = GenerationConfig.from_model_config(config), read_defaults(tmp_path).sampling
    assert (got.top_k, got.top_p) == (want.top_k, want.top_p) == (7, 0.8)


def test_what_is_not_applied_is_named_to_the_owner(tmp_path):
    assert not defaults(tmp_path, num_beams=1, min_length=0, bad_words_ids=None).notes
    [note] = defaults(tmp_path, no_repeat_ngram_size=3, bad_words_ids=[[1, 2]]).notes
    assert "no_repeat_ngram_size" in note and "bad_words_ids" in note


def test_the_models_stop_strings_end_an_answer(tmp_path):
    stops = defaults(tmp_path, stop_strings="\nUser:").stop_strings
    events = answered(prompts_of(vocabulary(), stop_strings=stops), Request("x"), "Hi.\nUser: no")
    assert text_of(events, Text) == "Hi."


@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_the_engine_never_chooses_a_banned_token(tiny, tmp_path, name):
    want = expected(tiny)
    prompt, favourites = want["prompt_ids"], want["greedy_ids"][:3]
    banned = {name: [[token] for token in favourites] if name == "bad_words_ids" else favourites}
    sampling = defaults(tmp_path, do_sample=False, **banned).sampling
    engine = start(tiny)[0]
    got = tokens(*run(engine, replace(job(0, prompt), sampling=sampling)))
    assert got[0] not in favourites
    assert name == "begin_suppress_tokens" or set(got).isdisjoint(favourites)
