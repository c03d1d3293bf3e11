import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Polars uses jemalloc on Linux")
def test_the_settings_hold_in_a_child_of_a_process_that_uses_polars():
    inherited = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:500,muzzy_decay_ms:1000,stats_print:true"}
    program = "from fabricscope.cli.allocators import keep_freed_memory; keep_freed_memory(); import polars"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | inherited, capture_output=True, text=True)
    assert "opt.dirty_decay_ms: 3000" in done.stderr
    assert "opt.oversize_threshold: 0" in done.stderr
