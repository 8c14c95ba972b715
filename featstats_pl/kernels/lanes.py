"""A vector of 16 floats for Numba. LLVM maps it onto whatever SIMD registers the CPU has.

Numba's own vectoriser gives up on FFT butterflies and recursive filters: it cannot prove that their rows are apart.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from featstats_pl.base.arrays import Array

WIDTH = 16


@register_jitable  # type: ignore[untyped-decorator]
def aligned_zeros(size: int, dtype: Any) -> Array:
    """A vector that straddles two cache lines loads at half the speed."""
    spare = np.zeros(size + WIDTH, dtype)
    return spare[-np.int64(spare.ctypes.data) % 64 // spare.itemsize :][:size]


@register_jitable  # type: ignore[untyped-decorator]
def whole_vectors(size: int) -> int:
    """The size, rounded up to a multiple of WIDTH."""
    return -(-size // WIDTH) * WIDTH


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        super().__init__(name=f"Lanes({element})")
        self.bits = element.bitwidth


def _vector(kind: _Lanes) -> Any:
    return ir.VectorType(ir.FloatType() if kind.bits == 32 else ir.DoubleType(), WIDTH)


register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _vector(kind)))


def _instruction(result: Any, emit: Callable[..., Any], *argument_types: Any) -> tuple[Any, Callable[..., Any]]:
    """An intrinsic's (signature, code generator). `emit` gets the builder, and arrays as pointers to their data."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        emitted = emit(builder, *values)
        return context.get_dummy_value() if result is types.none else emitted

    return result(*argument_types), generate


def _address(builder: Any, data: Any, index: Any, kind: _Lanes) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _vector(kind).as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    """array.flat[index : index + WIDTH] of a contiguous float array, without a bounds check."""
    kind = _Lanes(array.dtype)
    return _instruction(kind, lambda b, data, i: b.load(_address(b, data, i, kind), align=4), array, types.intp)


def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """array.flat[index : index + WIDTH] = value, without a bounds check."""
    kind = _Lanes(array.dtype)
    return _instruction(
        types.none, lambda b, data, i, v: b.store(v, _address(b, data, i, kind), align=4), array, types.intp, kind
    )


def _transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, new_start: Any, new_stride: Any) -> Any:
    """Copy a square of WIDTH rows, turned over. In each flat array they begin at a start and lie a stride apart."""
    side = 512 // source.dtype.bitwidth  # it goes in blocks whose rows each fill the widest register
    row_pointer = ir.VectorType(_vector(_Lanes(source.dtype)).element, side).as_pointer()

    def trade(builder: Any, upper: Any, lower: Any, size: int) -> list[Any]:
        """The upper row's odd runs of `size` lanes change places with the lower row's even ones."""
        kept = np.arange(side) + (np.arange(side) & size > 0) * (side - size)
        masks = (ir.VectorType(ir.IntType(32), side)((kept + skip).tolist()) for skip in (0, size))
        return [builder.shuffle_vector(upper, lower, mask) for mask in masks]

    def places(builder: Any, top: int, left: int, data: Any, first: Any, step: Any) -> Iterator[Any]:
        for row in range(top, top + side):
            index = builder.add(builder.mul(step, step.type(row)), builder.add(first, first.type(left)))
            yield builder.bitcast(builder.gep(data, [index]), row_pointer)

    def emit(builder: Any, *values: Any) -> None:
        for top, left in product(range(0, WIDTH, side), repeat=2):
            rows = [builder.load(place, align=4) for place in places(builder, top, left, *values[:3])]
            for size in (size for size in (8, 4, 2, 1) if size < side):
                for upper in (row for row in range(side) if not row & size):
                    rows[upper], rows[upper + size] = trade(builder, rows[upper], rows[upper + size], size)
            for row, place in zip(rows, places(builder, left, top, *values[3:]), strict=True):
                builder.store(row, place, align=4)

    return _instruction(types.none, emit, source, types.intp, types.intp, target, types.intp, types.intp)


def _splat(_: Any, number: Any) -> Any:
    """One number in every lane, as float32."""
    kind = _Lanes(types.float32)

    def emit(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_vector(kind)(ir.Undefined), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _instruction(kind, emit, types.float32)


def _total(_: Any, kind: Any) -> Any:
    """The sum of all lanes."""

    def emit(builder: Any, lanes: Any) -> Any:
        while (half := lanes.type.count // 2) > 0:
            halves = (ir.VectorType(ir.IntType(32), half)([*range(start, start + half)]) for start in (0, half))
            lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, chosen) for chosen in halves))
        return builder.extract_element(lanes, ir.IntType(32)(0))

    return _instruction(types.float32 if kind.bits == 32 else types.float64, emit, kind)


def _function(name: str) -> Any:
    def typed(_: Any, kind: Any) -> Any:
        def emit(builder: Any, lanes: Any) -> Any:
            shape, symbol = ir.FunctionType(lanes.type, [lanes.type]), f"llvm.{name}.v{WIDTH}f{kind.bits}"
            return builder.call(cgutils.get_or_insert_function(builder.module, shape, symbol), [lanes])

        return _instruction(kind, emit, kind)

    return intrinsic(typed)


def _define_operator(python_operator: Any, opcode: str) -> None:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, opcode)(left, right, flags=["contract"])

    apply = intrinsic(lambda _, left, right: _instruction(left, emit, left, left))
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, _Lanes) and a == b else None)


load, store, transpose, splat, total = map(intrinsic, (_load, _store, _transpose, _splat, _total))
sqrt, floor = _function("sqrt"), _function("floor")
_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
