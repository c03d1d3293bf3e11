"""Numba compilation that keeps a function's type signature. It is for the simulator and the capacity studies only."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiled on first use and cached on disk. Other threads run meanwhile, and division follows NumPy's rules."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
