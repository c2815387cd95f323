"""Tiny random models of any family."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.local_engine import assert_follows, job, run, start

VOCABULARY, WINDOW = 200, 24
# Each size under all of its names. A config gets those that it has.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model attention_hidden_size word_embed_proj_dim lru_width",
    128: "intermediate_size ffn_dim moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_key_value_heads num_experts_per_tok "
    "linear_num_key_heads top_k_experts",
    4: "num_attention_heads n_head n_heads num_heads num_experts num_local_experts "
    "n_routed_experts linear_num_value_heads",
    16: "head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "rotary_dim",
    512: "max_position_embeddings n_positions max_seq_len context_length",
    WINDOW: "sliding_window attention_window_size",
    0: "bos_token_id eos_token_id",
    None: "pad_token_id",
    0.1: "initializer_range",
}
WINDOWED = {"use_sliding_window": True, "max_window_layers": 1}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "n_group": 1, "topk_group": 1}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "global_head_dim": 512}
GEMMA4 |= {"num_kv_shared_layers": 2, "enable_moe_block": False, "final_logit_softcapping": 3.0}
# The path that each family must take, and what its config needs to show its ways.
FAMILIES = {
    "llama": ("fused", {}),
    "mistral": ("fused", {}),
    "ministral": ("fused", MIXED),
    "qwen2": ("fused", WINDOWED),
    "qwen3": ("fused", {}),
    "phi3": ("fused", {"partial_rotary_factor": 0.75}),
    "gemma": ("fused", {}),
    "gemma2": ("fused", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("fused", MIXED),
    "gemma4_text": ("fused", GEMMA4),
    "phi": ("paged", {}),
    "glm": ("fused", {}),
    "glm4": ("fused", {}),
    "gpt_neox": ("paged", {}),
    "starcoder2": ("paged", {}),
    "gpt2": ("paged", {}),
    "cohere2": ("paged", MIXED),
    "granite": ("paged", {"logits_scaling": 0.5}),
    "mixtral": ("fused", {}),
    "qwen2_moe": ("fused", WINDOWED),
    "qwen3_moe": ("fused", {}),
    "glm4_moe": ("fused", {}),
    "deepseek_v3": ("paged", LATENT | {"first_k_dense_replace": 1}),
    "qwen3_5_text": ("fused", HYBRID),
    "qwen3_5_moe_text": ("fused", HYBRID),
    "qwen3_next": ("hybrid", HYBRID),
    "gpt_oss": ("fused", {}),
    "falcon": ("plain", {}),
    "mpt": ("plain", {}),
    "bloom": ("plain", {}),
    "rwkv": ("plain", {}),
    "mamba": ("plain", {}),
    "openai-gpt": ("recomputed", {}),
}


def tiny_config(family, **changes):
    kind = CONFIG_MAPPING[family]
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    return kind(**{k: v for k, v in sizes.items() if k in kind.__dataclass_fields__} | changes)


def random_model(family, **changes):
    return _built(AutoModelForCausalLM, tiny_config(family, **changes))


def random_multimodal(family, text, vision, **changes):
    config = CONFIG_MAPPING[family](text_config=text.to_dict(), vision_config=vision, **changes)
    return _built(AutoModelForImageTextToText, config)


def _built(auto, config):
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for weight in model.parameters():
        if weight.dim() == 1:  # norms start at one and biases at zero, which would hide a mix-up
            weight.data += torch.randn_like(weight) * 0.2
    return model.eval()


def prompts(*lengths):
    seeded = torch.Generator().manual_seed(0)
    return [torch.randint(1, 150, (length,), generator=seeded).tolist() for length in lengths]


def assert_matches(model, folder, lengths=(300, 5), tolerance=2e-3, **options):
    """A prompt of several chunks and a short one, in one batch."""
    texts, (engine, ready) = prompts(*lengths), start(folder, **options)
    answers = run(engine, *(job(i, prompt, 4, logprobs=0) for i, prompt in enumerate(texts)))
    for prompt, outputs in zip(texts, answers, strict=True):
        assert_follows(model, prompt, outputs, tolerance)
    return ready


def path_of(ready):
    notes = " ".join(ready.notes)
    if "a sequence at a time" in notes:
        return "recomputed" if "whole text again" in notes else "plain"
    return "hybrid" if "prefix cache" in notes else "paged" if "unfused" in notes else "fused"
