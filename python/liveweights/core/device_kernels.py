"""The loops of `core.kernels` in Triton. `core.device` launches them.

All work in 16-bit words. A row of the table is cut into units, run after run: eight words where all of the row's
addresses and lengths are multiples of 16, and else one word that is read a byte at a time. A program takes up to
`UNITS * STEPS` units of one row, so one launch covers a table of tensors of any sizes.
"""

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from liveweights.core import kernels

WARPS = 8
UNITS, STEPS, WIDE_WORDS = tl.constexpr(512), tl.constexpr(8), tl.constexpr(8)
SCAN, COUNT, COLLECT, SWAP = map(tl.constexpr, range(4))  # The first two hash.

# A kernel can read a global only if it is a constexpr. The table has two more columns here: `device._Launch` adds them.
MEMORY, PITCH, SOURCE, SOURCE_PITCH, OFFSET, STRIDE, ROWS, RUN = map(tl.constexpr, range(kernels.MEMORY, kernels.SEED))
SEED, EXPONENT, CARRY, SIGN, NAN_BYTE, CAST = map(tl.constexpr, range(kernels.SEED, kernels.CAST + 1))
IS_WIDE, FIRST_PROGRAM, COLUMNS = map(tl.constexpr, range(kernels.COLUMNS, kernels.COLUMNS + 3))
PAGE = tl.constexpr(kernels.PAGE)


@triton.jit(do_not_specialize=["count"])
def walk(
    table: tl.tensor,
    count: tl.tensor,
    coefficients: tl.tensor,
    found: tl.tensor,
    counts: tl.tensor,
    entries: tl.tensor,
    MODE: tl.constexpr,
) -> None:
    """Do one of four things for each of the table's `count` rows.

    SCAN copies and hashes, and COUNT hashes and compares. Both add a row's digest to `found[row, 0]`, and mark NaN and
    infinity in `found[row, 1]`. COUNT leaves in `counts[program]` how many words differ. COLLECT writes those to
    `entries`, from `counts[program]` up to `counts[program + 1]`. SWAP exchanges SOURCE and MEMORY.
    """
    index = _row_of_program(table + FIRST_PROGRAM, count, COLUMNS)
    row, results = table + index * COLUMNS, found + 2 * index
    if tl.load(row + IS_WIDE) != 0:
        _walk_units(row, coefficients, results, counts + tl.program_id(0), entries, MODE, WIDE_WORDS)
    else:
        _walk_units(row, coefficients, results, counts + tl.program_id(0), entries, MODE, 1)


@triton.jit(do_not_specialize=["count"])
def exchange(chunks: tl.tensor, count: tl.tensor) -> None:
    """Swap each entry's word with the one at its address. A chunk is an address, a length and a first program."""
    chunk = chunks + 3 * _row_of_program(chunks + 2, count, 3)
    places = (tl.program_id(0) - tl.load(chunk + 2)) * (UNITS * STEPS) + tl.arange(0, UNITS * STEPS)
    entries = tl.load(chunk).to(tl.pointer_type(tl.uint64)) + places
    entry = tl.load(entries, places < tl.load(chunk + 1), other=0)
    word = (entry >> 16).to(tl.pointer_type(tl.uint16))
    old = tl.load(word, entry != 0)
    tl.debug_barrier()  # The thread that stores an element need not be the one that loaded it.
    tl.store(word, entry.to(tl.uint16), entry != 0)
    tl.store(entries, (entry >> 16 << 16) | old.to(tl.uint64), entry != 0)


@triton.jit
def _row_of_program(firsts: tl.tensor, count: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    """The last row whose first program is not after this one, by bisection. So rows without programs are passed."""
    low = tl.zeros((), tl.int64)
    high = low + count
    while high - low > 1:
        middle = (low + high) >> 1
        has_begun = tl.load(firsts + middle * PITCH) <= tl.program_id(0)
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    return low


@triton.jit
def _walk_units(
    row: tl.tensor,
    coefficients: tl.tensor,
    results: tl.tensor,
    counts: tl.tensor,
    entries: tl.tensor,
    MODE: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    length = tl.load(row + RUN)
    per_run = (length + 2 * WORDS - 1) // (2 * WORDS)
    first = (tl.program_id(0) - tl.load(row + FIRST_PROGRAM)) * (UNITS * STEPS)
    stop = tl.minimum(first + UNITS * STEPS, per_run * tl.load(row + ROWS))
    has_source = tl.load(row + SOURCE) != 0
    digests = tl.zeros((UNITS,), tl.uint64)
    flags = tl.zeros((UNITS,), tl.uint32)
    changes = tl.zeros((), tl.int64)
    if MODE == COLLECT:
        changes = tl.load(counts)
        stop = tl.where(changes < tl.load(counts + 1), stop, first)
    while first < stop:
        unit = first + tl.arange(0, UNITS)
        run = unit // per_run
        column = (unit - run * per_run) * (2 * WORDS)
        left = tl.where(unit < stop, length - column, 0)
        memory = tl.load(row + MEMORY) + run * tl.load(row + PITCH) + column
        source = tl.load(row + SOURCE) + run * tl.load(row + SOURCE_PITCH) + column
        if has_source & (tl.load(row + CAST) != 0):
            words = _load_rounded(source + column, left, WORDS)
        else:
            words = _load(tl.where(has_source, source, memory), left, WORDS)

        if MODE <= COUNT:
            place = tl.load(row + OFFSET) + run * tl.load(row + STRIDE) + column
            digests += _hash(words, place, tl.load(row + SEED), coefficients, WORDS)
            flags |= _not_finite(words, place, row, WORDS)
        if MODE == SCAN:
            _store(memory, words, tl.where(has_source, left, 0), WORDS)
        elif MODE == SWAP:
            old = _load(memory, left, WORDS)
            tl.debug_barrier()  # As in `exchange`.
            _store(memory, words, left, WORDS)
            _store(source, old, left, WORDS)
        else:
            differs = (words != _load(memory, left, WORDS)).to(tl.int32)
            in_unit = tl.sum(differs, 1)
            if MODE == COLLECT:
                index = changes + ((tl.cumsum(in_unit, 0) - in_unit)[:, None] + tl.cumsum(differs, 1) - 1)
                address = memory[:, None] + 2 * tl.arange(0, WORDS)[None, :]
                # A sender that has overwritten its bucket since COUNT must not make this write out of bounds.
                tl.store(entries + index, (address << 16) | words, (differs != 0) & (index < tl.load(counts + 1)))
            changes += tl.sum(in_unit, 0)
        first += UNITS

    if MODE <= COUNT:
        tl.atomic_add(results, tl.sum(digests, 0).to(tl.int64), sem="relaxed")
        tl.store(results + 1, 1, tl.max(flags, 0) != 0)
    if MODE == COUNT:
        tl.store(counts, changes)


@triton.jit
def _wide(addresses: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Pointers to eight elements from each address, which the compiler may then move 16 bytes at a time."""
    return tl.multiple_of(addresses.to(tl.pointer_type(TYPE)), 16)[:, None] + tl.arange(0, WIDE_WORDS)[None, :]


@triton.jit
def _byte(addresses: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(addresses.to(tl.pointer_type(tl.uint8)), mask, other=0).to(tl.uint32)


@triton.jit
def _load(addresses: tl.tensor, left: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Each unit's words, as uint32. Past the `left` bytes that its run has from there on, they are zero."""
    if WORDS == 1:
        words = (_byte(addresses, left > 0) | (_byte(addresses + 1, left > 1) << 8))[:, None]
    else:
        words = tl.load(_wide(addresses, tl.uint16), (left > 0)[:, None], other=0).to(tl.uint32)
    return words


@triton.jit
def _load_rounded(addresses: tl.tensor, left: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """As `_load`, from float32 to bfloat16. In integers, so that every NaN becomes the one that the CPU makes."""
    if WORDS == 1:
        bits = _load(addresses, 2 * left, 1) | (_load(addresses + 2, 2 * left, 1) << 16)
    else:
        bits = tl.load(_wide(addresses, tl.uint32), (left > 0)[:, None], other=0)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded)


@triton.jit
def _store(addresses: tl.tensor, words: tl.tensor, left: tl.tensor, WORDS: tl.constexpr) -> None:
    if WORDS == 1:
        pointers = addresses.to(tl.pointer_type(tl.uint8))[:, None]
        tl.store(pointers, words.to(tl.uint8), (left > 0)[:, None])
        tl.store(pointers + 1, (words >> 8).to(tl.uint8), (left > 1)[:, None])
    else:
        tl.store(_wide(addresses, tl.uint16), words.to(tl.uint16), (left > 0)[:, None])


@triton.jit
def _hash(
    words: tl.tensor, places: tl.tensor, seed: tl.tensor, coefficients: tl.tensor, WORDS: tl.constexpr
) -> tl.tensor:
    """Each unit's share of the digest, which is linear in the bytes. `coefficients` has one for each word of a page."""
    if WORDS == 1:
        word = tl.sum(words, 1)
        share = _hash_byte(word & 0xFF, places, seed, coefficients)
        share += _hash_byte(word >> 8, places + 1, seed, coefficients)
    else:
        columns = tl.arange(0, WORDS)[None, :]
        # Rounded down, since the place of a unit past the row's end can be anything.
        firsts = tl.multiple_of((places & (PAGE - 2 * WORDS)) >> 1, WORDS)
        factors = tl.load(coefficients + firsts[:, None] + columns)
        shifted = words << ((columns & 1) * 16).to(tl.uint32)
        share = tl.sum(shifted.to(tl.uint64) * factors.to(tl.uint32).to(tl.uint64), 1) * _page_key(seed, places)
    return share


@triton.jit
def _hash_byte(byte: tl.tensor, places: tl.tensor, seed: tl.tensor, coefficients: tl.tensor) -> tl.tensor:
    factors = tl.load(coefficients + ((places & (PAGE - 1)) >> 1)).to(tl.uint32).to(tl.uint64)
    return (byte.to(tl.uint64) << ((places & 3) * 8).to(tl.uint64)) * factors * _page_key(seed, places)


@triton.jit
def _page_key(seed: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`kernels.page_key`, of the page that holds each place."""
    key = seed.to(tl.uint64) + (places.to(tl.uint64) // PAGE + 1) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return (key ^ (key >> 31)) | 1


@triton.jit
def _not_finite(words: tl.tensor, places: tl.tensor, row: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Not zero for a unit with NaN or infinity. No exponent spans two words, so each takes its part of the masks."""
    shift = (places[:, None] & 6) * 8 if WORDS == 1 else (tl.arange(0, WORDS)[None, :] & 3) * 16
    carried = (words & _part(row + EXPONENT, shift)) + _part(row + CARRY, shift)
    flags = tl.max(carried & _part(row + SIGN, shift), 1)
    nan_byte = tl.load(row + NAN_BYTE).to(tl.uint32)
    if nan_byte != 0:
        flags |= tl.max((((words & 0xFF) == nan_byte) | ((words >> 8) == nan_byte)).to(tl.uint32), 1)
    return flags


@triton.jit
def _part(mask: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((tl.load(mask) >> shift) & 0xFFFF).to(tl.uint32)
