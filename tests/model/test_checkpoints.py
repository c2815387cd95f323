"""Checkpoints from the real tools give those tools' tokens, and broken ones a clear refusal."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from colab_llm.errors import ModelError
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.linear import Projection
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization import reader_for
from colab_llm.model.tree import empty_tree
from tests.conftest import CHECKPOINTS
from tests.local_engine import expected, job, run, start, tokens

FOLDERS = sorted(path.parent for path in CHECKPOINTS.glob("*/expected.json"))


def assert_gives_expected(folder, tolerance=0.001, **options):
    want = expected(folder)
    [outputs] = run(start(folder, **options)[0], job(0, want["prompt_ids"], logprobs=20))
    assert tokens(outputs) == want["greedy_ids"]
    for output, top5 in zip(outputs, want["top5"], strict=True):
        got = dict(output.score.best)
        assert {token: got[token] for token, _ in top5} == pytest.approx(dict(top5), abs=tolerance)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_tokens_and_logprobs_are_the_tools_own(folder):
    """Scales are held in float16, which rounds those of some formats. ExLlamaV2 rounds weights."""
    exact = folder.name.startswith(("gptq", "awq", "ct")) and "marlin" not in folder.name
    assert_gives_expected(folder, 0.001 if exact else 0.03)


@pytest.mark.once
@pytest.mark.parametrize("name", ["gptq-dynamic", "ct-w4a16-asym-actorder", "exl3-mul1"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("auto", 0.3)])
def test_sixteen_bits_give_the_same_tokens(name, dtype, tolerance):
    assert_gives_expected(CHECKPOINTS / name, tolerance, dtype=dtype)


def bytes_held(thing, seen):
    """In all the tensors that can be reached from it, with what their views keep alive."""
    if torch.is_tensor(thing):
        storage = thing.untyped_storage()
        return 0 if storage.data_ptr() in seen else seen.add(storage.data_ptr()) or storage.nbytes()
    inner = thing.values() if isinstance(thing, dict) else getattr(thing, "__dict__", {}).values()
    return sum(
        bytes_held(each, seen) for each in (thing if isinstance(thing, list | tuple) else inner)
    )


@pytest.mark.once
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("matmul", ["tensor cores", "cpu", "plain"])
def test_weights_stay_within_a_quarter_of_their_size_on_disk(folder, matmul):
    if matmul == "tensor cores":
        pytest.importorskip("triton")
    kernels = kernels_at(
        {"tensor cores": "eager", "cpu": "numba", "plain": "torch"}[matmul], torch.float16
    )
    [file] = folder.glob("*.safetensors")
    checkpoint, reader = Checkpoint([file], torch.device("cpu")), reader_for(folder)
    stored, held, on_disk, short_groups = load_file(file), 0, 0, False
    for name, module in empty_tree(AutoConfig.from_pretrained(folder)).named_modules():
        if reader.holds(checkpoint, name):
            weight = reader.read(checkpoint, name, *module.weight.shape)
            layer = kernels.linear([Projection(weight)])
            short_groups |= getattr(weight, "group", 32) < 32
            held += bytes_held(layer, set())
            on_disk += sum(t.nbytes for key, t in stored.items() if key.startswith(f"{name}."))
    # A CPU pads groups to 32 inputs, and two of these checkpoints have some of 16.
    assert 0.65 < held / on_disk < (1.25 if matmul != "cpu" or not short_groups else 2.1)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, quantization=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config["quantization_config"].update(quantization)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def without(ending):
    return lambda tensors: {name: t for name, t in tensors.items() if not name.endswith(ending)}


def with_norms_as_integers(tensors):
    return {name: t.int() if "norm" in name else t for name, t in tensors.items()}


@pytest.mark.parametrize(
    "name", ["4bit-g128-sym", "4bit-g32-actorder-asym", "2bit", "3bit", "v1-zero-wrap", "v2"]
)
def test_gptq_with_the_wrong_label_is_still_right(tmp_path, name):
    folder = shutil.copytree(CHECKPOINTS / f"gptq-{name}", tmp_path / "model")
    label = "gptq" if name == "v2" else "gptq_v2"
    edit_config(folder, {"checkpoint_format": label, "format": label})
    assert_gives_expected(folder)


def unlabelled(name, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize("name", ["exl2", "gptq-2023-layout", "gptq-3bit", "gptq-v2"])
def test_uploads_of_2023_may_have_no_quantization_config(tmp_path, name):
    assert_gives_expected(unlabelled(name, tmp_path), 0.03)


def test_awq_without_its_config_is_not_taken_for_gptq(tmp_path):
    with pytest.raises(ModelError, match="no config says how"):
        start(unlabelled("awq-gemm-qwen3", tmp_path))


def test_g_idx_may_be_absent(copy):
    edit_weights(copy, without("g_idx"))
    assert_gives_expected(copy)


def test_a_config_edited_by_hand_on_windows_reads_the_same(copy):
    text = (copy / "config.json").read_text().replace('"gptq"', '"GPTQ"')
    text = text.replace('"bits": 4', '"bits": "4"')
    (copy / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert_gives_expected(copy)


def test_model_type_fills_in_for_the_config(copy):
    edit_config(copy, model_type=None)
    with pytest.raises(ModelError, match="--model-type"):
        start(copy)
    assert_gives_expected(copy, model_type="Llama")


def test_shards_are_joined_and_a_missing_one_is_named(copy):
    tensors = list(load_file(copy / "model.safetensors").items())
    for shard in (1, 2):
        save_file(dict(tensors[shard - 1 :: 2]), copy / f"model-0000{shard}-of-00002.safetensors")
    (copy / "model.safetensors").unlink()
    assert_gives_expected(copy)
    (copy / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match="1 of the 2 shards"):
        start(copy)


def test_several_variants_need_a_basename(copy):
    (copy / "model.safetensors").rename(copy / "4bit.act-order.safetensors")
    (copy / "8bit.safetensors").write_bytes(b"not this one")
    with pytest.raises(ModelError, match=r"--model-basename one of: 4bit\.act-order, 8bit"):
        start(copy)
    assert_gives_expected(copy, model_basename="4bit.act-order")


def test_pickles_are_read_only_when_asked_and_never_run(copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "model.pt")
    (copy / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="--safetensor false"):
        start(copy)
    assert_gives_expected(copy, safetensor=False)

    class Payload:
        def __reduce__(self):
            return open, (str(copy / "ran"), "w")

    torch.save({"weight": Payload()}, copy / "model.pt")
    with pytest.raises(ModelError, match="more than tensors"):
        start(copy, safetensor=False)
    assert not (copy / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit_config(f, intermediate_size=512), "gate_proj.qweight is .* config.json"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lack model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=1), "hold model.layers.1"),
        (lambda f: edit_config(f, num_hidden_layers=0), "bad value .*num_hidden_layers"),
        (lambda f: edit_config(f, num_hidden_layers=10**6), "bad value .*num_hidden_layers"),
        (lambda f: edit_config(f, sliding_window=-1), "bad value .*sliding_window"),
        (lambda f: edit_config(f, rope_parameters={"rope_theta": 0}), "rope_theta is 0"),
        (lambda f: edit_config(f, text_config={"vocab_size": 9}), "llama model has no text_config"),
        (lambda f: os.truncate(f / "model.safetensors", 0), "model.safetensors .* is empty"),
        (lambda f: (f / "added_tokens.json").symlink_to("../blobs/0"), "link .* `cp -rL`"),
        (lambda f: edit_config(f, text_config="llama"), "text_config .* no object"),
        (lambda f: edit_weights(f, with_norms_as_integers), "norm.weight .* torch.int32"),
        (lambda f: edit_config(f, hidden_size="wide"), "bad value .*hidden_size"),
        (lambda f: edit_config(f, hidden_act="SILU"), "bad value .*SILU"),
        (lambda f: edit_weights(f, without("1.mlp.up_proj.scales")), "lack .*up_proj.scales"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not JSON"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").rename(f / "model.gguf"), "GGUF"),
        (lambda f: (f / "model.safetensors").unlink(), "no weights"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "LFS pointer"),
        (lambda f: os.truncate(f / "model.safetensors", 9000), "model.safetensors is cut short"),
        (lambda f: (f / "model.safetensors").write_text("<!DOCTYPE html>"), "a web page"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused_by_its_cause(copy, spoil, message):
    spoil(copy)
    with pytest.raises(ModelError, match=message):
        start(copy)


def test_gptq_loads_each_tensor_once_though_it_checks_the_label(monkeypatch):
    loaded, load = [], Checkpoint.tensor

    def counted(checkpoint, name, *more):
        loaded.append(name)
        return load(checkpoint, name, *more)

    monkeypatch.setattr(Checkpoint, "tensor", counted)
    folder = CHECKPOINTS / "gptq-4bit-g32-actorder-asym"
    checkpoint = Checkpoint(list(folder.glob("*.safetensors")), torch.device("cpu"))
    reader = reader_for(folder)
    for name in [name for name in checkpoint.names if name.endswith(".qweight")]:
        words, outputs = checkpoint.shape(name)
        reader.read(checkpoint, name.removesuffix(".qweight"), outputs, 8 * words)
    assert loaded and len(loaded) == len(set(loaded))
