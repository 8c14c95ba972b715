"""Sums without rounding.

A number is a column of signed digits in base 2^32, the least first. Digit k counts units of 2^(32 (lowest + k)),
and lies in [-2^31, 2^31). So each number can be written in only one way.
"""

import math

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.kernels.jit import compiled, inner

MOST_ROWS = 1 << 19  # whose digits float64 still adds exactly
_BLOCK = 256  # columns, whose terms stay in the CPU's cache


@inner
def _product(first: float, second: float) -> tuple[float, float]:
    """Dekker's: the rounded product, and all that rounding took from it."""
    first_high = first * 134217729.0
    first_high -= first_high - first
    second_high = second * 134217729.0
    second_high -= second_high - second
    first_low = first - first_high
    second_low = second - second_high
    product = first * second
    error = first_high * second_high - product + first_high * second_low + first_low * second_high
    return product, error + first_low * second_low


@inner
def _take_digits(terms: Float64, unit: float, sums: Float64) -> None:
    """Moves each term's whole units into its sum."""
    per_unit = 1 / unit
    for at in range(len(terms)):
        digit = np.rint(terms[at] * per_unit)
        terms[at] -= digit * unit
        sums[at] += digit


@compiled
def magnitudes(values: Float64) -> tuple[float, float]:
    """(the least but for zero, the greatest) of values [N, M]. Both are 1 if all are zero."""
    least, greatest = math.inf, 0.0
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            size = abs(values[row, column])
            least = size if 0.0 < size < least else least
            greatest = size if size > greatest else greatest
    return (least, greatest) if greatest else (1.0, 1.0)


@compiled
def sum_products(counts: Float64, left: Float64, right: Float64, extra: Float64, lowest: int, out: Array) -> None:
    """Fill the digits out [L, M] with the sum over rows of counts [N] * (left * right + extra), each [N, M]."""
    places, columns = out.shape
    terms = np.empty(6 * _BLOCK)  # flat, with fixed offsets, which lets the loops be vectorised
    sums = np.empty((places, _BLOCK))  # whole numbers
    for start in range(0, columns, _BLOCK):
        size = min(_BLOCK, columns - start)
        sums.fill(0)
        for row in range(len(counts)):
            count = counts[row]
            lefts, rights, extras = left[row, start:], right[row, start:], extra[row, start:]
            for at in range(size):
                high, low = _product(lefts[at], rights[at])
                terms[at], terms[at + _BLOCK] = _product(count, high)
                terms[at + 2 * _BLOCK], terms[at + 3 * _BLOCK] = _product(count, low)
                terms[at + 4 * _BLOCK], terms[at + 5 * _BLOCK] = _product(count, extras[at])
            for place in range(places - 1, -1, -1):
                unit = math.ldexp(1.0, 32 * (lowest + place))
                for term in range(6):
                    _take_digits(terms[term * _BLOCK : term * _BLOCK + size], unit, sums[place])
        for at in range(size):
            carry = 0
            for place in range(places):
                value = int(sums[place, at]) + carry
                carry = (value + (1 << 31)) >> 32
                out[place, start + at] = value - (carry << 32)


@compiled
def add(first: Array, first_place: int, second: Array, second_place: int, out: Array) -> tuple[int, int]:
    """Fill the digits `out` with the sum of two that start at these places in it. Returns the range that is in use."""
    places, columns = out.shape
    values = np.zeros(columns, np.int64)
    start, stop = places, 0
    for place in range(places):
        if 0 <= place - first_place < len(first):
            for at in range(columns):
                values[at] += first[place - first_place, at]
        if 0 <= place - second_place < len(second):
            for at in range(columns):
                values[at] += second[place - second_place, at]
        used = 0
        for at in range(columns):
            carry = (values[at] + (1 << 31)) >> 32
            digit = values[at] - (carry << 32)
            out[place, at] = digit
            used |= digit
            values[at] = carry
        if used:
            start, stop = min(start, place), place + 1
    return start, stop
