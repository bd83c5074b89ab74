"""Compiled loops for bfloat16 to FP8 (e4m3) on a CPU, where torch takes many passes. They give torch's bits."""

from typing import Any

import numpy as np
from numba import njit

_I, _F = np.int32, np.float32
_LARGEST = _I(0x43E00000)  # 448.0
_SMALLEST_NORMAL = _I(121 << 23)  # 2 ** -6
# A float32 of this size has a last place of 2 ** -9, the step between FP8's subnormals. Adding it rounds to that step.
_ROUNDER, _ROUNDER_BITS = _F(2.0**14), _I(141 << 23)
# From float32's exponent bias to FP8's, and just under half of the 20 bits that are dropped.
_REBIAS_AND_HALF = _I(((7 - 127) << 23) + (1 << 19) - 1)


@njit(nogil=True, cache=True)
def peaks(bits: Any, height: int, width: int, out: Any) -> None:
    """The bits of each block's largest magnitude. As integers, infinity and NaN are larger than any number."""
    columns = np.empty(bits.shape[1], np.int16)
    for band in range(out.shape[0]):
        columns[:] = 0
        for index in range(band * height, min((band + 1) * height, len(bits))):
            row = bits[index]
            for i in range(len(row)):
                columns[i] = max(columns[i], np.int16(row[i] & 0x7FFF))
        for block in range(out.shape[1]):
            part, peak = columns[block * width : (block + 1) * width], np.int16(0)
            for i in range(len(part)):
                peak = max(peak, part[i])
            out[band, block] = peak


# numba widens integers to 64 bits at every step. The casts keep eight values in a vector.
@njit(nogil=True, cache=True, error_model="numpy")
def encode(bits: Any, height: int, width: int, scales: Any, out: Any) -> None:
    """Divide each finite value by its block's scale, and round to the nearest FP8, with ties to even."""
    divisors = np.empty(bits.shape[1], _F)
    for band in range(scales.shape[0]):
        for block in range(scales.shape[1]):
            divisors[block * width : (block + 1) * width] = scales[band, block]
        for index in range(band * height, min((band + 1) * height, len(bits))):
            row, target = bits[index], out[index]
            for i in range(len(row)):
                word = _I(row[i])
                quotient = _F(_I((word & 0x7FFF) << 16).view(_F) / divisors[i])
                size = min(quotient.view(_I), _LARGEST)
                normal = _I(_I(size + _REBIAS_AND_HALF + ((size >> 20) & 1)) >> 20)
                subnormal = _I(_F(quotient + _ROUNDER).view(_I) - _ROUNDER_BITS)
                target[i] = (subnormal if size < _SMALLEST_NORMAL else normal) | ((word >> 8) & 0x80)
