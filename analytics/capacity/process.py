"""A capacity check in another process, so that it holds up no alert, and gives its memory back."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO, cast

from fabricscope.analytics.capacity.outlook import Answer, Request
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.units import format_duration

CHECK = sys.executable, "-P", "-m", "fabricscope.analytics.capacity.check"
# Polars and Arrow each keep freed memory for a while, which the other then cannot use.
_FREE_SOON = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:200,muzzy_decay_ms:0", "MIMALLOC_PURGE_DELAY": "100"}
ENVIRONMENT = _FREE_SOON | {"OPENBLAS_NUM_THREADS": "1"}
"""A check multiplies no dense matrices, and idle threads spin."""


class CheckProcess:
    """It reads the topology while it waits to be asked. It ends by itself, also if the service is killed."""

    def __init__(self, store: str) -> None:
        # Files, since a full pipe would hold up whoever writes to it.
        self._question, self._answer, self._errors = (tempfile.TemporaryFile() for _ in range(3))  # noqa: SIM115
        self.request: Request | None = None
        self._process = subprocess.Popen(
            [*CHECK, store, f"/dev/fd/{self._question.fileno()}"],
            stdin=subprocess.PIPE,
            stdout=self._answer,
            stderr=self._errors,
            pass_fds=[self._question.fileno()],
            env=os.environ | ENVIRONMENT,
            process_group=0,  # so that Ctrl-C reaches only the service, which then stops it
        )
        self.pid = self._process.pid

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def keep_to_idle_cores(self) -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                os.sched_setscheduler(self.pid, os.SCHED_IDLE, os.sched_param(0))

    def ask(self, request: Request) -> None:
        self.request = request
        self._question.write(request.model_dump_json().encode())
        self._question.seek(0)
        cast(IO[bytes], self._process.stdin).close()

    def answer(self) -> Answer:
        with self._question, self._answer as answer, self._errors as errors, self._process:
            answer.seek(0)
            errors.seek(0)
            if (status := self._process.wait()) == -signal.SIGPROF and self.request:
                problem = (
                    f"N+1 headroom and ECN drift are unknown: a check was stopped after capacity.max_cpu, which is "
                    f"{format_duration(self.request.settings.max_cpu)}. Raise it, or run `fabricscope whatif` on "
                    "another machine"
                )
                return Answer(problems=[problem])
            if status:
                said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise FabricscopeError(f"its process ended with status {status}: {said or 'it may be out of memory'}")
            return Answer.model_validate_json(answer.read())

    def stop(self) -> None:
        with self._question, self._answer, self._errors, self._process:
            self._process.kill()
