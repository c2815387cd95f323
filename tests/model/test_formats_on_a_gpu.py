"""Every format on a real GPU, and the EXL formats beside ExLlama itself. Skipped without one."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from colab_llm import serve
from colab_llm.kernels.device import kernels_at
from colab_llm.kernels.linear import Projection
from colab_llm.kernels.self_tests import agree, random_weight
from colab_llm.kernels.shapes import SILU, LinearShape, WeightFormat
from colab_llm.kernels.trellis import MULTIPLIERS
from colab_llm.model.checkpoint import Checkpoint
from colab_llm.model.quantization import reader_for
from tests.clients import assert_answers_eight_streams, assert_gives_expected
from tests.conftest import CHECKPOINTS, DEVICE
from tests.kernels.self_testing import run_self_tests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_the_tools_own_logprobs_from_graphs(name):
    with serve(CHECKPOINTS / name, port=0, cache_tokens=512, quiet=True) as server:
        assert server.state.status.path == "graphs", server.state.status.notes
        assert_gives_expected(server.url, server.api_key, CHECKPOINTS / name, tolerance=0.05)


def test_four_bits_on_load_answer_a_team_from_graphs(smol):
    with serve(smol, port=0, quantize="4bit", quiet=True) as server:
        assert server.state.status.path == "graphs", server.state.status.notes
        assert_answers_eight_streams(server.url, server.api_key)


@pytest.mark.parametrize(
    ("kind", "bits", "group"),
    [
        *(("asymmetric", bits, 128) for bits in (2, 3, 4, 8)),
        *[("symmetric", 0, 0), ("tagged", 4, 32), ("levels", 4, 64), ("e4m3", 8, 128)],
        *[("3inst", 3, 0), ("mcg", 6, 0), ("mul1", 4, 0), ("mul1", 2.5, 0)],
    ],
)
def test_each_decoder_at_the_shapes_of_a_7b(kind, bits, group):
    gate_up, down = (
        WeightFormat(kind, 37888, 3584, bits, group),
        WeightFormat(kind, 3584, 18944, bits, group),
    )
    for variant in (
        LinearShape((gate_up,), activation=SILU),
        LinearShape((down,), True, True, residual=True),
    ):
        for wide in (False, True):
            run_self_tests(kernels_at("eager", torch.float16), replace(variant, wide=wide), DEVICE)


def assert_multiplies_like(weight, theirs):
    """`theirs` is [K, N], padding included."""
    n, k = weight.shape
    layer = kernels_at("eager", torch.float16).linear([Projection(weight)])
    for tokens in (1, 200):
        x = torch.randn(tokens, k, device=DEVICE).half()
        assert agree(layer.project(x), x.float() @ theirs[:k, :n].float(), tolerance=0.005)


def test_exl2_beside_exllamav2():
    exllama, folder = pytest.importorskip("exllamav2"), CHECKPOINTS / "exl2"
    model, file = (
        exllama.ExLlamaV2(exllama.ExLlamaV2Config(str(folder))),
        folder / "output.safetensors",
    )
    model.load()
    for name in [key.removesuffix(".q_weight") for key in load_file(file) if "q_weight" in key]:
        theirs = model.modules_dict[name].get_weight_tensor_dq()
        weight = reader_for(folder).read(Checkpoint([file], DEVICE), name, *theirs.T.shape)
        assert_multiplies_like(weight, theirs)


@pytest.mark.parametrize(
    ("codebook", "bits"),
    [*((c, bits) for c in MULTIPLIERS for bits in (1, 3, 4, 8)), ("mul1", 2.5), ("mul1", 5)],
)
def test_exl3_beside_exllamav3(codebook, bits):
    exllama = pytest.importorskip("exllamav3.modules.quant.exl3")
    weight = random_weight(WeightFormat(codebook, 1536, 576, bits), DEVICE)
    tensors = {"suh": weight.input_scale, "svh": weight.output_scale}
    tensors["trellis"] = weight.rings.transpose(0, 1).contiguous().view(torch.int16)
    if codebook != "3inst":
        tensors[codebook] = torch.tensor(MULTIPLIERS[codebook]).int()
    theirs = exllama.LinearEXL3(None, 640, 1536, **tensors)
    assert_multiplies_like(weight, theirs.get_weight_tensor())
