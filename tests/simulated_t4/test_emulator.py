"""The emulator's guards, its instructions against plain Python, and usual Triton against torch."""

import random

import numpy as np
import pytest
import torch

from tests.conftest import DEVICE
from tests.simulated_t4.ptx.instructions import TYPES, meaning
from tests.simulated_t4.ptx.memory import KernelFault

triton = pytest.importorskip("triton")
tl, libdevice = triton.language, pytest.importorskip("triton.language.extra.libdevice")
pytestmark = [pytest.mark.once, pytest.mark.kernels]
LOAD = "ld.global.b32 $0, [$1];"


@triton.jit(do_not_specialize=["shift"])
def _assembly(X, Y, shift, TEXT: tl.constexpr):
    i = tl.arange(0, 32)
    at = X.to(tl.int64) + 4 * i + shift
    tl.store(Y + i, tl.inline_asm_elementwise(TEXT, "=r,l", [at], tl.int32, False, 1))


def run(text, shift=0, x=None):
    """`text` gets the address of x's element for each lane."""
    x = torch.arange(32, device=DEVICE).int() if x is None else x
    y = torch.zeros(32, dtype=torch.int32, device=DEVICE)
    _assembly[(1,)](x, y, shift, text, num_warps=1)
    return y.tolist()


@pytest.mark.parametrize(
    ("shift", "said"), [(4, "4 bytes at 128 of X's 128"), (-4, "at -4"), (2, "misaligned")]
)
def test_a_stray_access_is_a_fault_that_names_its_line(t4, shift, said):
    assert run(LOAD) == list(range(32))
    with pytest.raises(KernelFault, match=rf"{said}.*test_emulator.py:\d+"):
        run(LOAD, shift)


def test_the_gaps_of_a_strided_view_are_out_of_bounds(t4):
    with pytest.raises(KernelFault, match="between the rows"):
        run(LOAD, x=torch.zeros(8, 8, device=DEVICE).int()[:, :4])


def test_an_unknown_instruction_is_named(t4):
    with pytest.raises(NotImplementedError, match=r"bfind\.u64"):
        run("bfind.u64 $0, $1;")


def test_a_barrier_that_only_some_threads_reach_is_a_fault(t4):
    with pytest.raises(KernelFault, match="only some of the threads"):
        run("{ .reg .pred p; ld.global.b32 $0, [$1]; setp.lt.s32 p, $0, 5; @p bar.sync 0; }")


def test_lanes_leave_a_loop_at_different_times(gpu):
    loop = """{ .reg .pred p; .reg .b32 n; ld.global.b32 n, [$1]; mov.b32 $0, 0;
    AGAIN: add.s32 $0, $0, n; sub.s32 n, n, 1; setp.gt.s32 p, n, 0; @p bra AGAIN; }"""
    assert run(loop) == [n * (n + 1) // 2 for n in range(32)]


@triton.jit
def _apply(X, Y, FUNCTION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(Y + at, FUNCTION(tl.load(X + at)))


@triton.jit
def _approximate(x):
    return tl.log(1 + tl.exp(x)) + tl.sqrt(tl.abs(x)) + tl.floor(x) + tl.log2(x * x) + tl.sigmoid(x)


@triton.jit
def _library(x):
    return libdevice.tanh(x) + tl.erf(x) + libdevice.log1p(libdevice.exp(x)) + libdevice.rint(x)


@triton.jit
def _routing(x):
    return tl.cumsum(x, 1) + tl.argmax(x, 1)[:, None] + tl.sort(x, 1) + tl.min(x, 0)[None, :]


@triton.jit
def _integers(x):
    a, b = (x * 1000).to(tl.int32), (x * x).to(tl.int32) + 1
    return a // b + a % b + (a.to(tl.int64) // b).to(tl.int32)


@triton.jit
def _product(x):
    half = x.to(tl.float16)
    return tl.dot(half, tl.trans(half)) + x.to(tl.bfloat16).to(tl.float32) + tl.trans(-half)


def integers(x):
    a, b = (x * 1000).int(), (x * x).int() + 1
    return (2 * a.div(b, rounding_mode="trunc") + a.fmod(b)).float()


def product(x):
    half = x.half().float()
    return half @ half.T + x.bfloat16() - half.T


USUAL = {
    _approximate: lambda x: (
        x.exp().log1p() + x.abs().sqrt() + x.floor() + (x * x).log2() + x.sigmoid()
    ),
    _library: lambda x: x.tanh() + x.erf() + x.exp().log1p() + x.round(),
    _routing: lambda x: x.cumsum(1) + x.argmax(1)[:, None] + x.sort(1).values + x.amin(0),
    _integers: integers,
    _product: product,
}


@pytest.mark.parametrize("function", USUAL, ids=lambda function: function.__name__)
def test_usual_triton_gives_what_torch_does(gpu, function):
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) * 3
    y = torch.empty(32, 32, device=gpu)
    _apply[(1,)](x.to(gpu), y, function)
    torch.testing.assert_close(y.cpu(), USUAL[function](x), atol=1e-3, rtol=1e-5)


@triton.jit
def _count(operands):
    IDS, COUNTS, RANKS = operands
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(RANKS + at, tl.atomic_add(COUNTS + tl.load(IDS + at), 1))


def test_atomics_give_each_thread_a_rank_of_its_own(gpu):
    ids = torch.arange(256, device=gpu) % 4
    counts, ranks = ids.new_zeros(4).int(), torch.empty_like(ids)
    _count[(2,)]((ids, counts, ranks))
    assert counts.tolist() == [64] * 4 and sorted(ranks[::4].tolist()) == list(range(64))


def signed(a):
    return a - (a >> 31 << 32)


def permute(a, b, c):
    picked = [((b << 32 | a) >> (c >> 4 * i & 7) * 8 & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((255 * (x >> 7) if sign else x) << 8 * i for i, (x, sign) in enumerate(picked))


def extract(a, start, length, is_signed):
    start, length = start & 255, length & 255
    sign = a >> min(start + length - 1, 31) & 1 if is_signed and length else 0
    bits = (a >> start + i & 1 if i < length and start + i < 32 else sign for i in range(32))
    return sum(bit << i for i, bit in enumerate(bits))


def insert(a, b, start, length):
    field = (1 << (length & 255)) - 1 << (start & 255)
    return b & ~field | a << (start & 255) & field


@pytest.mark.parametrize(
    ("opcode", "count", "plain"),
    [
        ("prmt.b32", 3, permute),
        ("bfe.u32", 3, lambda *x: extract(*x, False)),
        ("bfe.s32", 3, lambda *x: extract(*x, True)),
        ("bfi.b32", 4, insert),
        ("popc.b32", 1, int.bit_count),
        ("clz.b32", 1, lambda a: 32 - a.bit_length()),
        ("shl.b32", 2, lambda a, b: a << min(b, 32)),
        ("shr.u32", 2, lambda a, b: a >> min(b, 32)),
        ("shr.s32", 2, lambda a, b: signed(a) >> min(b, 32)),
        ("shf.l.wrap.b32", 3, lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.wrap.b32", 3, lambda a, b, c: (b << 32 | a) >> c % 32),
        ("mul.hi.s32", 2, lambda a, b: signed(a) * signed(b) >> 32),
        ("mul.wide.s32", 2, lambda a, b: signed(a) * signed(b)),
        ("mad.lo.s32", 3, lambda a, b, c: a * b + c),
        ("min.s32", 2, lambda a, b: min(signed(a), signed(b))),
        ("cvt.s64.s32", 1, signed),
    ],
)
def test_integer_instructions_follow_the_isa(opcode, count, plain):
    seeded = random.Random(0)
    rows = [[seeded.getrandbits(seeded.choice([32, 6])) for _ in range(count)] for _ in range(500)]
    (kinds, function), columns = meaning(opcode), np.array(rows, "u4").T.copy()
    got = function(*(x.view(TYPES[kind]) for x, kind in zip(columns, kinds, strict=False)))
    assert got.view(f"u{got.itemsize}").tolist() == [plain(*x) % 256**got.itemsize for x in rows]
