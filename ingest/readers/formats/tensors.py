"""Sizes of PyTorch tensors, from the shapes and type names in traces and dumps."""

import math
from typing import Any

_BYTES = {
    **dict.fromkeys(("bool", "byte", "char", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int", "uint16"), 2),
    **dict.fromkeys(("float", "int", "unsigned int", "uint32"), 4),
    **dict.fromkeys(("double", "long", "long int", "long long", "uint64", "complexfloat"), 8),
    "complexdouble": 16,
}


def element_bytes(dtype: object) -> int | None:
    name = dtype.lower().removeprefix("c10::") if isinstance(dtype, str) else ""
    return 1 if name.startswith("float8") else _BYTES.get(name)


def total_bytes(shapes: Any, dtypes: Any) -> int | None:
    """None unless every shape and type is known."""
    if not (shapes and isinstance(shapes, list) and isinstance(dtypes, list) and len(shapes) == len(dtypes)):
        return None
    total = 0
    for shape, dtype in zip(shapes, dtypes, strict=True):
        size = element_bytes(dtype)
        if size is None or not isinstance(shape, list) or len(shape) > 64 or any(type(n) is not int for n in shape):
            return None
        total += math.prod(shape) * size
    return total
