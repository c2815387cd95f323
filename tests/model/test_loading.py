"""Files as they are really published, whose names and layouts differ from the module tree's."""

import json
import re
import shutil
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from colab_llm.errors import ModelError, SettingsError
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.reference.linear import PlainLinear
from tests.gptq_writer import quantize, write_gptq
from tests.local_engine import expected, job, run, start, tokens
from tests.model.tiny_models import (
    FAMILIES,
    GEMMA4,
    HYBRID,
    MIXED,
    assert_matches,
    prompts,
    random_model,
    random_multimodal,
    tiny_config,
)

SHORT = (30, 5)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))


def edit_weights(folder, change):
    tensors = change(
        {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    )
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def as_gptq(model, folder, pattern, split=None):
    """Quantizes the published names that match, and returns transformers' model of the result."""
    model.save_pretrained(folder)
    packed, conv1d = {}, model.config.model_type == "gpt2"

    def rounded(tensors):
        for name in [name for name in tensors if re.search(pattern + r"\.weight$", name)]:
            parent, module, _ = name.rsplit(".", 2)
            weight = tensors[name].T if conv1d else tensors[name]
            sizes, decoded = (split or {}).get(module, {module: len(weight)}), []
            for part, rows in zip(sizes, weight.split([*sizes.values()]), strict=True):
                stored, value = quantize(rows, 32, shuffle=True)
                packed.setdefault(name, {}).update(
                    {f"{parent}.{part}.{k}": stored[k] for k in stored}
                )
                decoded.append(value)
            tensors[name] = torch.cat(decoded).T if conv1d else torch.cat(decoded)
        return tensors

    edit_weights(folder, rounded)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    edit_weights(
        folder, lambda ts: {k: v for n in ts for k, v in packed.get(n, {n: ts[n]}).items()}
    )
    edit_config(folder, quantization_config=GPTQ)
    assert packed
    return reference


def packed_count(engine):
    return sum(isinstance(each, PlainLinear) for each in engine.runner.model.tree.modules())


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("mixtral", r"(_proj|w\d)"),
        ("qwen3_moe", r"_proj"),
        ("qwen3_5_text", r"(_proj|_qkv|_z)"),
        ("gpt2", r"c_(attn|proj|fc)"),
        ("falcon", r"(query_key_value|dense\w*)"),
        ("mamba", r"(in|out)_proj"),
    ],
)
def test_quantized_modules_are_found_under_their_published_names(tmp_path, family, pattern):
    model = random_model(family, **FAMILIES[family][1])
    assert_matches(as_gptq(model, tmp_path, pattern), tmp_path, SHORT)


def test_experts_stay_packed_and_a_quantized_router_is_read(tmp_path):
    model = as_gptq(random_model("qwen3_moe", num_experts=8), tmp_path, r"(experts.*|gate)")
    assert_matches(model, tmp_path, SHORT)
    assert packed_count(start(tmp_path)[0]) == 2 * 8 * 3


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_a_quantized_embedding_stays_packed(tmp_path, family):
    model = random_model(family, **FAMILIES[family][1] | {"tie_word_embeddings": True})
    write_gptq(model, tmp_path, suffix=("embed_tokens.weight", "embed_tokens_per_layer.weight"))
    edit_weights(tmp_path, lambda tensors: dict(model.named_buffers()) | tensors)
    assert_matches(model, tmp_path, SHORT)
    modules = start(tmp_path)[0].runner.model.tree.modules()
    assert not any(list(x.parameters()) for x in modules if isinstance(x, torch.nn.Embedding))


def test_a_bias_may_be_padded_as_exllama_pads_its_matrix(tmp_path):
    model, name = random_model("qwen2"), "model.layers.0.self_attn.k_proj.bias"
    write_gptq(model, tmp_path)
    edit_weights(tmp_path, lambda ts: ts | {name: torch.nn.functional.pad(ts[name], (0, 96))})
    assert_matches(model, tmp_path, SHORT)


@pytest.mark.parametrize("family", ["phi3", "glm"])
def test_a_fused_matrix_may_be_stored_in_parts(tmp_path, family):
    split = {
        "gate_up_proj": {"gate_proj": 128, "up_proj": 128},
        "qkv_proj": {"q_proj": 64, "k_proj": 32, "v_proj": 32},
    }
    assert_matches(as_gptq(random_model(family), tmp_path, "_proj", split), tmp_path, SHORT)


@pytest.mark.parametrize(
    "how",
    [
        {"group": 16},
        {"group": 48, "shuffle": True},  # each matrix in its own order, with a short last group
        {"group": 1024},
        {"suffix": ("k_proj.weight", "up_proj.weight", "lm_head.weight")},
    ],
    ids=str,
)
def test_any_grouping_and_any_mix_of_quantized_and_plain_modules(tmp_path, how):
    model = random_model("qwen2")
    write_gptq(model, tmp_path, **how)
    assert_matches(model, tmp_path, SHORT)


def test_awq_scales_on_an_activation_function_are_applied(tmp_path):
    model, scales = random_model("starcoder2"), torch.rand(128) + 0.5
    model.save_pretrained(tmp_path)
    mlp = "model.layers.1.mlp"
    scaled = {f"{mlp}.c_proj.weight": model.get_parameter(f"{mlp}.c_proj.weight").data * scales}
    edit_weights(tmp_path, lambda tensors: tensors | scaled | {f"{mlp}.act.scales": scales})
    assert_matches(model, tmp_path, SHORT)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 64}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
KEYS_AS_VALUES |= {"use_bidirectional_attention": "vision", "pad_token_id": 0}
EXPERTS = {"enable_moe_block": True}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}


@pytest.mark.parametrize(
    ("family", "text", "changes", "vision"),
    [
        ("gemma3", "gemma3_text", MIXED, TOWER),
        ("mistral3", "mistral", {}, TOWER),
        ("qwen2_5_vl", "qwen2_5_vl_text", MROPE, QWEN_TOWER),
        ("qwen3_vl", "qwen3_vl_text", MROPE, QWEN_TOWER),
        ("qwen3_vl_moe", "qwen3_vl_moe_text", MROPE | {"moe_intermediate_size": 48}, QWEN_TOWER),
        ("qwen3_5", "qwen3_5_text", HYBRID, QWEN_TOWER),
        ("gemma4", "gemma4_text", GEMMA4 | KEYS_AS_VALUES | EXPERTS, None),
        ("gemma4_unified", "gemma4_unified_text", MIXED | KEYS_AS_VALUES, None),
    ],
)
def test_the_text_side_of_a_multimodal_repo(tmp_path, family, text, changes, vision):
    model = random_multimodal(family, tiny_config(text, **changes), vision)
    model.save_pretrained(tmp_path)
    ready = assert_matches(model, tmp_path, SHORT)
    assert ready.context == 512 and "a sequence at a time" not in " ".join(ready.notes)


@pytest.mark.parametrize("kind", ["RefinedWebModel", "RefinedWeb"])
def test_falcons_first_configs(tmp_path, kind):
    grouped = {"new_decoder_architecture": True, "num_kv_heads": 2} if kind == "RefinedWeb" else {}
    model = random_model("falcon", **grouped)
    model.save_pretrained(tmp_path)
    config = {"model_type": kind, "hidden_size": 64, "n_head": 4, "n_layer": 2, "vocab_size": 200}
    config |= {"alibi": False, "bias": False, "parallel_attn": True, "torch_dtype": "bfloat16"}
    config |= {"n_head_kv": 2} if grouped else {"multi_query": True}
    config["auto_map"] = {"AutoConfig": "configuration_RW.RWConfig"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(model, tmp_path, SHORT, model_type="falcon")


def test_a_config_that_only_older_tools_took(tmp_path):
    text = tiny_config("gemma3_text", **MIXED)
    model = random_multimodal("gemma3", text, TOWER)
    model.save_pretrained(tmp_path)
    old = {"initializer_range": 1, "max_position_embeddings": 512.0, "use_cache": None}
    old |= {"pad_token_id": 200, "dtype": "torch.float16"}
    text = json.loads((tmp_path / "config.json").read_text())["text_config"] | old
    edit_config(tmp_path, text_config=text, torch_dtype="auto", use_return_dict=True)
    assert_matches(model, tmp_path, SHORT)


def test_phi3s_first_name_for_longrope(tmp_path):
    factors = {"short_factor": [1.1] * 8, "long_factor": [3.0] * 8}
    rope = {"rope_type": "longrope"} | factors
    model = random_model("phi3", original_max_position_embeddings=16, rope_scaling=rope)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, ["rope_parameters"], rope_scaling={"type": "su"} | factors)
    assert_matches(model, tmp_path, SHORT)


def test_mpts_first_config(tmp_path):
    model = random_model("mpt")
    model.save_pretrained(tmp_path)
    attention = {"alibi": True, "alibi_bias_max": 8, "attn_impl": "triton", "attn_pdrop": 0}
    attention |= {"attn_type": "multihead_attention", "clip_qkv": None, "softmax_scale": None}
    config = {"model_type": "mpt", "d_model": 64, "n_heads": 4, "n_layers": 2, "vocab_size": 200}
    config |= {"attn_config": attention, "emb_pdrop": 0, "resid_pdrop": 0, "expansion_ratio": 4}
    config |= {"embedding_fraction": 1.0, "init_config": {"name": "kaiming_normal_"}, "verbose": 0}
    config |= {"logit_scale": None, "max_seq_len": 300, "no_bias": True, "use_cache": False}
    config["auto_map"] = {"AutoConfig": "configuration_mpt.MPTConfig"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert assert_matches(model, tmp_path, SHORT).context == 300


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("llama", "model.layers.1.input_layernorm.weight"),
        ("llama", "lm_head.weight"),
        ("gpt_neox", "gpt_neox.layers.0.attention.dense.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("gemma4_text", "model.layers.0.layer_scalar"),  # a buffer
        ("rwkv", "rwkv.blocks.1.attention.time_first"),
    ],
)
def test_a_missing_tensor_is_named_and_never_left_as_it_starts(tmp_path, family, lost):
    random_model(family).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: {k: tensors[k] for k in tensors.keys() ^ {lost}})
    with pytest.raises(ModelError, match=rf"lack \S*{lost.split('.', 4)[-1]}.*model.safetensors"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        ("qwen3", {"model_type": "llama"}, "[qk]_norm.weight .* no such weight"),
        ("mixtral", {"num_local_experts": 3}, "config.json"),
        ("llama", {"model_type": "lama"}, "Did you mean llama"),
        ("llama", {"model_type": "t5"}, "encoder-decoder"),
        ("llama", {"model_type": "vit"}, "not a causal language model"),
        ("bert", {}, "not a causal language model"),
    ],
)
def test_a_config_for_other_weights_or_another_task_is_refused(tmp_path, saved, changes, message):
    random_model(saved).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        start(tmp_path)


CODE = """
    import pathlib
    import torch
    from torch import nn
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast

    pathlib.Path({ran!r}).touch()

    class Config(PreTrainedConfig):
        model_type = "running_sum"

    class Model(PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.table, self.head = nn.Embedding(200, 16), nn.Linear(16, 200)
            self.register_buffer("gain", torch.arange(16.0) / 8, persistent=False)
            self.post_init()

        def get_input_embeddings(self):
            return self.table

        def forward(self, input_ids, past_key_values=None, use_cache=None):
            sums = self.table(input_ids).cumsum(1)
            sums += 0 if past_key_values is None else past_key_values
            logits = self.head(sums * self.gain)
            return CausalLMOutputWithPast(logits=logits, past_key_values=sums[:, -1:])
"""


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr("sys.path", [*sys.path])
    (folder := tmp_path / "model").mkdir()
    (folder / "code.py").write_text(textwrap.dedent(CODE).format(ran=str(tmp_path / "ran")))
    return folder, {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}


def test_a_repos_code_runs_only_when_trusted(with_code):
    folder, code = with_code
    table, head, bias = torch.randn(200, 16), torch.randn(200, 16), torch.randn(200)
    weights = {"table.weight": table, "head.weight": head, "head.bias": bias}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "running_sum", "auto_map": code}))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        start(folder)
    assert not (folder.parent / "ran").exists()
    engine, ready = start(folder, trust_remote_code=True)
    [text] = prompts(5)
    [outputs] = run(engine, job(0, text, 4))
    for token in tokens(outputs):
        assert token == (head @ (table[text].sum(0) * torch.arange(16) / 8) + bias).argmax()
        text.append(token)
    assert "whole text" not in " ".join(ready.notes)


def test_a_known_family_runs_none_of_the_code_that_its_config_names(with_code):
    (folder, code), model = with_code, random_model("gemma2")
    model.save_pretrained(folder)
    named = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "some/kernel")
    edit_config(folder, auto_map=code, **named)
    assert_matches(model, folder, SHORT, trust_remote_code=True)
    assert not (folder.parent / "ran").exists()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_quantize_packs_every_matrix_and_stays_near_the_model(tmp_path, family):
    model, [text] = random_model(family, vocab_size=208), prompts(20)
    model.save_pretrained(tmp_path)
    engine, _ = start(tmp_path, quantize="4bit")
    modules = engine.runner.model.tree.named_modules()
    linears = [each for name, each in modules if isinstance(each, Linear) and "router" not in name]
    assert all(isinstance(each, PlainLinear) for each in linears)
    with torch.inference_mode():
        got = engine.runner.logits(engine.runner.hidden_states([Chunk(text, 0, [1, 2])]))
        assert torch.cosine_similarity(got, model(torch.tensor([text])).logits[0]).median() > 0.9


@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "gptq"])
@pytest.mark.parametrize(
    ("family", "scaled"),
    [
        ("llama", {"gate_proj": 300, "up_proj": 300}),
        ("llama", {"down_proj": 5e4}),
        ("qwen2", {"v_proj": 100, "o_proj": 1000}),
        ("gemma3_text", {"up_proj": 300, "down_proj": 300, "post_feedforward_layernorm": 1e5}),
    ],
)
def test_a_model_that_overflows_float16_is_right_in_float16(tmp_path, family, scaled, quantized):
    model = random_model(family)
    for name, weight in model.named_parameters():
        if ".0." in name and (factor := scaled.get(name.split(".")[-2])):
            weight.data *= factor
    if quantized:
        model = as_gptq(model, tmp_path, "_proj")
    else:
        model.save_pretrained(tmp_path)
    [text] = prompts(20)
    with torch.inference_mode():
        want = model(torch.tensor([text])).logits[0]
        runner = start(tmp_path, dtype="float16")[0].runner
        got = runner.logits(runner.hidden_states([Chunk(text, 0, [1, 2])]))
        torch.testing.assert_close(got, want, atol=0.05, rtol=0)
    overflowed = model.half()(torch.tensor([text])).logits[0]
    assert not torch.allclose(overflowed.float(), want, atol=0.5)


def test_a_draft_model_changes_no_token_and_needs_the_same_tokenizer(tiny, tmp_path):
    want, draft = expected(tiny), shutil.copytree(tiny, tmp_path / "draft")
    [outputs] = run(start(tiny, draft_model=str(draft))[0], job(0, want["prompt_ids"]))
    assert tokens(outputs) == want["greedy_ids"]
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocabulary, reversed(vocabulary.values()), strict=True))
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SettingsError, match="another tokenizer"):
        start(tiny, draft_model=str(draft))
