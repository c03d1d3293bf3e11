"""Threads whose work can wait, so that an alert's path gets the cores first."""

import os
import sys
import threading
from contextlib import suppress


def give_way(niceness: int) -> None:
    """For the calling thread. Elsewhere than on Linux a priority is the whole process's, so nothing changes."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness)
