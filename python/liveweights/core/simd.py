"""Two operations for numba kernels that it cannot derive from a loop. They are plain LLVM, so any CPU runs them."""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic

LANES = 64


@intrinsic
def differing(typing_context: Any, left: Any, right: Any, start: Any) -> Any:
    """A mask whose bit i says whether two contiguous integer arrays differ at `start + i`, for i below LANES."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(left.dtype.bitwidth), LANES)

        def load(side: int) -> Any:
            data = context.make_array(signature.args[side])(context, builder, arguments[side]).data
            return builder.load(builder.bitcast(builder.gep(data, [arguments[2]]), vector.as_pointer()), align=1)

        return builder.bitcast(builder.icmp_unsigned("!=", load(0), load(1)), ir.IntType(LANES))

    return types.uint64(left, right, types.int64), generate


@intrinsic
def count_ones(typing_context: Any, mask: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
