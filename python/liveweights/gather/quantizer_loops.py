"""Compiled loops for bfloat16 to FP8 (e4m3) and INT4 on a CPU, where torch takes many passes. They give its bits."""

from typing import Any

import numpy as np
from numba import njit

_I, _F = np.int32, np.float32
# These are bits of a float32.
_EXPONENT, _MAGNITUDE = _I(0x7F800000), _I(0x7FFFFFFF)
_LARGEST, _SMALLEST_NORMAL = _I(0x43E00000), _I(121 << 23)  # FP8's: 448 and 2 ** -6
_DROPPED = 20
"""How many more bits of mantissa a float32 has."""
_WHOLE = _I(0x4B400000)
"""1.5 * 2 ** 23. Its last place is 1, so adding it rounds a small float to a whole number."""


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
def to_fp8(bits: Any, height: int, width: int, scales: Any, out: Any) -> None:
    """Divide each finite value by its block's scale, and round to the nearest FP8, with ties to even."""
    divisors, codes = np.empty(bits.shape[1], _F), np.empty(bits.shape[1], _I)
    for band in range(scales.shape[0]):
        for block in range(scales.shape[1]):
            divisors[block * width : (block + 1) * width] = scales[band, block]
        for index in range(band * height, min((band + 1) * height, len(bits))):
            row, target = bits[index], out[index]
            for i in range(len(row)):
                word = _I(_I(row[i]) << 16)
                size = min(_F(_I(word & _MAGNITUDE).view(_F) / divisors[i]).view(_I), _LARGEST)
                exponent = max(_I(size & _EXPONENT), _SMALLEST_NORMAL)
                # A float 2 ** 20 times as large has FP8's step as its last place. So the addition rounds, and the
                # lowest bits of the sum count steps. FP8 has eight of them to each exponent.
                steps = _F(_I(size).view(_F) + _I(exponent + (_DROPPED << 23)).view(_F)).view(_I)
                codes[i] = _I(steps + (_I(exponent - _SMALLEST_NORMAL) >> _DROPPED)) | _I(_I(word >> 24) & 0x80)
            for i in range(len(row)):  # Narrowing to bytes is faster in a loop of its own.
                target[i] = codes[i]


@njit(nogil=True, cache=True, error_model="numpy")
def to_int4(bits: Any, width: int, scales: Any, out: Any) -> None:
    """Divide by the group's scale as bfloat16 does, round to -8..7 with ties to even, add 8, and put two in a byte."""
    divisors, codes = np.empty(bits.shape[1], _F), np.empty(bits.shape[1], np.uint8)
    pairs = codes.view(np.uint16)
    for index in range(len(bits)):
        row, target = bits[index], out[index]
        for group in range(scales.shape[1]):
            part, scale = divisors[group * width : (group + 1) * width], scales[index, group]
            for i in range(len(part)):
                part[i] = scale
        for i in range(len(row)):
            word = _F(_I(_I(row[i]) << 16).view(_F) / divisors[i]).view(_I)
            quotient = _I(_I(word + _I(0x7FFF + _I(_I(word >> 16) & 1))) & -0x10000).view(_F)
            whole = _I(_F(quotient + _I(_WHOLE).view(_F)).view(_I) - _I(_WHOLE - 8))
            codes[i] = min(max(whole, _I(0)), _I(15))
        for i in range(len(pairs)):
            target[i] = pairs[i] | (pairs[i] >> 4)
