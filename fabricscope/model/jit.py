"""Numba compilation that keeps a function's type signature."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compiled on first use and cached on disk. Other threads run meanwhile, and division follows NumPy's rules."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """A part of a compiled loop that is too long for the compiler to put in place unasked."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy")(function))


class _FirstCompilation(event.Listener):
    def __init__(self, tell: Callable[[], object]) -> None:
        self._untold = [tell]

    def on_start(self, _: event.Event) -> None:
        if self._untold:
            self._untold.pop()()

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def on_first_compilation(tell: Callable[[], object]) -> Iterator[None]:
    """Code that is loaded from the cache does not count."""
    with event.install_listener("numba:compile", _FirstCompilation(tell)):
        yield
