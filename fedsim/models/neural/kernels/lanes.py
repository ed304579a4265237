"""Short float32 vectors for numba kernels, which LLVM keeps in the SIMD registers of any processor.

numba vectorises only simple loops; a product of small matrices needs a block of sums held in registers.
Arithmetic is IEEE's but for fused multiply-adds, so NaN and infinity spread as in torch. Nothing here checks
bounds: `load` and `store` index the memory of a contiguous float32 array.
"""

import operator
import os
from collections.abc import Callable
from functools import reduce
from typing import Any

import numba.extending
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import pack_array, unpack_tuple
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, overload, register_model, type_callable

from fedsim.models.neural.kernels.compilation import OPTIONS

WIDTH = 8
"""Every vector's width is a multiple of this. LLVM handles other widths badly."""
REGISTER = 16 if "+avx512f" in (os.environ.get("NUMBA_CPU_FEATURES") or get_host_cpu_features()) else WIDTH
"""Numbers in this processor's registers. Sums go by runs of WIDTH, so that no bit depends on it."""
_INT = ir.IntType(32)

intrinsic: Any = numba.extending.intrinsic  # Its callers leave out the first argument.
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
helper: Any = numba.njit(**OPTIONS, **_INLINED)
"""For functions that only kernels call."""


class Lanes(types.Type):
    """numba's type for a vector of float32 numbers, in `parts` that each fit a register."""

    def __init__(self, width: int) -> None:
        self.width, self.part_width = width, WIDTH if width % REGISTER else REGISTER
        self.parts, self.part = width // self.part_width, ir.VectorType(ir.FloatType(), self.part_width)
        super().__init__(f"Lanes({self.parts} x {self.part_width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.part, lanes.parts))


def _broadcast(builder: Any, scalar: Any, lanes: Lanes) -> Any:
    """Emit one part of a vector that has `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, lanes.part_width), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, lanes.part_width), None))


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """Emit the address of an array's entry."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _part_addresses(builder: Any, address: Any, lanes: Lanes) -> list[Any]:
    """Emit the address of each part of a vector that starts at `address`."""
    first = builder.bitcast(address, lanes.part.as_pointer())
    return [builder.gep(first, [_INT(part)]) for part in range(lanes.parts)]


def _is_float32_buffer(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


def _binary(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Define `function` for two vectors, or for a vector and a number."""

    def result(a: Any, b: Any) -> Lanes | None:
        """Give the result's type, or None if the operands do not fit."""
        for lanes, other in ((a, b), (b, a)):
            if isinstance(lanes, Lanes) and (other == lanes or isinstance(other, types.Number)):
                return lanes
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        """Emit the operation part by part, after broadcasting any number."""
        lanes = signature.return_type
        a, b = (
            unpack_tuple(builder, value, lanes.parts)
            if isinstance(kind, Lanes)
            else [_broadcast(builder, context.cast(builder, value, kind, types.float32), lanes)] * lanes.parts
            for kind, value in zip(signature.args, values, strict=True)
        )
        return pack_array(builder, [emit(builder, *pair) for pair in zip(a, b, strict=True)])

    type_callable(function)(lambda context: result)
    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *kinds)(lower)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """Emit the maximum in each lane, which keeps NaN."""
    first = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a))
    return builder.select(first, a, b)


for _operator in (operator.add, operator.iadd):
    _binary(_operator, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_binary(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_binary(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_binary(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
# A comparison gives 1.0 or 0.0 in each lane. `max` keeps NaN.
_binary(operator.gt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), a.type))
_binary(max, _larger)


@overload(len)
def _width(lanes):  # type: ignore[no-untyped-def]  # numba wants the lambda's signature.
    """Define `len` for a vector, as a constant."""
    if not isinstance(lanes, Lanes):
        return None
    width = lanes.width
    return lambda lanes: width


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any) -> Any:
    """Make a vector of zeros of a constant width. Passed as `like`, it gives others their width."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    lanes = Lanes(width.literal_value)
    return lanes(width), lambda *_: ir.Constant(ir.ArrayType(lanes.part, lanes.parts), None)


@intrinsic
def load(typing: Any, like: Any, array: Any, index: Any) -> Any:
    """Load a vector as wide as `like` from `array`, starting at `index`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, array, *values[1:])
        return pack_array(
            builder, [builder.load(at, align=4) for at in _part_addresses(builder, address, like)]
        )

    return (like(like, array, types.intp), emit) if _is_float32_buffer(array) else None


@intrinsic
def load_strided(typing: Any, like: Any, array: Any, index: Any, stride: Any) -> Any:
    """Load a vector in runs of WIDTH numbers that start `stride` apart. A stride of 0 repeats one run."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, runs = _address(context, builder, array, *values[1:3]), []
        for _ in range(like.width // WIDTH):
            runs.append(builder.load(builder.bitcast(address, Lanes(WIDTH).part.as_pointer()), align=4))
            address = builder.gep(address, [values[3]])
        if like.part_width == WIDTH:
            return pack_array(builder, runs)
        pairs = zip(runs[::2], runs[1::2], strict=True)
        return pack_array(builder, [builder.shuffle_vector(*pair, _picks(0, REGISTER)) for pair in pairs])

    return (like(like, array, types.intp, types.intp), emit) if _is_float32_buffer(array) else None


@intrinsic
def item(typing: Any, array: Any, index: Any) -> Any:
    """Load one number, without the test for a negative index that `array[index]` makes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values))

    return (array.dtype(array, types.intp), emit) if array.layout == "C" else None


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Store a vector into `array`, starting at `index`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, array, *values[:2])
        for part, at in enumerate(_part_addresses(builder, address, lanes)):
            builder.store(builder.extract_value(values[2], part), at, align=4)
        return context.get_dummy_value()

    return (types.none(array, types.intp, lanes), emit) if _is_float32_buffer(array) else None


@helper
def add_to(array: Any, index: int, lanes: Any) -> None:
    """Add a vector to `array`, starting at `index`."""
    store(array, index, load(lanes, array, index) + lanes)


def _picks(start: int, count: int) -> Any:
    """Make the mask of a shuffle that takes `count` lanes from `start` on."""
    return ir.VectorType(_INT, count)(list(range(start, start + count)))


def _runs(builder: Any, value: Any, lanes: Lanes) -> list[Any]:
    """Emit a vector's runs of WIDTH numbers."""
    starts = range(0, lanes.part_width, WIDTH)
    parts = unpack_tuple(builder, value)
    return [builder.shuffle_vector(part, part, _picks(start, WIDTH)) for part in parts for start in starts]


def _sum_of_run(builder: Any, run: Any) -> Any:
    """Emit the sum of WIDTH numbers, by halves."""
    half = WIDTH // 2
    while half:
        run = builder.fadd(*(builder.shuffle_vector(run, run, _picks(start, half)) for start in (0, half)))
        half //= 2
    return builder.extract_element(run, _INT(0))


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """Sum a vector's lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _sum_of_run(builder, reduce(builder.fadd, _runs(builder, values[0], lanes)))

    return types.float32(lanes), emit


@intrinsic
def totals(typing: Any, lanes: Any) -> Any:
    """Sum each of a vector's runs of WIDTH numbers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return pack_array(builder, [_sum_of_run(builder, run) for run in _runs(builder, values[0], lanes)])

    return types.UniTuple(types.float32, lanes.width // WIDTH)(lanes), emit


@intrinsic
def uniform(typing: Any, like: Any, counter: Any) -> Any:
    """Draw numbers in [0, 1), for dropout only: MurmurHash3's finaliser of counter, counter + 1, ..."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def constant(number: int) -> Any:
            return _broadcast(builder, _INT(number), like)

        first, parts = _broadcast(builder, builder.trunc(values[1], _INT), like), []
        for start in range(0, like.width, like.part_width):
            bits = builder.add(first, first.type(list(range(start, start + like.part_width))))
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
                bits = builder.mul(builder.xor(bits, builder.lshr(bits, constant(shift))), constant(factor))
            top = builder.sitofp(builder.lshr(bits, constant(8)), like.part)
            parts.append(builder.fmul(top, _broadcast(builder, ir.FloatType()(2.0**-24), like)))
        return pack_array(builder, parts)

    return like(like, types.int64), emit


def _tanh_fraction(depth: int) -> tuple[tuple[float, float], ...]:
    """Expand Lambert's continued fraction for tanh(x) / x into two polynomials in x ** 2.

    The highest power comes first.
    """
    top, bottom = np.poly1d([0.0]), np.poly1d([1.0])
    square = np.poly1d([1.0, 0.0])
    for odd in range(2 * depth - 1, 0, -2):
        top, bottom = bottom, bottom * odd + square * top
    return tuple(zip((top.c / bottom.c[-1]).tolist(), (bottom.c / bottom.c[-1]).tolist(), strict=True))


_TANH_TERMS = _tanh_fraction(17)


@helper
def activate(x: Any, is_tanh: bool) -> tuple[Any, Any]:
    """Apply ReLU or tanh, and give its derivative too."""
    if not is_tanh:
        return max(x, 0), x > 0
    x = 0 - max(0 - max(x, -9), -9)  # Beyond 9, tanh is 1 in float32.
    square = x * x
    top = bottom = x * 0
    for above, below in _TANH_TERMS:
        top, bottom = top * square + above, bottom * square + below
    y = x * top / bottom
    return y, 1 - y * y
