"""The messages of one partition in one poll, as columns. Many small ones then cost no object each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from fabricscope.ingest.kafka.base import Message


@dataclass(frozen=True, eq=False, repr=False)
class Messages(Sequence[Message]):
    """It reads, and compares, as a list of `Message` does."""

    data: bytes
    """Each value lies in it from its start to its stop. Other bytes may lie between them."""
    offsets: NDArray[np.int64]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]

    @classmethod
    def of(cls, messages: Iterable[tuple[int, bytes]]) -> "Messages":
        if isinstance(messages, Messages):
            return messages
        listed = list(messages)
        bounds = np.cumsum([0, *(len(value) for _, value in listed)], dtype=np.int64)
        offsets = np.array([offset for offset, _ in listed], np.int64)
        return cls(b"".join(value for _, value in listed), offsets, bounds[:-1], bounds[1:])

    def __len__(self) -> int:
        return len(self.offsets)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> "Messages": ...
    def __getitem__(self, index: int | slice) -> "Message | Messages":
        if isinstance(index, slice):
            return Messages(self.data, self.offsets[index], self.starts[index], self.stops[index])
        return Message(int(self.offsets[index]), self.data[self.starts[index] : self.stops[index]])

    def __iter__(self) -> Iterator[Message]:
        for offset, start, stop in zip(self.offsets.tolist(), self.starts.tolist(), self.stops.tolist(), strict=True):
            yield Message(offset, self.data[start:stop])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Messages) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{len(self)} messages{f' from offset {self.offsets[0]}' if self else ''}>"
