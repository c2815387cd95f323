"""Each family of the fused layer on a GPU, against transformers in float32."""

import pytest

from colab_llm.engine.speculation.ngram import NgramProposer
from tests.engine.drafting import draft_all
from tests.engine.test_graphs import assert_greedy
from tests.local_engine import job, run, start_on_gpu, steps_of, tokens
from tests.model.tiny_models import FAMILIES, prompts, random_model

pytestmark = [pytest.mark.once, pytest.mark.kernels]
GEMMA4_MOE = {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Its tiny router is so near to ties that float16 would pick other experts, so it takes all four.
GEMMA4_MOE |= {"global_head_dim": 16, "top_k_experts": 4}
SLOW = (
    "gemma2 gemma3_text gemma4_text qwen3_5_text gpt_oss mixtral qwen2_moe qwen3_moe glm4 glm4_moe"
)


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW.split())]
)
def test_a_family_follows_transformers_through_preemption_a_second_turn_and_drafts(
    gpu, builds, family, tmp_path, monkeypatch
):
    changes = FAMILIES[family][1] | (GEMMA4_MOE if family == "gemma4_text" else {})
    model = random_model(family, **changes).half().float()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("colab_llm.kernels.device.Device.chunk", 70)  # past the largest graph
    monkeypatch.setattr("colab_llm.engine.cuda_graphs.SIZES", (1, 2, 8, 64))
    engine, ready = start_on_gpu(tmp_path, cache_tokens=112)
    assert ready.level == "graphs", ready.notes
    at_start, starts, compute = set(builds), [], engine.runner.hidden_states

    def watched(chunks, **how):
        starts.extend(chunk.position for chunk in chunks if len(chunk.tokens) > 1)
        return compute(chunks, **how)

    # The two prompts fill all seven blocks, and each needs one more for its answer.
    draft_all(monkeypatch, most=0)
    engine.runner.hidden_states, texts = watched, prompts(78, 29)
    answers = run(engine, *(job(i, text, 5) for i, text in enumerate(texts)))
    assert len(starts) >= 4, "two chunks, the short prompt, and that again after its preemption"
    texts.append([*texts[1], *tokens(answers[1]), 7, 8, 9])
    answers += run(engine, job(2, texts[2], 5))
    assert answers[2][-1].cached_tokens >= 16

    known = [*texts[2], *tokens(answers[2])]
    draft_all(monkeypatch, most=3)
    monkeypatch.setattr(NgramProposer, "chances", lambda _, most: [0.9] * most)
    monkeypatch.setattr(  # the first draft token is right, and the others are not
        NgramProposer, "propose", lambda self, n: [*known[len(self._text) :][:1], *[199] * n][:n]
    )
    [drafted], steps = steps_of(engine, job(3, texts[2], 5))
    assert steps < 5
    for text, outputs in zip([*texts, texts[2]], [*answers, drafted], strict=True):
        assert_greedy(model, text, outputs)
    assert builds == at_start
