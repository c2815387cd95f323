"""Tiny random models of each family, against transformers' own forward pass."""

import pytest
import torch

from colab_llm.engine.decoding.dola import layer_inputs
from colab_llm.errors import ModelError, SettingsError
from colab_llm.kernels.blocks import Chunk
from colab_llm.model.cache_size import CacheCost
from tests.engine.drafting import assert_drafts_change_nothing
from tests.local_engine import assert_follows, job, run, start, tokens
from tests.model.tiny_models import (
    FAMILIES,
    GEMMA4,
    VOCABULARY,
    WINDOWED,
    assert_matches,
    path_of,
    prompts,
    random_model,
)

SIXTEEN_BIT_CACHE = 0.02  # of a log probability
PARALLEL_EXPERTS = {
    "enable_moe_block": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
PARALLEL_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
VARIANTS = FAMILIES | {"gemma4_text with experts": ("fused", GEMMA4 | PARALLEL_EXPERTS)}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("dtype", ["float32", "auto"], ids=["torch", "numba"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_family_follows_transformers_through_windows_preemption_and_a_second_turn(
    name, dtype, tmp_path, monkeypatch
):
    path, changes = VARIANTS[name]
    model = random_model(name.partition(" ")[0], **changes)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("colab_llm.kernels.device.Device.chunk", 40)
    monkeypatch.setattr("colab_llm.model.sequential.PREFILL_CHUNK", 40)
    engine, ready = start(tmp_path, dtype=dtype, cache_tokens=96, speculate=False)
    assert path_of(ready) == path
    starts, compute = [], engine.runner.hidden_states

    def watched(chunks):
        starts.extend(chunk.position for chunk in chunks if len(chunk.tokens) > 1)
        return compute(chunks)

    # The two prompts fill all six blocks, and each needs one more for its answer.
    engine.runner.hidden_states, first_turns = watched, prompts(61, 29)
    answers = run(engine, *(job(i, p, 6, logprobs=0) for i, p in enumerate(first_turns)))
    prefills = len(starts)
    second_turn = [*first_turns[1], *tokens(answers[1]), 7, 8, 9]
    answers += run(engine, job(2, second_turn, 3, logprobs=0))
    for prompt, outputs in zip([*first_turns, second_turn], answers, strict=True):
        assert_follows(model, prompt, outputs, 2e-3 if dtype == "float32" else SIXTEEN_BIT_CACHE)
    assert prefills >= 4, "two chunks, the short prompt, and that again after its preemption"
    assert answers[2][-1].cached_tokens == (32 if path in ("fused", "paged") else 0)
    if path in ("fused", "paged", "hybrid") and dtype == "float32":
        assert (
            CacheCost.of(model.config, torch.float32, 40).of_sequence(16)
            == engine.runner.block_bytes
        )


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float32", "auto"], ids=["torch", "numba"])
@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_changes_no_answer_of_a_family(family, dtype, tmp_path):
    random_model(family, **FAMILIES[family][1]).save_pretrained(tmp_path)
    assert_drafts_change_nothing(start(tmp_path, dtype=dtype)[0], length=16)  # to past the window


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "sliding_window": 9}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("qwen3", {"head_dim": 80, "num_attention_heads": 12, "num_key_value_heads": 1}),
    ],
)
def test_biases_ties_and_rope_scaling_keep_the_fused_layer(tmp_path, family, changes):
    model = random_model(family, **changes)
    model.save_pretrained(tmp_path)
    assert assert_matches(model, tmp_path).notes == ()


def test_a_layer_that_the_fused_one_would_get_wrong_stays_as_it_is(tmp_path):
    model = random_model("qwen3", hidden_act="gelu", **WINDOWED)
    model.save_pretrained(tmp_path)
    assert path_of(assert_matches(model, tmp_path)) == "paged"


def test_longrope_changes_its_factors_for_each_sequence_as_it_grows(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [*range(2, 10)]}
    model = random_model("phi3", original_max_position_embeddings=32, rope_scaling=rope)
    model.save_pretrained(tmp_path)
    [text] = prompts(50)
    texts = [text[:20], text[:30], text]  # short, crossing and long, with a block in common
    answers = run(start(tmp_path)[0], *(job(i, p, 5, logprobs=0) for i, p in enumerate(texts)))
    for prompt, outputs in zip(texts, answers, strict=True):
        for count, output in enumerate(outputs):
            assert_follows(model, [*prompt, *tokens(outputs)[:count]], [output])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_compressed_positions_lengthen_the_context(tmp_path, family):
    random_model(family, max_position_embeddings=256).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="past this model's 256 tokens"):
        start(tmp_path, max_seq_len=512)
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    by_layer = {"sliding_attention": rope, "full_attention": rope}
    model = random_model(family, rope_parameters=rope if family == "llama" else by_layer)
    assert assert_matches(model, tmp_path, max_seq_len=512, compress_pos_emb=2).context == 512


@pytest.mark.parametrize(
    ("option", "message"),
    [({"compress_pos_emb": 2}, "no rope"), ({"kv_cache": "8bit"}, "Drop --kv-cache")],
)
def test_an_option_that_a_family_cannot_honour_is_refused(tmp_path, option, message):
    random_model("mpt").save_pretrained(tmp_path)
    with pytest.raises((ModelError, SettingsError), match=message):
        start(tmp_path, **option)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text", "falcon"])
@torch.inference_mode()
def test_layer_states_are_the_inputs_of_transformers_own_layers(tmp_path, family):
    model, texts = random_model(family, **FAMILIES[family][1]), prompts(9, 4)
    model.save_pretrained(tmp_path)
    runner = start(tmp_path)[0].runner
    chunks = [Chunk(text, 0, [slot + 1], slot) for slot, text in enumerate(texts)]
    hidden, early = layer_inputs(runner, chunks, [0, 1], rows := [3, 8, 12])
    seen = [model(torch.tensor([text]), output_hidden_states=True) for text in texts]
    want = torch.cat([torch.cat(each.hidden_states[:2]) for each in seen], 1)
    torch.testing.assert_close(early, want[:, rows], atol=1e-4, rtol=1e-4)
    want = torch.cat([each.logits[0] for each in seen])
    torch.testing.assert_close(runner.logits(hidden), want, atol=1e-4, rtol=1e-4)
    assert (runner.model.depth, want.shape[1]) == (model.config.num_hidden_layers, VOCABULARY)


def test_the_state_of_a_finished_sequence_goes_when_its_blocks_do(tmp_path):
    random_model("mpt").save_pretrained(tmp_path)
    engine, _ = start(tmp_path, cache_tokens=64)
    run(engine, *(job(i, prompt, 2) for i, prompt in enumerate(prompts(9, 9, 9, 9))))
    assert len(engine.runner.cache.states) == 4
    run(engine, job(4, *prompts(60), 2))
    assert len(engine.runner.cache.states) == 1


@pytest.mark.once
def test_real_gpt2_gives_transformers_tokens():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    prompt = AutoTokenizer.from_pretrained(name).encode("The capital of France is the")
    engine, ready = start(name)
    [outputs] = run(engine, job(0, prompt, logprobs=0))
    assert_follows(AutoModelForCausalLM.from_pretrained(name), prompt, outputs)
    assert (path_of(ready), ready.context) == ("paged", 1024)
