"""A vector of 16 float32 values for Numba. LLVM maps it onto whatever SIMD registers the CPU has.

Numba's own vectoriser gives up on FFT butterflies, because it cannot prove that their rows do not overlap.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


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


def _address(builder: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    """array[index : index + WIDTH] of a flat float32 array, without a bounds check."""
    return _instruction(_LANES, lambda b, data, i: b.load(_address(b, data, i), align=4), array, types.intp)


def _store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """array[index : index + WIDTH] = value, without a bounds check."""
    return _instruction(
        types.none, lambda b, data, i, v: b.store(v, _address(b, data, i), align=4), array, types.intp, _LANES
    )


def _splat(_: Any, number: Any) -> Any:
    """One number in every lane."""

    def emit(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _instruction(_LANES, emit, types.float32)


def _sqrt(_: Any, value: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{WIDTH}f32"), [lanes])

    return _instruction(_LANES, emit, _LANES)


def _define_operator(python_operator: Any, opcode: str) -> None:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, opcode)(left, right, flags=["contract"])

    apply = intrinsic(lambda _, left, right: _instruction(_LANES, emit, _LANES, _LANES))
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _LANES else None)


load, store, splat, sqrt = map(intrinsic, (_load, _store, _splat, _sqrt))
_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
