"""Where the agent's rows go, and what it calls its job and host."""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Settings(NamedTuple):
    out: Path
    kafka: str | None
    topic: str
    kafka_options: dict[str, Any]
    job: str | None
    host: str

    @classmethod
    def of(cls, out: str | os.PathLike[str] | None, kafka: str | None, job: str | None) -> "Settings":
        """Arguments come before the environment."""
        given = os.environ.get
        kafka = kafka or (None if out else given("FABRICSCOPE_KAFKA"))
        if kafka and kafka.startswith("file:"):
            raise ValueError(f"{kafka} is no broker: set FABRICSCOPE_OUT to a folder, and run send --follow on that")
        options = given("FABRICSCOPE_KAFKA_OPTIONS") if kafka else None
        run_id = given("TORCHELASTIC_RUN_ID", "none")
        return cls(
            out=Path(out or given("FABRICSCOPE_OUT") or "fabricscope-agent").expanduser().absolute(),
            kafka=kafka,
            topic=given("FABRICSCOPE_TOPIC") or "telemetry",
            kafka_options=json.loads(Path(options).read_bytes()) if options else {},
            job=job or given("FABRICSCOPE_JOB") or given("SLURM_JOB_ID") or (None if run_id == "none" else run_id),
            host=given("FABRICSCOPE_HOST") or given("SLURMD_NODENAME") or socket.gethostname(),
        )


class Member(NamedTuple):
    """This process within its job."""

    rank: int
    n_ranks: int
    store: Any
    since_ns: int

    def names(self, job: str | None) -> tuple[str, int]:
        """The job and its attempt, which is the second at which its first rank began.

        A launcher's count of restarts would not do: it differs between nodes, and is 0 again at the next launch.
        """
        attempt = self.since_ns // 10**9
        # The store is gone only if the job has ended already.
        with suppress(RuntimeError):
            launch = (self.store.add("fabricscope/ranks", 1) - 1) // self.n_ranks  # a store may outlive a restart
            attempt = int(self.store.compare_set(f"fabricscope/attempt/{launch}", "", str(attempt)))
        return str(job or f"{Path(sys.argv[0]).stem}-{attempt}"), attempt
