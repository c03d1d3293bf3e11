"""Lets a compiled loop ask for memory before it needs it. The ports of a spine lie far apart, each a cache miss."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

AHEAD = 12
"""How many turns of a loop cover the wait."""
_CACHE_LINE = 64


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        entry = builder.gep(data, [context.cast(builder, arguments[1], index, types.intp)])
        start, word = builder.bitcast(entry, cgutils.voidptr_t), ir.IntType(32)
        fetch = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [start.type, word, word, word]), "llvm.prefetch.p0"
        )
        size = context.get_abi_sizeof(data.type.pointee)
        for offset in (*range(0, size, _CACHE_LINE), size - 1) if size > 8 else (0,):
            # For reading, into every level of cache, as data.
            builder.call(fetch, [builder.gep(start, [word(offset)]), word(0), word(3), word(1)])

    return types.void(array, index), generate


prefetch = cast(Callable[[Any, Any], None], intrinsic(_prefetch))
"""`prefetch(array, index)`, of a contiguous array, counted as if it were flat. An index beyond its end does no harm."""
