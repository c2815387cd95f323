"""Vector registers for Numba, which has none of its own.

A function under `@unrolled` is traced as its Numba caller is compiled: its Python loops unroll, and
its operations on a `Value` become instructions. A vector has 16 lanes, which LLVM maps to the
registers that this CPU has. Addresses are plain integers, in bytes.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
_FORCED = config.CPU_FEATURES  # NUMBA_CPU_FEATURES, which Numba then compiles for
FEATURES = {
    name[1:]
    for name in (get_host_cpu_features() if _FORCED is None else _FORCED).split(",")
    if name.startswith("+")
}


class Value:
    """A scalar or a vector in the function that is being traced. Shifts are logical."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int | None = getattr(value.type, "count", None)
        self.element = value.type.element if self.lanes else value.type

    def like(self, other: "Operand") -> "Value":
        """`other` with this one's type: a scalar goes into every lane."""
        if not isinstance(other, Value):
            scalar = self.element(other)
            return self.of(self.ir.type([scalar] * self.lanes) if self.lanes else scalar)
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def of(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def _binary(self, other: "Operand", on_floats: str, on_integers: str) -> "Value":
        right = self.like(other)
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self.of(instruction(right.like(self).ir, right.ir))

    def __add__(self, other: "Operand") -> "Value":
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: "Operand") -> "Value":
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: "Operand") -> "Value":
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: "Operand") -> "Value":
        return self._binary(other, "fdiv", "")

    def __and__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "and_")

    def __or__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "or_")

    def __xor__(self, other: "Operand") -> "Value":
        return self._binary(other, "", "xor")

    def __lshift__(self, bits: int) -> "Value":
        return self._binary(bits, "", "shl") if bits >= 0 else self >> -bits

    def __rshift__(self, bits: int) -> "Value":
        return self._binary(bits, "", "lshr") if bits >= 0 else self << -bits

    def __gt__(self, other: "Operand") -> "Value":
        right = self.like(other)
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return self.of(compare(">", right.like(self).ir, right.ir))

    def __lt__(self, other: "Operand") -> "Value":
        return self.like(other) > self

    def where(self, condition: "Value", other: "Operand") -> "Value":
        return self.of(self.builder.select(condition.ir, self.ir, self.like(other).ir))

    def at_least(self, bound: "Operand") -> "Value":
        """A NaN stays."""
        return self.like(bound).where(self < bound, self)

    def at_most(self, bound: "Operand") -> "Value":
        return self.like(bound).where(self > bound, self)

    def abs(self) -> "Value":
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def add_product(self, left: "Value", right: "Operand") -> "Value":
        """Fused wherever the CPU can, so that every kernel rounds it alike."""
        name = "llvm.fmuladd." + (f"v{self.lanes}f32" if self.lanes else "f32")
        return call(name, self.ir.type, self.like(left), self.like(right), self)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        """By one of LLVM's casts, such as zext or sitofp."""
        target = ir.VectorType(element, self.lanes) if self.lanes else element
        return self.of(getattr(self.builder, instruction)(self.ir, target))

    def to_float(self) -> "Value":
        return self.convert("sitofp", F32)

    def rounded(self) -> "Value":
        """The nearest int32, below 2**22: adding 1.5 * 2**23 leaves it in the low bits."""
        return (self + 12582912.0).view(I32) - 0x4B400000

    def view(self, element: ir.Type) -> "Value":
        if not self.lanes:
            return self.of(self.builder.bitcast(self.ir, element))
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return self.of(self.builder.bitcast(self.ir, ir.VectorType(element, lanes)))

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """Those of `second` are numbered on from its own."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.of(self.builder.shuffle_vector(self.ir, (second or self).ir, mask))

    def pieces(self, lanes: int) -> list["Value"]:
        return [self.pick(range(at, at + lanes)) for at in range(0, self.lanes or 0, lanes)]

    def spread(self, lanes: int = LANES) -> "Value":
        empty = ir.VectorType(self.element, lanes)(ir.Undefined)
        return self.of(self.builder.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def fold(self, join: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes joined into a scalar."""
        if self.lanes == 1:
            return self.of(self.builder.extract_element(self.ir, I32(0)))
        return join(*self.pieces((self.lanes or 0) // 2)).fold(join)

    def constant(self, element: ir.Type, values: Sequence[float]) -> "Value":
        return self.of(ir.VectorType(element, len(values))([element(each) for each in values]))

    def zeros(self, element: ir.Type = F32, lanes: int = LANES) -> "Value":
        return self.constant(element, [0] * lanes)

    def pointer(self, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.ir, pointee.as_pointer())

    def load(self, element: ir.Type, lanes: int | None = LANES) -> "Value":
        """From this address."""
        pointee = ir.VectorType(element, lanes) if lanes else element
        return self.of(self.builder.load(self.pointer(pointee), align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.ir, self.pointer(value.ir.type), align=1)

    def prefetch(self) -> None:
        options = (self.of(I32(each)) for each in (0, 3, 1))  # a read, into every cache, of data
        call("llvm.prefetch.p0", ir.VoidType(), self.of(self.pointer(I8)), *options)


Operand = Value | float


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else 16 if element == F16 else int(element.width)


def call(name: str, result: ir.Type, *arguments: Value) -> Value:
    """One of LLVM's intrinsics, or a function of the C library."""
    builder, values = arguments[0].builder, [each.ir for each in arguments]
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return Value(builder, builder.call(function, values))


def concatenate(pieces: Sequence[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    left, right = concatenate(pieces[: len(pieces) // 2]), concatenate(pieces[len(pieces) // 2 :])
    return left.pick(range(2 * (left.lanes or 0)), right)


def total(values: Sequence[Value]) -> Value:
    return reduce(Value.__add__, values)


def exp(x: Value) -> Value:
    """To about 2e-7. It is exactly 1 at 0, and about 1e-38 below -87."""
    power = (x * 1.4426950409).at_least(-126.0).at_most(126.0)
    whole = power.rounded()
    fraction, series = power - whole.to_float(), x.like(1.5403530e-4)
    for coefficient in (1.3333558e-3, 9.6181291e-3, 5.5504109e-2, 0.24022651, 0.69314718, 1.0):
        series = x.like(coefficient).add_product(series, fraction)
    return series * ((whole + 127) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return x.like(1.0) / (exp(x * -1.0) + 1.0)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, vector: ir.VectorType) -> None:
        self.vector = vector
        super().__init__(f"Vector({vector})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.vector)


def _numba_type(traced: Any) -> Any:
    if traced is None:
        return types.none
    if not isinstance(traced, Value):
        return types.BaseTuple.from_types([_numba_type(each) for each in traced])
    if traced.lanes:
        return _VectorType(traced.ir.type)
    return types.float32 if traced.element == F32 else types.int64


def _traced_argument(builder: ir.IRBuilder, numba_type: Any, value: ir.Value | None) -> Any:
    """Integers become int64 and floats float32. With no `value`, only the type matters."""
    if isinstance(numba_type, types.BaseTuple):
        parts = cgutils.unpack_tuple(builder, value) if value else [None] * len(numba_type)
        return [_traced_argument(builder, *pair) for pair in zip(numba_type, parts, strict=True)]
    if isinstance(numba_type, _VectorType):
        return Value(builder, value or numba_type.vector(None))
    if isinstance(numba_type, types.Float):
        return Value(builder, builder.fptrunc(value, F32) if value else F32(0))
    return Value(builder, builder.sext(value, I64) if value else I64(0))


def _lowered(context: Any, builder: ir.IRBuilder, traced: Any) -> Any:
    if traced is None:
        return context.get_dummy_value()
    if not isinstance(traced, Value):
        parts = [_lowered(context, builder, each) for each in traced]
        return context.make_tuple(builder, _numba_type(traced), parts)
    is_integer = not traced.lanes and traced.element != F32
    return builder.sext(traced.ir, I64) if is_integer else traced.ir


def unrolled(function: Callable[..., Any]) -> Any:
    """Makes it callable from Numba. It takes and gives `Value`s, and lists or tuples of them."""

    def typer(_: Any, *argument_types: Any) -> Any:
        nowhere = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "typing")
        builder = ir.IRBuilder(nowhere.append_basic_block())
        result = function(*(_traced_argument(builder, each, None) for each in argument_types))

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            pairs = zip(argument_types, values, strict=True)
            traced = function(*(_traced_argument(builder, *pair) for pair in pairs))
            return _lowered(context, builder, traced)

        return _numba_type(result)(*argument_types), emit

    names = ["typing_context", *inspect.signature(function).parameters]
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, positional) for name in names])
    typer.__signature__ = signature  # type: ignore[attr-defined]
    return intrinsic(typer)


read_int32 = unrolled(lambda array, index: (array + index * 4).load(I32, None))
read_int64 = unrolled(lambda array, index: (array + index * 8).load(I64, None))
read_float = unrolled(lambda array, index: (array + index * 4).load(F32, None))
write_int32 = unrolled(lambda array, index, x: (array + index * 4).store(x.convert("trunc", I32)))
write_int64 = unrolled(lambda array, index, x: (array + index * 8).store(x))
write_float = unrolled(lambda array, index, x: (array + index * 4).store(x))
scalar_exp, scalar_sigmoid = unrolled(exp), unrolled(sigmoid)
