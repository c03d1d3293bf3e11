"""The streaming service: reads the topics, stores and diagnoses, and keeps alerts, metrics and its status going."""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from analytics.alerts import Dispatcher
from analytics.diagnosis.jobs import Baselines
from analytics.metrics import MetricsServer
from fabricmodel.derived_tables import INCIDENT_LOG
from fabricmodel.incident import Incident
from fabricmodel.status import PartitionStatus, ServiceStatus
from fabricmodel.tables import REJECTS, TABLES
from fabricmodel.units import SECOND
from fabricscope.chores import Chores
from fabricscope.config import Config
from fabricscope.pipeline import Pipeline
from ingest.event_time import BEFORE_ALL
from ingest.intake import Intake
from ingest.relay import Relay
from ingest.store import Store
from ingest.store.delta import Marks
from ingest.store.incident_log import diagnosed_through, record_incidents
from ingest.transport.base import Transport

_POLL_S = 0.1
_ROWS_A_COMMIT = 1_000_000
# Further behind the log than this, what is being diagnosed is history.
_CATCHING_UP_NS = 30 * SECOND
_CLAIM, _BASELINES = "service", "job-baselines"


class Service:
    """A store has one service at a time: a new one claims it, and the one before stops at its next write."""

    def __init__(
        self,
        config: Config,
        store: Store,
        transport: Transport,
        worker_id: str | None = None,
        metrics: MetricsServer | None = None,
        announce: Callable[[Incident], None] = lambda incident: None,
    ) -> None:
        self._config, self._store, self._transport = config, store, transport
        self._metrics, self._announce = metrics, announce
        self.worker_id = worker_id or f"worker-{hashlib.sha256(os.fsencode(store.location)).hexdigest()[:8]}"
        self._dispatcher = Dispatcher(store, config.alerts, transport, config.kafka)
        self._chores = Chores(store, config)
        relays = config.readers.relays
        self._relay = Relay(transport, config.kafka, config.readers, store, self.worker_id) if relays else None
        # Claims come before any read, so that nothing is written behind this service's back.
        self._claims = {name: store.tables[name].claim([_CLAIM]) for name in (*TABLES, REJECTS.name, INCIDENT_LOG.name)}
        self.pipeline = Pipeline(config, store)
        self._intake = Intake(transport, config.kafka, store, self.worker_id, config.pipeline.lateness)
        self._committed = self._intake.progress()
        self._busy_ns = time.monotonic_ns()
        self._recorded_ns: int | None = None
        self._written_ns = self._reported_ns = 0
        self._caught_up_ns: int | None = None
        self._goal: tuple[int, list[PartitionStatus]] = (0, [])

    def run(self, stop: threading.Event, idle_ns: Callable[[], int | None] = lambda: None) -> None:
        """Until `stop` is set, or until there has been nothing to read for `idle_ns()`, if that gives a time."""
        with ExitStack() as stack:
            stack.enter_context(closing(self._intake))
            stack.callback(self._report, running=False)
            self._dispatcher.set_catching_up(True)
            self._dispatcher.start()
            stack.callback(self._dispatcher.close)
            self._chores.start()
            stack.callback(self._chores.close)
            if self._relay:
                self._relay.start()
                stack.callback(self._relay.close)
            self._resume()
            while not stop.is_set():
                self._turn()
                if (limit_ns := idle_ns()) is not None and self._idle_for(limit_ns):
                    self._finish()
                    return
            self._commit([])

    @property
    def _catching_up(self) -> bool:
        return self._caught_up_ns is None or time.monotonic_ns() - self._caught_up_ns > _CATCHING_UP_NS

    def _idle_for(self, limit_ns: int) -> bool:
        return self._intake.drained and time.monotonic_ns() - self._busy_ns >= limit_ns

    def _resume(self) -> None:
        self.pipeline.correlator.jobs.baselines = self._store.load(_BASELINES, Baselines) or Baselines()
        self._recorded_ns = diagnosed_through(self._store)
        still_open = [incident for incident in self._store.incidents() if incident.state == "open"]
        self._commit(self.pipeline.resume(self._recorded_ns or 0, still_open))

    def _turn(self) -> None:
        if self._relay:
            self._relay.check()
        heard_ns, batch = self._intake.heard_ns, self._intake.poll(_POLL_S)
        if self._intake.heard_ns != heard_ns or (self._relay and not self._relay.idle):
            self._busy_ns = time.monotonic_ns()
        changed = self.pipeline.push(batch, self._intake.through_ns)
        if self._idle_for(self._config.pipeline.lateness):
            changed += self.pipeline.correlator.settle()
        now_ns = time.monotonic_ns()
        due = now_ns - self._written_ns >= self._config.pipeline.commit_every
        if changed or due or self.pipeline.unwritten_rows >= _ROWS_A_COMMIT:
            self._commit(changed)
        self._follow_backlog(now_ns)
        if now_ns - self._reported_ns >= SECOND:
            self._report()

    def _follow_backlog(self, now_ns: int) -> None:
        """Under a steady flow the end always moves on, so the goal is where it was a moment ago."""
        set_ns, ends = self._goal
        known = ends and all(partition.end is not None for partition in ends)
        if not known or self._intake.has_passed(ends):
            self._caught_up_ns = set_ns if known else self._caught_up_ns
            self._goal = now_ns, self._intake.partitions()
        self._dispatcher.set_catching_up(self._catching_up)

    def _finish(self) -> None:
        changed = self.pipeline.push(self._intake.finish(), BEFORE_ALL)
        self._commit(changed + self.pipeline.correlator.settle(last=True))
        self._dispatcher.set_catching_up(False)

    def _commit(self, changed: list[Incident]) -> None:
        """Rows before incidents: after a crash between the two, the incidents are found again from the rows."""
        progress = self._intake.progress()
        moved = {name: offsets for name, offsets in progress.items() if offsets != self._committed[name]}
        self.pipeline.write({name: Marks(self._claims[name], moved.get(name, {})) for name in progress})
        self._committed, self._written_ns = progress, time.monotonic_ns()
        correlator = self.pipeline.correlator
        diagnosed_ns = max(correlator.diagnosed_ns, self._recorded_ns or 0)
        if changed or diagnosed_ns != self._recorded_ns:
            record_incidents(self._store, changed, diagnosed_ns, self._claims[INCIDENT_LOG.name])
            self._store.save(_BASELINES, correlator.jobs.baselines)
            self._recorded_ns = diagnosed_ns
        if changed:
            self._dispatcher.wake()
        for incident in changed:
            self._announce(incident)

    def _report(self, running: bool = True) -> None:
        correlator, streams, outlook = self.pipeline.correlator, self.pipeline.streams.values(), self._chores.outlook
        status = ServiceStatus(
            worker_id=self.worker_id,
            running=running,
            updated_ns=time.time_ns(),
            last_message_ns=self._intake.heard_ns,
            watermark_ns=self._recorded_ns or None,
            catching_up=self._catching_up,
            partitions=self._intake.partitions(),
            rows=dict(self.pipeline.rows),
            late_rows=self.pipeline.late_rows,
            counter_resets=sum(stream.resets for stream in streams),
            detectors=correlator.outcomes,
            **outlook,
        )
        self._store.save_status(status)
        self._reported_ns = time.monotonic_ns()
        if self._metrics:
            self._metrics.update(
                status, correlator.tracker.open, self.pipeline.recent_tails, self._dispatcher.deliveries()
            )
