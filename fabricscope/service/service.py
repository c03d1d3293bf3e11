"""One `run` process: it joins the store's consumer group, does the duties that it is assigned, and reports on them."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

from fabricscope.analytics.views.freshness import service_state
from fabricscope.config import Config
from fabricscope.ingest.collectors.polling import pollers
from fabricscope.ingest.collectors.relay import Relay
from fabricscope.ingest.counters.stream import Tally
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.kafka.base import Membership, Partition, Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.commits import FencedError, InDoubtError
from fabricscope.ingest.wire import Topics
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import UnavailableError
from fabricscope.model.incident import Incident
from fabricscope.model.status import Role, ServiceStatus
from fabricscope.model.units import SECOND
from fabricscope.service.api import Api
from fabricscope.service.assignment import POLL_S, Assignment, InterruptedAssignmentError, is_behind
from fabricscope.service.correlation import Correlation
from fabricscope.service.metrics import MetricsServer
from fabricscope.service.worker import Worker

log = logging.getLogger(__name__)

Duty = TypeVar("Duty", bound=Assignment)

# Long enough for the group to tell a member that was fenced off of its new assignment.
_RETRY_S = 2
_MOST_FENCINGS = 3
_CHECK_TOPICS_S = 30
# A status is a sign of life, so none is given while an assignment has been stuck for this long.
_STUCK_S = 20
_PATIENCE_NS = 30 * SECOND
_WITHOUT_THE_OTHER = {
    Role.WORKER: "no correlator is running, so nothing is diagnosed, and neither Prometheus nor Slurm is polled",
    Role.CORRELATOR: "no worker is running, so nothing is stored or diagnosed",
}


class Service:
    """Kafka assigns the shards, as partitions of `digests`, and the correlator, as the partition of `incidents`."""

    def __init__(
        self,
        config: Config,
        store: Store,
        transport: Transport,
        worker_id: str | None = None,
        metrics: MetricsServer | None = None,
        announce: Callable[[Incident], None] = lambda incident: None,
        role: Role = Role.ALL,
    ) -> None:
        self._config, self._store, self._transport = config, store, transport
        self._metrics, self._announce, self._role = metrics, announce, role
        if metrics:
            metrics.api = Api(store, config, metrics.on_loopback)
        place = hashlib.sha256(os.fsencode(store.location)).hexdigest()[:8]
        self.worker_id, self._group = worker_id or f"worker-{place}", f"{config.kafka.consumer_group}.{place}"
        self.tally = Tally()
        self._relay: Relay | None = None
        if config.readers.relays:
            self._relay = Relay(
                transport, config.kafka, config.readers, store, self.worker_id, role is not Role.CORRELATOR
            )
            self._relay.scrape(on=False)
        self._pollers = pollers(transport, config.kafka, config.readers, store)
        self._topics, self._store_id = Topics(config.kafka), store.tables[INCIDENT_LOG.name].identity()
        self._layout = self._topics.layout(transport)
        self._worker: Worker | None = None
        self._correlation: Correlation | None = None
        self._generation = self._fencings = 0
        self._patient, self._ready = True, False
        self._missing = _WITHOUT_THE_OTHER.get(role)
        self._staffed = False
        """It has its assignment, and an assignment for each duty."""
        self._retry_s = self._reported_s = self._looked_s = 0.0
        self._heard_ns: int | None = None
        self._started_ns = self._busy_ns = time.time_ns()

    def run(self, stop: threading.Event, idle_ns: Callable[[], int | None] = lambda: None) -> None:
        """Until `stop` is set, or until there has been nothing to read for `idle_ns()`, if that gives a time."""
        wanted = {Role.WORKER: [self._topics.digests], Role.CORRELATOR: [self._topics.incidents]}
        topics = wanted.get(self._role, [self._topics.digests, self._topics.incidents])
        with ExitStack() as stack:
            stack.enter_context(self._store.checkpoints.apart())
            membership = stack.enter_context(closing(self._transport.join(topics, self._group, self.worker_id)))
            stack.callback(self._report, membership, running=False)
            stack.callback(self._stop_assignments)
            if self._relay:
                self._relay.start()
                stack.callback(self._relay.close)
            for poller in self._pollers:
                poller.start()
                stack.callback(poller.close)
            while not stop.wait(POLL_S):
                self._follow(*membership.assignment())
                self._note_activity()
                if time.monotonic() - self._reported_s >= 1:
                    self._report(membership)
                    self._miss_the_other_role()
                if (limit_ns := idle_ns()) is not None and self._idle_for(limit_ns):
                    self._stop_assignments(input_ended=True)
                    break
            self._stop_assignments()
            for assignment in self._assignments:
                self._raise_failure(assignment)

    @property
    def _assignments(self) -> list[Assignment]:
        return [assignment for assignment in (self._worker, self._correlation) if assignment]

    def _follow(self, generation: int, assigned: frozenset[Partition]) -> None:
        if generation != self._generation:
            self._generation, self._fencings = generation, 0
        shards = frozenset(one.number for one in assigned if one.topic == self._topics.digests)
        correlates = Partition(self._topics.incidents, 0) in assigned
        if self._relay:
            self._relay.scrape(on=correlates)
        for poller in self._pollers:
            poller.active = correlates
        if time.monotonic() - self._looked_s >= _CHECK_TOPICS_S and any(
            assignment.reachable for assignment in self._assignments
        ):
            self._look_at_topics()
        worker, correlation = self._worker, self._correlation
        self._worker = self._kept(worker, bool(worker and (worker.shards, worker.layout) == (shards, self._layout)))
        self._correlation = self._kept(
            correlation, bool(correlates and correlation and correlation.layout == self._layout)
        )
        wanting = (shards and not self._worker) or (correlates and not self._correlation)
        self._staffed = generation > 0 and not wanting
        if not wanting or time.monotonic() < self._retry_s or not self._look_at_topics():
            return
        self._busy_ns, shared = time.time_ns(), (self._config, self._store, self._transport, self._layout)
        if shards and not self._worker:
            self._worker = Worker(*shared, shards, self.tally, self._store_id, self._relayed_ns)
            self._worker.start()
        if correlates and not self._correlation:
            self._correlation = Correlation(*shared, self._announce)
            self._correlation.start()

    def _relayed_ns(self) -> int:
        return self._relay.through_ns if self._relay else AFTER_ALL

    def _kept(self, assignment: Duty | None, wanted: bool) -> Duty | None:
        if assignment is None or (wanted and assignment.is_alive()):
            return assignment
        assignment.stop()
        self._raise_failure(assignment)
        if assignment.failure and wanted:
            self._fencings += isinstance(assignment.failure, FencedError)
            if self._fencings >= _MOST_FENCINGS:
                raise UnavailableError(
                    f"{self._store.location}: a service outside the group {self._group} keeps taking the store over. "
                    "Workers of one store need the same --store, --kafka and kafka settings"
                )
            log.warning("%s; starting again from what is stored", assignment.failure)
            self._retry_s = time.monotonic() + _RETRY_S
        return None

    def _look_at_topics(self) -> bool:
        """They may have gained partitions, or been made again."""
        self._looked_s = time.monotonic()
        try:
            self._layout = self._topics.layout(self._transport)
        except UnavailableError as error:
            log.warning("%s; trying again", error)
            return False
        return True

    def _raise_failure(self, assignment: Assignment) -> None:
        if assignment.failure and not isinstance(
            assignment.failure, FencedError | InDoubtError | InterruptedAssignmentError
        ):
            raise assignment.failure

    def _stop_assignments(self, input_ended: bool = False) -> None:
        for assignment in self._assignments:
            assignment.stop(input_ended)

    def _note_activity(self) -> None:
        heard = (
            assignment.heard_ns
            for assignment in (self._worker, self._correlation)
            if assignment and assignment.heard_ns
        )
        self._heard_ns = max((self._heard_ns or 0, *heard)) or None
        self._busy_ns = max(self._busy_ns, self._heard_ns or 0)
        if self._relay:
            self._relay.check()
            self._busy_ns = self._busy_ns if self._relay.idle else time.time_ns()
        for poller in self._pollers:
            poller.check()
            self._busy_ns = self._busy_ns if poller.idle else time.time_ns()

    def _idle_for(self, limit_ns: int) -> bool:
        """A worker is not done until the correlator, wherever it runs, has seen the end of every shard."""
        if (
            not self._staffed
            or time.time_ns() - self._busy_ns < limit_ns
            or (self._worker and not self._worker.drained)
        ):
            return False
        correlators = [self._correlation] if self._correlation else self._store.statuses()
        settled = any((one.settled_ns or 0) >= max(self._started_ns, self._heard_ns or 0) for one in correlators)
        alone = self._correlation and self._worker and len(self._worker.shards) == self._layout.shards
        if not (settled or alone) and self._patient and time.time_ns() - self._busy_ns > limit_ns + _PATIENCE_NS:
            log.warning("nothing is left to read here; waiting for the correlator, or for workers of the other shards")
            self._patient = False
        return settled

    def _miss_the_other_role(self) -> None:
        """Says once, after the others have had time to start, what a process with half of the work is waiting for."""
        now_ns = time.time_ns()
        if self._missing is None or now_ns - self._started_ns < _PATIENCE_NS:
            return
        alive = (one for one in self._store.statuses() if service_state(one, now_ns) in ("running", "catching up"))
        if not any(one.correlator if self._role is Role.WORKER else one.shards for one in alive):
            log.warning("%s", self._missing)
        self._missing = None

    def _report(self, membership: Membership, running: bool = True) -> None:
        worker, correlation = self._worker, self._correlation
        if running and any(time.monotonic() - assignment.turned_s > _STUCK_S for assignment in self._assignments):
            return
        partitions = [partition for assignment in self._assignments for partition in assignment.partitions]
        behind = (worker and is_behind(worker.current_ns)) or (correlation and correlation.catching_up)
        status = ServiceStatus(
            worker_id=self.worker_id,
            running=running,
            updated_ns=time.time_ns(),
            last_message_ns=self._heard_ns,
            catching_up=bool(behind) or not self._staffed,
            shards=sorted(worker.shards) if worker else [],
            correlator=correlation is not None,
            partitions=partitions,
            rows=dict(self.tally.rows),
            late_rows=self.tally.late_rows,
            counter_resets=self.tally.resets,
            clocks_ahead_ns=worker.clock_offsets if worker else {},
            **(correlation.facts() if correlation else {}),
        )
        self._store.save_status(status)
        self._reported_s = time.monotonic()
        membership.report({Partition(one.topic, one.partition): one.position for one in partitions})
        # The first report to the metrics is what makes /readyz pass.
        self._ready |= self._staffed and all(assignment.ready for assignment in self._assignments)
        if self._metrics and self._ready:
            self._metrics.update(
                status,
                correlation.open if correlation else None,
                worker.recent_tails if worker else None,
                correlation.deliveries() if correlation else (),
            )
