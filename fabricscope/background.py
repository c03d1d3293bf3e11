"""Work on other threads. What can wait gives way, so that an alert's path gets the cores first."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress


class Stage:
    """A step of a pipeline, which works on one batch while its caller prepares the next. A failure ends it."""

    def __init__(self, name: str, niceness: int = 0) -> None:
        self._thread = ThreadPoolExecutor(1, name, give_way, (niceness,))
        self._running = Future[None]()
        self._running.set_result(None)

    @property
    def busy(self) -> bool:
        return not self._running.done()

    def start(self, work: Callable[[], None]) -> None:
        """Waits for the work before it."""
        self.wait()
        self._running = self._thread.submit(work)

    def wait(self, only_if_done: bool = False) -> None:
        """Raises what made the work fail, and goes on raising it."""
        if (running := self._running).done() or not only_if_done:
            running.result()

    def close(self) -> None:
        self._thread.shutdown()


def give_way(niceness: int) -> None:
    """For the calling thread. Elsewhere than on Linux a priority is the whole process's, so nothing changes."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness)
