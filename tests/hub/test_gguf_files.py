"""Which GGUF file is taken, and what its cache costs. The headers are the `gguf` package's."""

import pytest
from gguf import GGUFWriter

from colab_llm.backends.launchers.llama import SLOTS, share_cache
from colab_llm.hub import gguf

GB, MIB = 10**9, 2**20
T4 = int(15.5 * GB)


@pytest.mark.parametrize(
    "sidecar",
    ["eagle3-m-Q8_0", "m-dflash-Q8_0", "dspark-m-Q8_0", "MTP/mtp-m", "m-mmproj-Q8_0", "imatrix_m"],
)
def test_a_file_that_goes_beside_a_model_is_never_taken_for_it(sidecar):
    chosen = gguf.choose({f"{sidecar}.gguf": GB, "m-MXFP4.gguf": int(12.1 * GB)}, None, T4)
    assert chosen.files == ("m-MXFP4.gguf",) and chosen.fits(T4)


@pytest.mark.parametrize("name", ["m-MTP-Q4_K_M.gguf", "mtp-repo/m.gguf", "m-imatrix-Q4_0.gguf"])
def test_a_model_whose_name_only_resembles_one_is_taken(name):
    assert gguf.choose({name: GB, "imatrix.gguf": 1}, None, T4).files == (name,)


def test_any_file_can_be_asked_for_by_its_path():
    assert gguf.choose({"mtp-tuned.gguf": GB}, "mtp-tuned.gguf", T4).files == ("mtp-tuned.gguf",)


def header(folder, architecture, depth, **fields):
    writer = GGUFWriter(folder / "m.gguf", architecture)
    writer.add_block_count(depth)
    writer.add_context_length(131_072)
    writer.add_embedding_length(4096)
    writer.add_head_count(16)
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return gguf.read_header(folder / "m.gguf")


def test_gemma_4s_sliding_layers_cost_a_window_and_leave_a_long_context(tmp_path):
    sliding = [True] * 5 + [False]
    found = header(
        tmp_path,
        "gemma4",
        48,
        head_count_kv=[8 if each else 1 for each in sliding] * 8,
        key_length=512,
        value_length=512,
        key_length_swa=256,
        value_length_swa=256,
        sliding_window=1024,
        sliding_window_pattern=sliding * 8,
    )
    # Layers, heads, a key and a value, two bytes; and a window with one batch of 512.
    assert (found.token_bytes, found.slot_bytes) == (8 * 1024 * 2, 40 * 8 * 512 * 2 * 1536)
    slots = found.slots_in(7 * GB, SLOTS)
    slots, context = share_cache(found.tokens_in(7 * GB, slots), found.context, None, slots)
    assert context > 16_000 and slots * (found.slot_bytes + context * found.token_bytes) <= 7 * GB


@pytest.mark.parametrize(
    ("architecture", "full_layers"), [("gpt-oss", 12), ("gemma3", 4), ("phi3", 24)]
)
def test_a_window_with_no_pattern_follows_the_architecture(tmp_path, architecture, full_layers):
    found = header(tmp_path, architecture, 24, head_count_kv=8, key_length=64, sliding_window=128)
    layer = 8 * 128 * 2
    assert (found.token_bytes, found.slot_bytes) == (
        full_layers * layer,
        (24 - full_layers) * layer * 768,
    )


def test_layers_that_share_a_cache_or_have_a_state_cost_nothing_for_a_token(tmp_path):
    assert header(tmp_path, "gemma4", 4, shared_kv_layers=3).token_bytes == 4096 * 2 * 2
    hybrid = header(
        tmp_path, "qwen35", 4, full_attention_interval=4, ssm_inner_size=4096, ssm_state_size=128
    )
    assert (hybrid.token_bytes, hybrid.slot_bytes) == (4096 * 2 * 2, 3 * 2 * MIB)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mmproj-BF16", "mmproj-F16", "mmproj-F32", "gemma-3-4b-it-UD-IQ2_M"], "mmproj-F16"),
        (["mmproj-model-f16", "BF16/gemma-3-4b-it-BF16"], "mmproj-model-f16"),
        (
            ["gemma-3-4b-it.mmproj-Q8_0", "qwen-Q4_0", "mmproj-qwen-f16"],
            "gemma-3-4b-it.mmproj-Q8_0",
        ),
        (["qwen-Q4_0", "mmproj-F16"], None),
        ([], None),
    ],
)
def test_a_model_gets_its_own_projector(others, expected):
    sizes = {f"{name}.gguf": 1 for name in ("gemma-3-4b-it-Q4_K_M", *others)}
    projector = gguf.projector_for(sizes, gguf.choose(sizes, "Q4_K_M", 10))
    assert (projector and projector.name) == expected
