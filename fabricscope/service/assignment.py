"""One spell of duty, from an assignment until the next. All its state is built from the store, and ends with it."""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack

from fabricscope.model.errors import FabricscopeError
from fabricscope.model.status import PartitionStatus
from fabricscope.model.units import SECOND

POLL_S = 0.05
# Further behind the log than this, what is being diagnosed is history.
CATCHING_UP_NS = 30 * SECOND


def is_behind(current_ns: int | None) -> bool:
    return current_ns is None or time.time_ns() - current_ns > CATCHING_UP_NS


class InterruptedAssignmentError(FabricscopeError):
    """This assignment cannot go on, but a new one can, from what is stored."""


class Assignment(threading.Thread, ABC):
    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.stopping = threading.Event()
        self.failure: BaseException | None = None
        self.turned_s = time.monotonic()
        self.partitions: list[PartitionStatus] = []
        self.reachable = False
        """Kafka answered it last time."""
        self.ready = False
        """It has taken up its predecessor's state, and has dealt with some telemetry or found that there is none."""
        self._input_ended = False

    def run(self) -> None:
        try:
            with ExitStack() as stack:
                self.begin(stack)
                while not self.stopping.is_set():
                    self.turn()
                    self.turned_s = time.monotonic()
                self.end(self._input_ended)
        except BaseException as error:  # noqa: BLE001  raised again by the service's thread
            self.failure = error

    def stop(self, input_ended: bool = False) -> None:
        self._input_ended = input_ended
        self.stopping.set()
        self.join()

    @abstractmethod
    def begin(self, stack: ExitStack) -> None:
        """Claims come before any read, so that nothing is written behind this assignment's back."""

    @abstractmethod
    def turn(self) -> None: ...

    @abstractmethod
    def end(self, input_ended: bool) -> None:
        """Writes what is in hand. If the input has ended, nothing that is waiting will be completed."""
