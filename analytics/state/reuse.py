"""Findings and pause trees that have not changed since the previous snapshot are not made again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import ref

Made = TypeVar("Made")


class Reuse:
    def __init__(self, wiring: object, earlier: "Reuse | None" = None) -> None:
        """Keys have ports' ids, which hold only for one wiring."""
        self._wiring = ref(wiring)
        self._made: dict[Hashable, Any] = {}
        self._earlier: dict[Hashable, Any] = earlier._made if earlier and earlier._wiring() is wiring else {}

    def kept(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """The key says all that the result rests on."""
        if key not in self._made:
            self._made[key] = self._earlier[key] if key in self._earlier else make()
        made: Made = self._made[key]
        return made
