import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabricscope.background import give_way


def niceness():
    return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_only_the_calling_thread_gives_way():
    before = niceness()
    with ThreadPoolExecutor(1, initializer=give_way, initargs=(3,)) as pool:
        assert (pool.submit(niceness).result(), niceness()) == (min(19, before + 3), before)
