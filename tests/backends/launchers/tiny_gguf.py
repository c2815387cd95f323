"""A GGUF model whose next token depends on the last one alone, by a table that the tests know."""

import itertools

import gguf
import numpy as np

CONTROL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|answer|>", "<|ponder|>"]
CONTROL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = ["▁", *(chr(code) for code in range(33, 127))]
WORDS = ["Hello", "▁wörld", "<think>", "</think>", "Hmm", "<tool_call>", "</tool_call>"]
VOCABULARY = CONTROL + BYTES + LETTERS + WORDS
ID = {token: number for number, token in enumerate(VOCABULARY)}
WIDTH, CONTEXT = 384, 512
GREETING = ["Hello", ",", "▁wörld", "!", "</s>"]
ANSWER = "Hello, wörld!"
_CHAINS = [
    [":", *GREETING],
    ["<|fim_middle|>", "▁wörld"],
    ["<|answer|>", "Hello"],
    ["<|ponder|>", "<think>", "Hmm", "</think>", "Hello"],
]
TEMPLATE = """\
{%- if tools %}<|turn|>tools {% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for message in messages %}
{%- if not loop.first and message.role == 'user' and messages[loop.index0 - 1].role == 'user' %}
{{- raise_exception('roles must alternate') }}{% endif -%}
{{ '<|answer|>' if message.role == 'assistant' else '<|turn|>' }}{{ message.content or '' }}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{
call.function.arguments | tojson }}}</tool_call>
{%- endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|ponder|>' if enable_thinking else '<|answer|>' }}{% endif %}"""


def _table():
    logits = np.random.default_rng(0).normal(size=(len(VOCABULARY),) * 2).astype(np.float32)
    logits[:, [ID[name] for name in ('"', "}", "</s>")]] += 5  # so that JSON soon ends
    logits[:, [ID[name] for name in ("▁", *BYTES, *CONTROL[:2])]] -= 5
    for chain in _CHAINS:
        for before, after in itertools.pairwise(chain):
            logits[ID[before], ID[after]] = 14
    return logits


LOGITS = _table()
LOGPROBS = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))  # [last token, next token]


def write(path, template=TEMPLATE, split=False):
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=6 if split else 0)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(32)
    writer.add_head_count(6)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-12)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(VOCABULARY)
    writer.add_token_scores([0.0] * len(VOCABULARY))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.UNKNOWN]
        + [kinds.CONTROL] * (len(CONTROL) - 1)
        + [kinds.BYTE] * len(BYTES)
        + [kinds.NORMAL] * len(LETTERS)
        + [kinds.USER_DEFINED if word.startswith("<") else kinds.NORMAL for word in WORDS]
    )
    if template:
        writer.add_chat_template(template)
    # The layer adds nothing, so the last norm sees a token's own one-hot row.
    embedding = np.eye(len(VOCABULARY), WIDTH)
    tensors = {"token_embd": embedding, "output": LOGITS.T @ embedding / WIDTH**0.5}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = np.ones(WIDTH)
    rows = {"attn_q": WIDTH, "attn_k": 64, "attn_v": 64, "attn_output": WIDTH}
    for name, count in (rows | {"ffn_gate": 32, "ffn_up": 32}).items():
        tensors[f"blk.0.{name}"] = np.zeros((count, WIDTH))
    tensors["blk.0.ffn_down"] = np.zeros((WIDTH, 32))
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(tensor, np.float32))
    return _finished(writer, path)


def _finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_projector(path):
    """A vision tower of Gemma 3's kind, which makes four tokens of any image."""
    writer, hidden = gguf.GGUFWriter(path, "clip"), 32
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"image_size": 32, "patch_size": 4, "embedding_length": hidden, "block_count": 1}
    sizes |= {"feed_forward_length": 64, "projection_dim": WIDTH, "attention.head_count": 2}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{name}", [0.5] * 3)
    shapes = {"v.patch_embd": (hidden, 3, 4, 4), "v.position_embd": (64, hidden)}
    shapes |= {f"v.blk.0.attn_{name}": (hidden, hidden) for name in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (64, hidden), "v.blk.0.ffn_down": (hidden, 64)}
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"), (hidden,))
    for name, shape in (shapes | {"mm.input_projection": (hidden, WIDTH)}).items():
        writer.add_tensor(f"{name}.weight", np.full(shape, 0.01, np.float32))
    return _finished(writer, path)
