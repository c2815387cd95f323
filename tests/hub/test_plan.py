"""Plans for repos of real models' shapes, of which the stand-in Hub has only the headers."""

import math
import re
from dataclasses import replace

import pytest
import torch

from colab_llm.cli.plan import describe_plan
from colab_llm.errors import ModelError
from colab_llm.hub.gpus import GPUS, gpu_named
from colab_llm.hub.plan import plan_model
from colab_llm.kernels.device import Device
from colab_llm.settings import Settings
from tests.hub.model_shapes import (
    LLAMA2_13B,
    LLAMA_8B,
    MISTRAL_7B,
    QWEN2_7B,
    QWEN3_8B,
    QWEN3_32B,
    QWEN35_9B,
    folder_of,
    repo,
    shaped,
    shapes_of,
)
from tests.hub.stand_in_hub import Claimed, in_place_of_the_hub


@pytest.fixture
def hub(tmp_path):
    with in_place_of_the_hub(tmp_path) as hub:
        yield hub
        assert "model.safetensors" not in dict(hub.downloads)


def plan(gpu="T4", **options):
    return plan_model(Settings.parse(repo_id="team/model", **options), GPUS[gpu], torch.float16)


def printed(gpu="T4", **options):
    return describe_plan(Settings.parse(repo_id="team/model", **options), gpu)


@pytest.mark.parametrize(
    ("config", "method", "gigabytes", "context"),
    [
        (QWEN3_8B, "awq", 6.1, 40960),
        (QWEN2_7B, "gptq", 5.6, 32768),
        (MISTRAL_7B, "gptq", 4.2, 32768),
    ],
)
def test_the_usual_models_fit_a_t4_with_their_whole_context(
    hub, config, method, gigabytes, context
):
    hub.files = repo(config, method)
    text = printed()
    assert text.startswith("team/model fits the T4")
    for row in (
        f"Weights +{gigabytes} GB",
        f"Disk +{gigabytes} GB",
        f"Context +{context:,} tokens",
    ):
        assert re.search(f"^  {row}$", text, re.MULTILINE), text


def test_a_long_context_is_cut_to_what_fits(hub):
    hub.files = repo(LLAMA_8B, "gptq")
    got, token = plan(), 2 * 32 * 8 * 128 * 2  # keys and values, layers, heads, their size, bytes
    assert got.fit.context == got.fit.room // (16 * token) * 16
    assert 7.5e9 < got.fit.room < 15.6e9 - 5.7e9
    assert f"{got.fit.context:,} tokens of the model's 131,072" in got.notes[-1]
    assert 1.8 < plan(kv_cache="8bit").fit.context / got.fit.context <= 2
    assert plan("A100").fit.context == 131072 and plan(cache_tokens=1024).fit.context == 1024
    with pytest.raises(ModelError, match=rf"--max-seq-len {got.fit.context}; or --kv-cache 8bit"):
        plan(max_seq_len=100_000)


def test_towers_that_are_not_loaded_take_disk_but_no_memory(hub):
    whole = {"model_type": "qwen3_5", "text_config": QWEN35_9B}
    unused = {"model.visual.blocks.0.mlp.weight": [50000, 10000], "mtp.fc.weight": [50000, 10000]}
    hub.files = repo(QWEN35_9B, "gptq", whole=whole)
    hub.other_branches["towers"] = repo(QWEN35_9B, "gptq", more=unused, whole=whole)
    alone, seeing = plan(), plan(revision="towers", speculate=False)
    assert seeing.fit.weights == alone.fit.weights
    assert seeing.source.sizes["model.safetensors"] > alone.fit.weights + 2e9
    # Only every fourth layer keeps keys.
    assert seeing.fit.cache_bytes(1024) == 1024 * 2 * 8 * 4 * 256 * 2
    drafting = plan(revision="towers").fit  # whose multi-token head is one more such layer
    assert drafting.beside == 1e9 and drafting.cache_bytes(1024) == 1024 * 2 * 9 * 4 * 256 * 2


def test_a_plain_model_is_packed_only_if_it_would_not_fit(hub):
    hub.files = repo(QWEN3_8B)
    packed = plan()
    assert packed.quantize and "(16.4 GB), so it is packed to 4 bits" in packed.notes[0]
    assert 5.2e9 < packed.fit.weights < 5.8e9
    assert not plan("L4").quantize and len(plan("L4").notes) == 1
    assert plan("L4", quantize="4bit").quantize
    with pytest.raises(ModelError, match=r"16\.4 GB.*What would fit: --quantize 4bit; or both"):
        plan(quantize="none")
    assert "16.4 GB" in printed("2xT4", engine="vllm")
    with pytest.raises(ModelError, match="too large"):
        printed("T4", engine="vllm")


def test_a_quantized_model_is_not_packed_again(hub):
    hub.files = repo(MISTRAL_7B, "gptq")
    with pytest.raises(ModelError, match=r"quantized already.*Drop --quantize"):
        plan(quantize="4bit")


def test_a_model_too_large_is_told_what_would_fit(hub):
    hub.files = repo(QWEN3_32B, "awq")
    advice = r"both of Kaggle's T4s, with --engine vllm; or a GPU such as the L4; or .* 2\d billion"
    with pytest.raises(ModelError, match=rf"too large for the T4.* 19\.3 GB.*fit: {advice}"):
        plan()
    assert "fits the 2 x T4" in printed("t4 x2", engine="vllm")


def test_a_branch_that_would_fit_is_named(hub):
    hub.files = repo(LLAMA2_13B, "gptq", 4)
    hub.other_branches["gptq-8bit"] = repo(LLAMA2_13B, "gptq", 8)
    assert plan().source.revision == "main"
    with pytest.raises(ModelError, match="--revision main"):
        plan(revision="gptq-8bit")


def test_where_main_has_no_weights_the_best_branch_that_fits_is_taken(hub):
    hub.other_branches = {
        f"{bits}bpw": repo(QWEN3_32B, "exl2", bits) for bits in (2.25, 8.0, 2.5, 4.0)
    }
    hub.other_branches |= {"notes": {"README.md": b""}, "odd": repo(QWEN3_32B, "aqlm", 9)}
    hub.files = dict.fromkeys(["measurement.json", "config.json"], b"{}")
    assert re.search(r"8\.0bpw \(34\.9 GB\), 4\.0bpw.* fits is 2\.25bpw", plan().notes[0])
    assert plan(max_seq_len=2048).source.revision == "2.5bpw"
    assert plan("L4", revision="main").source.revision == "4.0bpw"
    assert printed("H100").startswith("team/model at 8.0bpw fits")
    assert sum(name == "tokenizer.json" for name, _ in hub.downloads) == 3
    with pytest.raises(ModelError, match=r"too large.*2\.25bpw.*fit: a GPU such as the T4"):
        printed("8GB")
    with pytest.raises(ModelError, match=r"too large.*fit: a GPU"):  # vLLM reads no EXL2
        plan(revision="4.0bpw", max_seq_len=32768)


def test_a_draft_model_takes_its_weights_and_its_cache_from_the_context(hub, tmp_path):
    hub.files = repo(LLAMA_8B, "gptq")
    draft = folder_of(repo(shaped("llama", 2048, 8192, 16, 32, 8, 128256)), tmp_path / "1b")
    alone, both = plan().fit, plan(draft_model=draft).fit
    assert alone.room - both.room == pytest.approx(0.9 * 3.0e9, rel=0.01)
    assert both.context == both.room // (16 * 2 * 2 * 8 * (32 * 128 + 16 * 64)) * 16
    assert re.search(r"Draft model +3\.0 GB\n(.*\n)+  Disk +8\.7 GB", printed(draft_model=draft))
    with pytest.raises(ModelError, match=r"beside it 3\.0 GB.*would fit: no --draft-model"):
        plan(draft_model=draft, max_seq_len=alone.context)
    with pytest.raises(ModelError, match=r"^--draft-model: team/other was not found"):
        plan(draft_model="team/other")


def test_an_embedding_model_takes_ram_and_none_of_the_gpu(hub, tmp_path):
    hub.files = repo(MISTRAL_7B, "gptq")
    small = shaped("qwen3", 1024, 3072, 28, 16, 8, 151669, 32768, 128)
    folder = folder_of(repo(small | {"tie_word_embeddings": True}), tmp_path / "596m")
    alone, both = plan().fit, plan(embedding_model=folder).fit
    assert both.room == alone.room
    assert re.search(r"Embedding model +2\.9 GB of RAM", printed(embedding_model=folder))
    on_a_cpu = replace(both, device=Device.select("cpu"), free=7 * 10**9)
    assert next(on_a_cpu.remedies(False, False)) == "no --embedding-model" and not on_a_cpu.holds()


def test_pickles_are_judged_by_their_size(hub):
    hub.files = repo(MISTRAL_7B | {"dtype": "float32"})
    hub.files["pytorch_model.bin"] = Claimed(b"", 2 * hub.files.pop("model.safetensors").size)
    assert plan("L4", safetensor=False).fit.weights == pytest.approx(14.48e9, rel=0.01)


def test_a_gguf_repo_is_listed_with_the_file_that_would_be_served(hub):
    sizes = {"Q4_K_M": 7.9, "Q5_K_M": 9.2, "Q8_0": 13.8}
    hub.files = {f"13b.{name}.gguf": Claimed(b"", int(size * 1e9)) for name, size in sizes.items()}
    assert "13.8 GB  too large  13b.Q8_0.gguf\nA start takes 13b.Q5_K_M.gguf" in printed()
    assert "on the CPU" in printed(model_file="Q8_0")


def test_real_weights_take_what_transformers_counts(smol):
    got = plan_model(Settings.parse(repo_id=smol), Device.select("cpu"), torch.float32)
    assert got.fit.weights == 4 * sum(map(math.prod, shapes_of(got.config.to_dict()).values()))


@pytest.mark.parametrize(
    ("typed", "name", "count"),
    [
        (" tesla t4 ", "T4", 1),
        ("T4 GPU", "T4", 1),
        ("2xT4", "T4", 2),
        ("NVIDIA A100 80GB", "A100-80GB", 1),
        ("24 GiB", "24 GB GPU", 1),
    ],
)
def test_a_gpu_as_people_type_it(typed, name, count):
    gpu, many = gpu_named(typed)
    assert (gpu.name, many) == (name, count)
