"""A child process that cannot outlive this one, even when this one is killed."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Ctrl-C reaches the whole process group. The child ignores it, so that its clients can finish before it is stopped.
_DEAF = 'trap "" INT; exec "$@"'
# The pipe closes without a line only when this process has died.
_GUARD = 'trap "" INT TERM HUP; read -r line || kill -9 "$0"'


@contextmanager
def tethered(command: Sequence[str], log: Path, grace_s: float = 15) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` with its output in `log`. On leaving, it gets SIGTERM and `grace_s` to stop."""
    with log.open("wb") as output:
        child = subprocess.Popen(
            ["/bin/sh", "-c", _DEAF, "sh", *command], stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    guard = None
    try:
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(child.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        yield child
    finally:
        try:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace_s)
        finally:
            child.kill()
            child.wait()
            if guard:
                guard.communicate(b"\n")
