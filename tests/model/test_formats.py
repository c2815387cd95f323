"""The readers on their own: other shapes, what they refuse, and 4 bits on load."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from colab_llm.errors import ModelError
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.triton.tiles import pack_tiles
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization import reader_for
from colab_llm.model.quantization.quantize import quantize
from colab_llm.model.quantization.reader import unpack
from tests import gptq_writer
from tests.conftest import CHECKPOINTS

pytestmark = pytest.mark.once
QUERY = "model.layers.0.self_attn.q_proj"  # 128 by 128


def dense(weight):
    layer = EXACT.linear([Projection(weight)])
    return layer(torch.eye(weight.shape[1])).T


def reader_of(folder, **config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return reader_for(folder)


def read(reader, folder, tensors, n=128, k=128):
    file = folder / "shard.safetensors"
    save_file({f"m.{name}": tensor.contiguous() for name, tensor in tensors.items()}, file)
    return reader.read(Checkpoint([file], torch.device("cpu")), "m", n, k)


def query_of(name):
    """A fixture's reader, and the tensors of one module by their own names."""
    [file] = (CHECKPOINTS / name).glob("*.safetensors")
    tensors = load_file(file).items()
    own = {key.removeprefix(f"{QUERY}."): t for key, t in tensors if key.startswith(QUERY)}
    return reader_for(CHECKPOINTS / name), own


@given(st.integers(1, 8), st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_a_bit_stream_unpacks(bits, values):
    values = [value % (1 << bits) for value in values]
    number = sum(value << bits * place for place, value in enumerate(values))
    stream = torch.tensor(list(number.to_bytes(-(-len(values) * bits // 32) * 4, "little")))
    assert unpack(stream.byte().view(torch.int32), bits, len(values)).tolist() == values


@pytest.mark.parametrize("k", [576, 3584])
@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_at_real_sizes_with_a_short_last_group(tmp_path, k, act_order):
    tensors, want = gptq_writer.quantize(torch.randn(24, k), 128, act_order)
    if not act_order:
        del tensors["g_idx"]
    reader = reader_of(tmp_path, quant_method="gptq", bits=4, group_size=128)
    weight = read(reader, tmp_path, tensors, 24, k)
    assert weight.group == 128
    torch.testing.assert_close(dense(weight), want)


def test_a_g_idx_of_zeros_stands_for_groups_in_order_as_in_exllama(tmp_path):
    tensors, want = gptq_writer.quantize(torch.randn(128, 128), 32, shuffle=False)
    tensors["g_idx"].zero_()
    reader = reader_of(tmp_path, quant_method="gptq", bits=4, group_size=32)
    torch.testing.assert_close(dense(read(reader, tmp_path, tensors)), want)


def off_centre(steps):
    return gptq_writer.quantize(torch.randn(256, 512) + steps * 0.275, 32, shuffle=False)


def random_codes(lowest_zero):
    zero, scale = lowest_zero + torch.randint(4, (16, 256)), torch.rand(16, 256).half() + 0.5
    codes = torch.randint(16, (256, 512))
    tensors = {"qweight": gptq_writer.pack(codes).T, "qzeros": gptq_writer.pack(zero - 1)}
    weight = (codes.view(256, 16, 32) - zero.T[..., None]) * scale.T[..., None].float()
    return tensors | {"scales": scale}, weight.flatten(1)


@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("make", "how"), [(off_centre, 1), (off_centre, -1), (random_codes, 5), (random_codes, 7)]
)
def test_a_right_label_stands_though_codes_lie_a_step_off_the_zeros(tmp_path, label, make, how):
    tensors, want = make(how)
    if label == "gptq_v2":
        tensors["qzeros"] += 0x11111111
    reader = reader_of(tmp_path, quant_method="gptq", bits=4, checkpoint_format=label)
    torch.testing.assert_close(dense(read(reader, tmp_path, tensors, 256, 512)), want)


def test_two_bit_zero_points_stand_though_the_config_says_symmetric(tmp_path):
    reader, tensors = query_of("gptq-2bit")
    want = dense(read(reader, tmp_path, tensors))
    reader = reader_of(tmp_path, quant_method="gptq", sym=True, checkpoint_format="gptq_v2")
    tensors["qzeros"] += 0x55555555
    assert torch.equal(dense(read(reader, tmp_path, tensors)), want)


def test_a_huge_tensor_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("colab_llm.model.checkpoint.PIECE", 100)
    tensors = {"a": torch.randn(3), "b": torch.randn(37, 9).bfloat16(), "c": torch.randn(201)}
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = Checkpoint([tmp_path / "model.safetensors"], torch.device("cpu"))
    for name, tensor in tensors.items():
        assert torch.equal(checkpoint.tensor(name, tensor.shape), tensor)


def test_exl3_is_cut_to_the_configs_size(tmp_path):
    reader, tensors = query_of("exl3-mcg")
    whole, cut = (dense(read(reader, tmp_path, tensors, *size)) for size in [(128, 128), (70, 96)])
    torch.testing.assert_close(cut, whole[:70, :96])


def test_early_exl3_has_signs_for_scales(tmp_path):
    reader, tensors = query_of("exl3-3inst")
    signs, words = torch.ones(8, 16).half(), torch.full((8,), 0b101, dtype=torch.int16)
    signs[:, [0, 2]] = -1
    early = {"trellis": tensors["trellis"], "su": words, "sv": words.clone()}
    later = {"trellis": tensors["trellis"], "suh": signs.flatten(), "svh": signs.flatten().clone()}
    assert torch.equal(dense(read(reader, tmp_path, early)), dense(read(reader, tmp_path, later)))


def test_bitsandbytes_blocks_run_on_into_the_next_row(tmp_path):
    reader, tensors = query_of("bnb-fp4")
    want = dense(read(reader, tmp_path, tensors)).reshape(512, 32)
    state = json.dumps({"shape": [512, 32], "blocksize": 64}).encode()
    tensors["weight.quant_state.bitsandbytes__fp4"] = torch.tensor(list(state)).byte()
    assert torch.equal(dense(read(reader, tmp_path, tensors, 512, 32)), want)


FORMATS = [
    *("gptq-3bit", "gptq-marlin", "awq-gemm-qwen3", "awq-gemv", "ct-w4a16-asym-actorder"),
    *("ct-fp8", "fp8-block", "bnb-nf4", "bnb-int8", "exl2", "exl3-mul1"),
]
OPTIONAL = {"weight_format", "B"}  # or the format's only sign


@pytest.mark.parametrize("name", FORMATS)
def test_a_missing_or_misshapen_tensor_is_refused_with_its_file(tmp_path, name):
    reader, tensors = query_of(name)
    n = 256 if "qwen3" in name else 128
    read(reader, tmp_path, tensors, n)
    spoilt = [{k: t for k, t in tensors.items() if k != key} for key in tensors.keys() - OPTIONAL]
    spoilt += [tensors | {key: t[: len(t) // 2]} for key, t in tensors.items() if t.dim()]
    for each, *size in [
        *((each, n, 128) for each in spoilt),
        (tensors, n, 384),
        (tensors, 384, 128),
    ]:
        with pytest.raises(ModelError, match=r"m\.\S+.* in \S+shard\.safetensors"):
            read(reader, tmp_path, each, *size)


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("gptq-3bit", "g_idx", "groups that have scales"),
        ("exl2", "q_invperm", "no permutation"),
        ("exl2", "q_groups", "no table"),
        ("exl3-mul1", "mul1", "the multiplier 0x63"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", "not bitsandbytes' JSON"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(tmp_path, name, key, message):
    reader, tensors = query_of(name)
    with pytest.raises(ModelError, match=message):
        read(reader, tmp_path, tensors | {key: torch.full_like(tensors[key], 99)})


def compressed(layout="pack-quantized", weights=(), **more):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", **dict(weights)}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "HQQ"}, "with hqq"),
        ({"quant_method": "vptq"}, "with vptq"),
        ({"quant_algo": "FP8"}, "with modelopt"),
        ({"group_size": 64, "bits": 4}, "does not name"),
        ({"quant_method": "gptq", "bits": 5}, "5-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 6}}}, "6-bit GPTQ"),
        ({"quant_method": "gptq", "checkpoint_format": "bitblas"}, "bitblas layout"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "packed in int16"),
        ({"quant_method": "gptq", "dynamic": "all"}, "malformed"),
        ({"quant_method": "awq", "version": "GEMV_fast"}, "gemv_fast layout"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized layout"),
        (compressed("mixed-precision", {"type": "float"}), "float4 weights"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_the_rest_is_refused_by_name_from_the_config_alone(tmp_path, config, named):
    with pytest.raises(ModelError, match=named):
        reader_of(tmp_path, **config)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("awq-gemm-qwen3", {"quant_method": "awq", "bits": 4.0, "group_size": 128.0}),
        ("fp8-block", {"quant_method": "fp8", "fmt": "float8_e4m3fn"}),
    ],
)
def test_other_spellings_in_a_config_read_the_same(tmp_path, name, config):
    (reader, tensors), n = query_of(name), 256 if "qwen3" in name else 128
    want = dense(read(reader, tmp_path, tensors, n))
    assert torch.equal(dense(read(reader_of(tmp_path, **config), tmp_path, tensors, n)), want)


def test_modelopt_is_refused_by_its_own_config_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ModelError, match="with modelopt"):
        reader_for(tmp_path)


def test_exl3_is_refused_where_exllama_rescales_the_experts(tmp_path):
    config = {"text_config": {"model_type": "mistral4"}, "model_type": "mistral3"}
    config["quantization_config"] = {"quant_method": "exl3"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="rescaled experts for mistral4"):
        reader_for(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_plain_weight_keeps_its_precision_on_a_cpu(dtype):
    weight = (torch.randn(70, 50) * 0.02).to(dtype)
    torch.testing.assert_close(dense(weight), weight.float(), atol=2**-24, rtol=0)


def test_four_bits_on_load_beat_rounding_in_four_and_a_half_bits():
    weight = torch.randn(1024, 576, generator=torch.Generator().manual_seed(0)) * 0.02
    packed = quantize(weight.bfloat16())
    rounded = gptq_writer.quantize(weight, 32, shuffle=False)[1]
    assert (dense(packed) - weight).square().sum() < 0.95 * (rounded - weight).square().sum()
    tiles = pack_tiles(packed)
    assert 8 * (tiles.words.nbytes + tiles.groups.nbytes) == 4.5 * weight.numel()


def test_four_bits_on_load_take_zeros_constants_and_extremes():
    weight = torch.tensor([0, 1e-9, 0.5, -3, 6e4])[:, None].expand(-1, 32)
    torch.testing.assert_close(dense(quantize(weight)), weight, atol=1e-6, rtol=0.02)
    odd = torch.randn(4, 40)
    assert quantize(odd) is odd
