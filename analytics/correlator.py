"""Steps through event time, shows a snapshot of each tick to the detectors, and hands their findings to the tracker."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fabricscope.analytics.detectors.finding import Finding, Snapshot
from fabricscope.analytics.detectors.registry import DETECTORS
from fabricscope.analytics.detectors.rules import RuleWindow
from fabricscope.analytics.incidents.tracker import Tracker
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.gaps import LONGEST_DOUBT_NS
from fabricscope.analytics.state.jobs.arrivals import Timings
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.analytics.state.logs.event import due_times
from fabricscope.analytics.state.ports.ports import OF_PORTS, PortState
from fabricscope.analytics.state.probes import Probes
from fabricscope.analytics.state.reuse import Reuse
from fabricscope.analytics.state.worker.digester import signals_in
from fabricscope.analytics.state.worker.watcher import PortWatcher
from fabricscope.ingest.counters.rates import slow_interval
from fabricscope.ingest.counters.series import SeriesIndex, filled
from fabricscope.ingest.event_time.times import BEFORE_ALL, event_times
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.digest_tables import DEVICE_SUMMARIES, DIGEST_TABLES, FOR_RULES, PORT_TABLES
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import COLLECTIVES, DEVICES, EVENTS, LINKS, PLACEMENT, PROBES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND

log = logging.getLogger(__name__)

# A tick's work, and so an alert's delay, grows with the devices polled in it. With more than these, it is halved.
_POLLS_A_TICK = 12_000
# A silence of more polls than this is evaluated before it ends, so that it is seen as a gap.
_GAP_POLLS = 3
# Rows that are late by up to this many ticks join the next snapshot. One of their own would show half a tick.
_LATE_TICKS = 5
_LOOK_BACK_POLLS = 20


class Correlator:
    """Snapshots lie on a grid of event time, so the result does not depend on how rows were batched."""

    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self.ports, self.jobs, self.probes = PortState(settings.lossless_queues), Jobs(), Probes()
        self.tracker = Tracker(settings)
        self.outcomes = {detector.name: "not_enough_data" for detector in DETECTORS}
        """Each detector's outcome at the latest snapshot."""
        self.summary = dict(self.outcomes)
        """Each one's gravest outcome so far."""
        self.diagnosed_ns = BEFORE_ALL
        self._rules = [RuleWindow(rule) for rule in settings.rules]
        self._pairs, self._reuse, self._slow_ns = SeriesIndex(PROBES), Reuse(self.ports.wiring), SECOND
        self._watcher: PortWatcher | None = None
        self._static: Batch = {}
        self._new_rows: list[Batch] = []
        self._states: dict[Any, Any] = {}
        self._signals: set[str] = set()
        self._now_ns = self._recorded_ns = self._paced_ns = BEFORE_ALL
        self._due_ns: int | None = None
        """The end of the tick whose rows have not been evaluated yet."""

    @property
    def tick_ns(self) -> int:
        """Slow polls are spread over their interval, so they are evaluated as they come."""
        longest_ns = self._settings.evaluate_every
        if (interval_ns := self.ports.interval_ns) <= longest_ns:
            return interval_ns
        polls = len(self.ports.devices) * longest_ns // interval_ns
        return longest_ns // 2 if polls > _POLLS_A_TICK else longest_ns

    @property
    def look_back_ns(self) -> int:
        """How much of the ports' past rebuilds what the detectors know."""
        of_rules = (rule.window * (rule.windows_to_open + 1) for rule in self._settings.rules)
        return max([_LOOK_BACK_POLLS * self._slow_ns, LONGEST_DOUBT_NS + 3 * self._slow_ns, *of_rules])

    def describe(self, static: Batch) -> None:
        """Takes the tables that describe the cluster, whole."""
        self._static = static
        self.ports.describe(static)
        self.jobs.place(static.get(PLACEMENT.name, PLACEMENT.empty()))
        self._signals.update(*(signals_in(name, frame) for name, frame in static.items()))

    def feed(self, digest: Digest, through_ns: int) -> list[Incident]:
        """No more rows are expected up to `through_ns`. Returns the incidents that changed."""
        self._signals |= digest.signals
        batch, changed = self._in_order(self._upgraded(digest.rows), digest.resuming), list[Incident]()
        if DEVICE_SUMMARIES.name in batch:
            self._slow_ns = slow_interval(batch[DEVICE_SUMMARIES.name], 0.95) or self._slow_ns
        self.ports.expect(batch, self._now_ns)
        if COLLECTIVES.name in batch:
            self._timings = Timings.of(batch[COLLECTIVES.name])
        for end_ns, first_ns, last_ns, parts in _ticks(batch, self.tick_ns):
            if self.diagnosed_ns - _LATE_TICKS * self.tick_ns <= first_ns <= last_ns <= self.diagnosed_ns:
                end_ns = self._due_ns or (self.diagnosed_ns // self.tick_ns + 1) * self.tick_ns
            if self._due_ns is not None and end_ns != self._due_ns:
                changed += self.evaluate()
            self._recorded_ns = max(self._recorded_ns, _recorded_until(batch, parts))
            self._paced_ns = max(self._paced_ns, last_ns) if parts.keys() != {EVENTS.name} else self._paced_ns
            if self._now_ns > BEFORE_ALL and first_ns - self._now_ns > _GAP_POLLS * self.ports.interval_ns:
                self._now_ns = first_ns - 1
                changed += self.evaluate()
            self._now_ns, self._due_ns = max(self._now_ns, last_ns), end_ns
            for name, part in parts.items():
                self._apply(name, batch[name], part)
        if self._due_ns is not None and self._due_ns <= through_ns:
            changed += self.evaluate()
        return changed

    def settle(self, last: bool = False) -> list[Incident]:
        """Evaluates a tick that is not over, since its sources have gone quiet; `last` if for good."""
        changed = self.evaluate(last) if self._due_ns is not None or (last and self._now_ns > BEFORE_ALL) else []
        changed += self.tracker.end_with(self.jobs.end(self._now_ns, last), self._now_ns)
        return changed + self.tracker.refresh(self._now_ns) if last else changed

    def evaluate(self, last: bool = False) -> list[Incident]:
        now_ns = self._now_ns
        fabric = self.ports.fabric(now_ns, self.diagnosed_ns, self._signals)
        self.jobs.update(now_ns, paced_ns := min(self._paced_ns, now_ns))
        self._reuse, rows, self._new_rows = Reuse(fabric.wiring, self._reuse), concat(self._new_rows), []
        state = fabric, self._reuse, self.jobs, self.probes, self._settings.pauses
        times = self.tick_ns, min(self._recorded_ns, now_ns), paced_ns
        snapshot = Snapshot(*state, *times, rows, self._states, self.tracker.is_restored, last)
        findings: list[Finding] = []
        for detector in DETECTORS:
            if detector.can_run(self._signals):
                limits = getattr(self._settings.detectors, detector.name)
                findings += self._run(detector.name, partial(detector.findings, snapshot, limits))
        for window in [window for window in self._rules if window.is_due(now_ns) or last]:
            findings += self._run(f"rule {window.rule.name}", partial(window.findings, now_ns, self._static, last))
        changed = self.tracker.observe(snapshot, findings)
        self.ports.remember(fabric, self.tracker.abnormal_ports)
        self.probes.learn()
        self.diagnosed_ns, self._due_ns = now_ns, None
        return changed

    def _upgraded(self, rows: Batch) -> Batch:
        """Digests of an earlier release have every port's samples, so a worker's part is done here."""
        if not (whole := {name: rows[name].fill_nan(None) for name in PORT_TABLES if name in rows}):
            return rows
        links, devices = self._static.get(LINKS.name, LINKS.empty()), self._static.get(DEVICES.name)
        self._watcher = self._watcher or PortWatcher(Topology.build(links, devices))
        watched = {name: DIGEST_TABLES[name].complete(one) for name, one in self._watcher.watch(whole).items()}
        return concat([watched, {name: one for name, one in rows.items() if name not in whole}])

    def _in_order(self, rows: Batch, resuming: bool) -> Batch:
        """With their `event_ns`. Rows without a time join the last."""
        if PROBES.name in rows:
            probes, newer = self._pairs.admit(rows[PROBES.name])
            rows = rows | {PROBES.name: probes.filter(newer) if resuming else probes}
        times = {name: event_times(DIGEST_TABLES[name], frame) for name, frame in rows.items() if frame.height}
        latest_ns, ordered = max([self._now_ns, 0, *(int(ns.max()) for ns in times.values())]), {}
        if EVENTS.name in times and not self._rules:  # whose windows need each row in its time
            times[EVENTS.name] = due_times(rows[EVENTS.name], times[EVENTS.name])
        for name, ns in times.items():
            frame = rows[name].hstack([event_ns := pl.Series("event_ns", np.where(ns == BEFORE_ALL, latest_ns, ns))])
            # Each shard's rows are in order already, and NumPy's stable sort merges such runs.
            ordered[name] = frame if event_ns.is_sorted() else frame[np.argsort(event_ns.to_numpy(), kind="stable")]
        return ordered

    def _run(self, name: str, detect: Callable[[], Iterable[Finding]]) -> list[Finding]:
        try:
            findings = list(detect())
        except Exception as error:
            if self.summary.get(name) != "error":
                log.error(
                    "%s failed, and the others carry on: %s", name, error, exc_info=not isinstance(error, InputError)
                )
            self.outcomes[name] = self.summary[name] = "error"
            return []
        self.outcomes[name] = "finding" if findings else "healthy"
        if self.summary.get(name) not in ("finding", "error"):
            self.summary[name] = self.outcomes[name]
        return findings

    def _apply(self, name: str, rows: pl.DataFrame, part: slice) -> None:
        if name in OF_PORTS:
            self.ports.add(name, part, self._now_ns, self.diagnosed_ns)
            return
        if name == COLLECTIVES.name:
            self.jobs.add(self._timings.part(part))
        elif name == PROBES.name:
            self.probes.add(rows[part], self._pairs.keys)
        elif not name.startswith(FOR_RULES):
            self._new_rows.append({name: rows[part]})
        for window in self._rules:
            window.add(name.removeprefix(FOR_RULES), rows[part])


def _ticks(batch: Batch, tick_ns: int) -> Iterator[tuple[int, int, int, dict[str, slice]]]:
    """Each tick that has rows: its end, its first and last event time, and its part of each table."""
    times, done = {name: rows["event_ns"].to_numpy() for name, rows in batch.items()}, dict.fromkeys(batch, 0)
    while waiting := [int(times[name][at]) for name, at in done.items() if at < len(times[name])]:
        end_ns = -(-min(waiting) // tick_ns) * tick_ns
        stops = {name: int(times[name].searchsorted(end_ns, "right")) for name in times}
        parts = {name: slice(done[name], stop) for name, stop in stops.items() if stop > done[name]}
        yield end_ns, min(waiting), max(int(times[name][stops[name] - 1]) for name in parts), parts
        done = stops


def _recorded_until(batch: Batch, parts: dict[str, slice]) -> int:
    """A log that goes on for longer than the counters shows no gap in them."""
    paced = [name for name in parts if name != COLLECTIVES.name and DIGEST_TABLES[name].shape != "events"]
    times = [batch[name]["event_ns"][parts[name].stop - 1] for name in paced]
    if COLLECTIVES.name in parts:
        times.append(filled(batch[COLLECTIVES.name]["start_ns"][parts[COLLECTIVES.name]], BEFORE_ALL).max())
    return int(max(times, default=BEFORE_ALL))
