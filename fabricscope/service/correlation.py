"""Joins the workers' digests into incidents, and runs what a store needs only one of: alerts and maintenance."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from fabricscope.analytics.alerts import Delivery, Dispatcher
from fabricscope.analytics.correlator import Correlator
from fabricscope.analytics.incidents.expiry import expiry_incident
from fabricscope.analytics.state.jobs.baselines import Baselines
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import WriterState
from fabricscope.ingest.store.incident_log import (
    CORRELATOR,
    cut_off_analysed,
    diagnosed_through,
    record_incidents,
    standing,
)
from fabricscope.ingest.store.incident_notes import Notes
from fabricscope.ingest.wire.digest_intake import DigestIntake
from fabricscope.ingest.wire.digest_tables import DIGEST_TABLES
from fabricscope.ingest.wire.topics import Layout
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch
from fabricscope.model.text import printable
from fabricscope.model.units import SECOND
from fabricscope.recorder import STATIC
from fabricscope.service.assignment import POLL_S, Assignment, is_behind
from fabricscope.service.maintenance import Maintenance

log = logging.getLogger(__name__)

_BASELINES = "job-baselines"


class Correlation(Assignment):
    def __init__(
        self, config: Config, store: Store, transport: Transport, layout: Layout, announce: Callable[[Incident], None]
    ) -> None:
        super().__init__("correlator")
        self._config, self._store, self._transport, self._announce = config, store, transport, announce
        self.layout, self._correlator = layout, Correlator(config.diagnosis)
        self._dispatcher = Dispatcher(store, config.alerts, transport, config.kafka)
        self._maintenance, self._incident_notes = Maintenance(store, config), Notes(store)
        self._static: Batch = {}
        self._versions: dict[str, int | None] = {}
        self._described: object = None
        self._written_ns = self._asked_ns = 0
        self._current_ns: int | None = None
        self.recorded_ns: int | None = None
        self.settled_ns: int | None = None
        self.heard_ns: int | None = None
        self.open: list[Incident] | None = None
        """Unknown until the store has been read."""
        self._notes: tuple[str, ...] = ()
        self.lost_messages = 0

    @property
    def catching_up(self) -> bool:
        return is_behind(self._current_ns)

    def facts(self) -> dict[str, Any]:
        """Its fields of the service's status."""
        return {
            "watermark_ns": self.recorded_ns or None,
            "settled_ns": self.settled_ns,
            "lost_messages": self.lost_messages,
            "detectors": dict(self._correlator.outcomes),
            **self._maintenance.outlook,
        }

    def deliveries(self) -> list[Delivery]:
        return self._dispatcher.deliveries()

    def begin(self, stack: ExitStack) -> None:
        self._claims = self._store.tables[INCIDENT_LOG.name].claim([CORRELATOR])
        self.recorded_ns = diagnosed_through(self._store)
        cut_off_analysed(self._store)
        stored = [entry.incident for entry in standing(self._store) if entry.analysis is None]
        self.open, self._known = [one for one in stored if one.state == "open"], {one.id for one in stored}
        since_ns = (self.recorded_ns or 0) - self._config.diagnosis.relapse_within
        self._may_relapse = [one for one in stored if one.state == "resolved" and one.last_seen_ns >= since_ns]
        self._dispatcher.set_catching_up(True)
        self._dispatcher.start()
        stack.callback(self._dispatcher.close)
        self._maintenance.start()
        stack.callback(self._maintenance.close)
        intake = DigestIntake(self._transport, self.layout, DIGEST_TABLES, self._store, self.recorded_ns or 0)
        self._intake, self._resumed = stack.enter_context(closing(intake)), False
        self._correlator.jobs.baselines = self._store.load(_BASELINES, Baselines) or Baselines()

    def turn(self) -> None:
        intake, correlator = self._intake, self._correlator
        intake.poll(POLL_S)
        if intake.described != self._described:
            self._described = intake.described
            self._describe()
        if not self._resumed:
            self._replay()
        else:
            changed = correlator.feed(*intake.release(intake.through_ns))
            changed += correlator.settle() if intake.idle else []
            changed += self._expiries()
            due = time.monotonic_ns() - self._written_ns >= self._config.pipeline.commit_every
            if changed or due or intake.idle:
                self._record(changed)
            if intake.idle and correlator.diagnosed_ns == BEFORE_ALL:  # so that the first rows do not wait for it
                correlator.ports.follow_cabling(time.time_ns())
            self.settled_ns = intake.current_ns if intake.idle else None
            self._current_ns = self._current_ns if intake.backlogged else intake.current_ns
            self.heard_ns = intake.heard_ns
            self.ready |= intake.idle or correlator.diagnosed_ns > BEFORE_ALL
        self._dispatcher.set_catching_up(self.catching_up)
        self._tell_assumptions()
        if time.monotonic_ns() - self._asked_ns >= SECOND:
            self.partitions, self._asked_ns = intake.partitions(), time.monotonic_ns()
            self.reachable = all(partition.end is not None for partition in self.partitions)

    def end(self, input_ended: bool) -> None:
        if self._resumed:
            self._record(self._correlator.settle(last=True) if input_ended else [])

    def _replay(self) -> None:
        """What was diagnosed before rebuilds the detectors' state, and raises nothing."""
        intake, correlator = self._intake, self._correlator
        diagnosed_ns = self.recorded_ns or BEFORE_ALL
        through_ns = min(intake.through_ns, diagnosed_ns) if intake.replaying else diagnosed_ns
        if diagnosed_ns > BEFORE_ALL:
            correlator.feed(*intake.release(through_ns, only_replayed=True))
        if not intake.replaying and not intake.backlogged:
            correlator.settle()
            correlator.tracker.resume(self.open or [], correlator.ports.interval_ns)
            correlator.tracker.remember(self._may_relapse)
            # What comes next is history only if the predecessor stopped long ago, or was itself behind.
            self._resumed, self._current_ns = True, intake.inherited_ns

    def _describe(self) -> None:
        versions = {name: self._store.version(name) for name in STATIC}
        changed = [name for name in STATIC if name not in self._static or versions[name] != self._versions[name]]
        for name in changed:
            rows = self._store.read(name)
            # A claim makes a new version too, and a large topology is slow to build.
            self._static[name] = before if (before := self._static.get(name, rows)).equals(rows) else rows
        self._versions = versions
        if changed:
            self._correlator.describe(dict(self._static))

    def _tell_assumptions(self) -> None:
        told, self._notes = self._notes, self._correlator.ports.wiring.topology.notes
        for text in self._notes:
            if text not in told:
                log.warning("%s", printable(text))

    def _expiries(self) -> list[Incident]:
        losses, self._intake.losses = self._intake.losses, []
        found = [(loss, expiry_incident(loss, self.recorded_ns or time.time_ns())) for loss in losses]
        new = {incident.id: (loss, incident) for loss, incident in found if incident.id not in self._known}
        self._known |= new.keys()
        self.lost_messages += sum(loss.next_offset - loss.first_offset for loss, _ in new.values())
        return [incident for _, incident in new.values()]

    def _record(self, changed: list[Incident]) -> None:
        correlator, changed = self._correlator, self._incident_notes.applied(changed)
        diagnosed_ns = max(correlator.diagnosed_ns, self.recorded_ns or 0)
        if changed or diagnosed_ns != self.recorded_ns:
            checkpoints = WriterState(self._claims, self._intake.checkpoints(diagnosed_ns, correlator.look_back_ns))
            if entries := record_incidents(self._store, changed, diagnosed_ns, checkpoints):
                self._dispatcher.wake(entries)
            self._store.save(_BASELINES, correlator.jobs.baselines)
        self.recorded_ns, self._written_ns = diagnosed_ns, time.monotonic_ns()
        self.open = [one for one in self._incident_notes.applied(correlator.tracker.open) if one.state == "open"]
        self._maintenance.diagnosed_ns = diagnosed_ns
        self._maintenance.broken_links = None if self.catching_up else correlator.ports.broken_links()
        for incident in changed:
            self._announce(incident)
