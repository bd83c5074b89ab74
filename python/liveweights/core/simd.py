"""Operations for numba kernels that it cannot derive from a loop. They are plain LLVM, so any CPU runs them."""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
LINE = 64
"""Bytes in a cache line."""
# The hardware's own prefetcher stops at the end of each page.
_AHEAD = 2048
_WORDS, _INT = ir.VectorType(ir.IntType(64), LINE // 8), ir.IntType(32)


@intrinsic
def differing(typing_context: Any, left: Any, right: Any, start: Any) -> Any:
    """A mask whose bit i says whether two contiguous integer arrays differ at `start + i`, for i below LANES."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(left.dtype.bitwidth), LANES)

        def load(side: int) -> Any:
            data = context.make_array(signature.args[side])(context, builder, arguments[side]).data
            address = builder.ptrtoint(builder.gep(data, [arguments[2]]), ir.IntType(64))
            for line in range(0, LANES * left.dtype.bitwidth // 8, LINE):
                _prefetch(builder, address, _AHEAD + line)
            return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)

        return builder.bitcast(builder.icmp_unsigned("!=", load(0), load(1)), ir.IntType(LANES))

    return types.uint64(left, right, types.int64), generate


@intrinsic
def count_ones(typing_context: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def stream_line(typing_context: Any, source: Any, target: Any) -> Any:
    """Copy a line to an aligned address, around the cache. Other cores see it only after `fence`."""
    signature = types.void(types.int64, types.int64)
    return signature, lambda _, builder, __, at: _stream(builder, _load(builder, at[0]), at[1])


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, builder, __, at: _prefetch(builder, at[0], 0)


@intrinsic
def fence(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def scan_lines(
    typing_context: Any, source: Any, target: Any, count: Any, coefficients: Any, exponent: Any, carry: Any
) -> Any:
    """`kernels._words` for whole lines, at addresses. Unless `target` is `source`, they are streamed there."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target, count, coefficients = arguments[:4]
        exponent, carry = (_splat(builder, value) for value in arguments[4:])
        total, flags = (cgutils.alloca_once_value(builder, _WORDS(0)) for _ in range(2))
        with cgutils.for_range(builder, count) as loop:
            offset = builder.mul(loop.index, count.type(LINE))
            words = _load(builder, builder.add(source, offset))
            factors = builder.load(builder.inttoptr(builder.add(coefficients, offset), _WORDS.as_pointer()), align=8)
            with builder.if_then(builder.icmp_unsigned("!=", source, target)):
                _stream(builder, words, builder.add(target, offset))
            low = builder.mul(*(builder.and_(each, _WORDS(0xFFFFFFFF)) for each in (words, factors)))
            high = builder.mul(*(builder.lshr(each, _WORDS(32)) for each in (words, factors)))
            builder.store(builder.add(builder.load(total), builder.add(low, high)), total)
            builder.store(builder.or_(builder.load(flags), builder.add(builder.and_(words, exponent), carry)), flags)
        results = [_reduce(builder, "add", total), _reduce(builder, "or", flags)]
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(types.uint64, 2)(*[types.int64] * 4, types.uint64, types.uint64), generate


def _prefetch(builder: Any, address: Any, offset: int) -> None:
    ahead = builder.inttoptr(builder.add(address, address.type(offset)), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _INT(0), _INT(3), _INT(1))


def _load(builder: Any, address: Any) -> Any:
    _prefetch(builder, address, _AHEAD)
    return builder.load(builder.inttoptr(address, _WORDS.as_pointer()), align=1)


def _stream(builder: Any, words: Any, address: Any) -> None:
    store = builder.store(words, builder.inttoptr(address, _WORDS.as_pointer()), align=LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_WORDS(0), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, _WORDS.count)(0))


def _reduce(builder: Any, operation: str, slot: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.{operation}.v8i64", _WORDS.element, builder.load(slot))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
