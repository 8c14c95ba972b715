"""Reading big-endian bit fields in compiled code. Nothing here reads outside its array: past the end lie zeros."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from featstats_pl.base.arrays import Array
from featstats_pl.kernels.jit import inner

PEEKED_BITS = 57  # the fewest that `peek` gives
_WORD = ir.IntType(64)


def _load_word(_: Any, data: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]])
        return builder.bswap(builder.load(builder.bitcast(start, _WORD.as_pointer()), align=1))

    return types.uint64(data, types.intp), generate


def _leading_zeros(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, values: builder.ctlz(values[0], ir.IntType(1)(0))


load_word, leading_zeros = intrinsic(_load_word), intrinsic(_leading_zeros)


@inner
def peek(data: Array, bit: int) -> np.uint64:
    """The bits from `bit` on, at the top of a word. `data` is at least 8 bytes."""
    byte, last = bit >> 3, len(data) - 8
    if byte <= last:
        return np.uint64(load_word(data, byte) << np.uint64(bit & 7))
    return np.uint64(load_word(data, last) << np.uint64(bit - 8 * last)) if byte < len(data) else np.uint64(0)


@inner
def unsigned(data: Array, bit: int, size: int) -> int:
    return int(np.int64(peek(data, bit) >> np.uint64(64 - size))) if size else 0


@inner
def signed(data: Array, bit: int, size: int) -> int:
    return int(np.int64(peek(data, bit)) >> (64 - size)) if size else 0


@inner
def zeros_from(data: Array, bit: int) -> int:
    """How many bits come before the next 1, or before the end."""
    for ahead in range(bit, 8 * len(data), PEEKED_BITS):
        if peek(data, ahead):
            return int(ahead - bit + leading_zeros(peek(data, ahead)))
    return max(0, 8 * len(data) - bit)


@inner
def _moved_up(bits: int, words: int) -> int:
    """bits * x^(64 words), modulo x^15 + x + 1. For 1 or 2 words, that factor equals x^(8 words) + x^(4 words)."""
    far, near = 8 * words, 4 * words
    pushed_out = (bits >> 64 - far & (1 << far) - 1) ^ (bits >> 64 - near & (1 << near) - 1)
    return bits << far ^ bits << near ^ pushed_out << 8 ^ pushed_out << 4  # those lie one word up


@inner
def checksum_holds(data: Array, start: int, stop: int) -> bool:
    """Whether the bytes [start, stop), which must be there, end with their CRC-16.

    Its polynomial is (x^15 + x + 1) (x + 1). The second factor divides them if their ones are even in number.
    """
    words, spare_bytes = divmod(stop - start, 8)
    older, newer = 0, unsigned(data, 8 * start, 8 * spare_bytes)  # two words, so that neither waits for the other
    ones = newer
    for number in range(words):
        word = int(np.int64(load_word(data, start + spare_bytes + 8 * number)))
        older, newer, ones = newer, _moved_up(older, 2) ^ word, ones ^ word
    remainder = _moved_up(older, 1) ^ newer
    for bit in range(63, 14, -1):
        remainder ^= (remainder >> bit & 1) * 0x8003 << bit - 15
    for half in (32, 16, 8, 4, 2, 1):
        ones ^= ones >> half
    return remainder == 0 and ones & 1 == 0
