"""Has the memory allocators keep what one batch frees for the next. Fresh memory costs page faults."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_JEMALLOC = "_RJEM_MALLOC_CONF"
# Blocks over the threshold would be given back at once.
_JEMALLOC_OPTIONS = "dirty_decay_ms:3000,narenas:1,oversize_threshold:0"


def keep_freed_memory() -> None:
    """Call it before Polars and Arrow are imported, which is when theirs are set up."""
    # A parent that imports Polars leaves its own options here. Of two values for one, the last holds.
    os.environ[_JEMALLOC] = ",".join(filter(None, [os.environ.get(_JEMALLOC), _JEMALLOC_OPTIONS]))
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "3000")
    if platform.libc_ver()[0] == "glibc":
        # Arrow and NumPy then use what the other has freed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        # One arena, since one thread frees what another took.
        sizes = {_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**28, _M_TOP_PAD: 2**24, _M_ARENA_MAX: 1}
        for option, size in sizes.items():
            ctypes.CDLL(None).mallopt(option, size)
