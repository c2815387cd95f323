"""Qwen3.5's multi-token head, against vLLM's formula for it on transformers' own layer."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from colab_llm.engine.speculation.multi_token import MultiTokenProposer
from colab_llm.engine.speculation.ngram import NgramProposer
from colab_llm.generation import Sampling
from tests.engine.drafting import draft_all
from tests.local_engine import job, run, start, start_on_gpu, tokens
from tests.model.tiny_models import HYBRID, prompts, random_model


class Head(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.fc = torch.nn.Linear(128, 64, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1])])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(model.model.norm))
        for weight in self.parameters():
            weight.data += torch.randn_like(weight) * 0.1

    @torch.no_grad()
    def drafts(self, model, text, count):
        """Each token goes in with the hidden state before it: the model's, and then its own."""
        backbone, text, made = model.model, list(text), []
        states = backbone(torch.tensor([text[:-1]]), use_cache=False)[0][0]
        states = torch.cat([torch.zeros(1, 64), states])
        for _ in range(count):
            embedded = self.pre_fc_norm_embedding(backbone.embed_tokens(torch.tensor(text + made)))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], 1))[None]
            positions = torch.arange(len(states)).expand(3, 1, -1)
            mask = torch.full((len(states), len(states)), -torch.inf).triu(1)[None, None]
            rope = backbone.rotary_emb(x, positions)
            last = self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))[
                0, -1
            ]
            made.append(int(model.lm_head(last).argmax()))
            states = torch.cat([states, last[None]])
        return made


def with_head(family, folder):
    model = random_model(family, **HYBRID)
    model.save_pretrained(folder)
    head, file = Head(model), folder / "model.safetensors"
    save_file(load_file(file) | head.state_dict(prefix="mtp."), file)
    return model, head


@pytest.fixture
def proposals(monkeypatch):
    """The text before each proposal, and its draft tokens."""
    seen, propose = [], MultiTokenProposer.propose

    def watched(proposer, counts):
        drafts = propose(proposer, counts)
        seen.extend((sequence.tokens.tolist(), own) for sequence, own in drafts.items())
        return drafts

    monkeypatch.setattr(MultiTokenProposer, "propose", watched)
    monkeypatch.setattr(NgramProposer, "chances", lambda *_: [])
    monkeypatch.setattr("colab_llm.kernels.device.Device.chunk", 40)
    draft_all(monkeypatch, most=3)
    return seen


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_its_drafts_are_the_heads_own_and_change_no_answer(family, tmp_path, proposals):
    model, head = with_head(family, tmp_path)
    greedy = Sampling(temperature=0)
    jobs = [job(i, prompt, 22, greedy) for i, prompt in enumerate(prompts(61, 9))]
    want = run(start(tmp_path, speculate=False)[0], *jobs)
    assert not proposals
    assert list(map(tokens, run(start(tmp_path)[0], *jobs))) == list(map(tokens, want))
    assert len(proposals) > 30
    for text, drafts in proposals:
        assert drafts == head.drafts(model, text, len(drafts))


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_accepted_drafts_save_steps_on_each_kernel_backend(where, request, tmp_path, proposals):
    """A bias leaves two tokens to choose from, so even a random head is often right."""
    with_head("qwen3_5_text", tmp_path)
    if where == "gpu":
        request.getfixturevalue("gpu")
    begin = start_on_gpu if where == "gpu" else start
    sampling = Sampling(seed=1, temperature=20, logit_bias={5: 1e3, 6: 1e3})
    jobs = [job(0, *prompts(20), 24, sampling)]
    want = run(begin(tmp_path, dtype="auto", speculate=False)[0], *jobs)
    assert tokens(*run(begin(tmp_path, dtype="auto")[0], *jobs)) == tokens(*want)
    assert 0 < len(proposals) < 12
