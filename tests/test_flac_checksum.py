"""The checksum is tested by its polynomial's two factors. The oracle is long division."""

import numba
import numpy as np
import pytest
from test_flac import with_crc

from featstats_pl.kernels.bits import checksum_holds

holds = numba.njit(lambda data, start, stop: checksum_holds(data, start, stop))


@pytest.mark.parametrize("damage", [0, 1, 0b11, 0x8003, 0x18005], ids=hex)
def test_it_holds_just_where_long_division_says(damage):
    """0b11 and 0x8003 are the factors, so each gets past one half of the test."""
    generator = np.random.default_rng(damage)
    for size in [*range(1, 70), 5000]:
        whole = int.from_bytes(with_crc(generator.bytes(size), 0x18005, 16), "big")
        frame = (whole ^ damage << int(generator.integers(8 * size))).to_bytes(size + 2, "big")
        data = np.frombuffer(generator.bytes(3) + frame + generator.bytes(8), np.uint8)
        assert holds(data, 3, 3 + len(frame)) == (with_crc(frame[:-2], 0x18005, 16) == frame)
