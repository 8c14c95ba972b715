"""Sums that are never rounded, and so are the same in any order and grouping."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.base.errors import FeatstatsError

DIGIT = np.dtype("<i4")
_DIGIT_BITS = 32
_MANTISSA_BITS = 53
_LOWEST_PLACE = -31  # 2^-992. Each term loses what lies below, where float64 itself gives out
_LARGEST = 1e280


def _read_only(values: Array) -> Float64:
    """The one form that the kernels are compiled for."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, slots=True)
class ExactSums:
    """`size` numbers in fixed point, with as many digits as they need. `kernels/exact.py` gives the layout."""

    size: int
    lowest: int = 0  # the place of the first digit
    data: bytes = b""  # DIGIT [places, size]

    @property
    def digits(self) -> Array:
        return np.frombuffer(self.data, DIGIT).reshape(-1, self.size)

    @property
    def exponent(self) -> int:
        """`integers` count units of two to this power."""
        return _DIGIT_BITS * self.lowest

    @classmethod
    def of_products(cls, counts: Array, left: Float64, right: Float64, extra: Float64) -> "ExactSums":
        """The sum over rows of counts [N] * (left * right + extra), each [N, size]."""
        from featstats_pl.kernels.exact import MOST_ROWS, magnitudes, sum_products  # a result opens without Numba

        assert len(counts) <= MOST_ROWS
        factors = _read_only(left), _read_only(right), _read_only(extra)
        least, greatest = zip(*map(magnitudes, factors), strict=True)
        bound = (greatest[0] * greatest[1] + greatest[2]) * float(counts.sum())
        if not bound < _LARGEST:
            raise FeatstatsError("The statistics are too large to add up.")
        last_bits = [math.frexp(one)[1] - _MANTISSA_BITS for one in least]
        lowest = max(min(last_bits[0] + last_bits[1], last_bits[2]) // _DIGIT_BITS, _LOWEST_PLACE)
        highest = max((math.frexp(bound)[1] + 2) // _DIGIT_BITS, lowest)
        digits = np.empty((highest - lowest + 1, left.shape[1]), DIGIT)
        sum_products(_read_only(counts), *factors, lowest, digits)
        used = np.flatnonzero(digits.any(axis=1)).tolist()
        return cls._of_places(digits, lowest, used[0], used[-1] + 1) if used else cls(left.shape[1])

    @classmethod
    def _of_places(cls, digits: Array, lowest: int, start: int, stop: int) -> "ExactSums":
        """Without the places that are zero throughout, so that equal sums have equal bytes."""
        return cls(digits.shape[1], lowest + start if start < stop else 0, digits[start:stop].tobytes())

    def __add__(self, other: "ExactSums") -> "ExactSums":
        from featstats_pl.kernels.exact import add

        if self.size != other.size:
            raise FeatstatsError("Features differ in width, so their statistics cannot be added up.")
        first, second = self.digits, other.digits
        lowest = min(self.lowest, other.lowest)
        first_place, second_place = self.lowest - lowest, other.lowest - lowest
        digits = np.empty((max(first_place + len(first), second_place + len(second)) + 1, self.size), DIGIT)
        return self._of_places(digits, lowest, *add(first, first_place, second, second_place, digits))

    def integers(self) -> list[int]:
        if not self.data:
            return [0] * self.size
        # With half the base added to each digit, none is negative, and a number is just its bytes.
        unsigned = np.ascontiguousarray(self.digits.T).view("<u4") ^ np.uint32(1 << 31)
        added = int.from_bytes(b"\0\0\0\x80" * unsigned.shape[1], "little")
        numbers = unsigned.view(f"V{unsigned[0].nbytes}").ravel().tolist()
        return [int.from_bytes(number, "little") - added for number in numbers]

    def record(self) -> list[Any]:
        return [self.size, self.lowest, base64.b64encode(self.data).decode()]

    @classmethod
    def from_record(cls, record: list[Any]) -> "ExactSums":
        size, lowest, text = record
        data = base64.b64decode(text, validate=True)
        if type(size) is not int or type(lowest) is not int or size < 1 or len(data) % (size * DIGIT.itemsize):
            raise ValueError("the digits of a sum do not fit together")
        if not _LOWEST_PLACE <= lowest <= -_LOWEST_PLACE - len(data) // (size * DIGIT.itemsize):
            raise ValueError("a sum is not a valid number")
        return cls(size, lowest, data)


def quotients(numerators: list[int], exponent: int, denominator: int) -> Float64:
    """Each numerator * 2^exponent / denominator, as the nearest float64."""
    up, denominator = max(exponent, 0), denominator << max(-exponent, 0)
    return np.array([(numerator << up) / denominator for numerator in numerators])


class ExactTotal(float):
    """A running total, such as of seconds. It reads as a float, and keeps what that has `rounded_off`."""

    rounded_off: float

    def __new__(cls, value: float = 0.0, rounded_off: float = 0.0) -> "ExactTotal":
        total = super().__new__(cls, value)
        total.rounded_off = rounded_off
        return total

    def __add__(self, other: float) -> "ExactTotal":
        """Exact while the total is under 2^52 times its least term: 3 million years, with terms of 20 ms."""
        plain = float(self) + float(other)
        if not abs(plain) < _LARGEST:  # as a manifest may claim
            return ExactTotal(plain)
        terms = (self, self.rounded_off, other, getattr(other, "rounded_off", 0.0))
        rounded = math.fsum(terms)
        return ExactTotal(rounded, math.fsum((*terms, -rounded)))

    __radd__ = __add__
