"""Numba compilation that keeps a function's type signature."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiled on first use and cached on disk. Other threads run meanwhile, and division follows NumPy's rules."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """A part of a compiled loop that is too long for the compiler to put in place unasked."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy")(function))
