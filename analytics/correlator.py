"""Steps through event time, shows each snapshot to every detector, and hands their findings to the tracker."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fabricscope.analytics.detectors.finding import Finding, Snapshot
from fabricscope.analytics.detectors.registry import DETECTORS
from fabricscope.analytics.detectors.rules import RuleWindow
from fabricscope.analytics.incidents.tracker import Tracker
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.jobs.jobs import Jobs
from fabricscope.analytics.state.ports.digest import signals_in
from fabricscope.analytics.state.ports.fabric import SIGNALS
from fabricscope.analytics.state.ports.ports import PortWatch
from fabricscope.analytics.state.probes import Probes
from fabricscope.ingest.counters.rates import slow_interval
from fabricscope.ingest.counters.series import SeriesIndex, filled
from fabricscope.ingest.event_time.times import BEFORE_ALL, event_times
from fabricscope.ingest.wire.digest import Digest
from fabricscope.model.errors import InputError
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import COLLECTIVES, PLACEMENT, PROBES, TABLES
from fabricscope.model.units import SECOND

log = logging.getLogger(__name__)

# Slow polls are spread over their interval, so they are looked at as they come.
LONGEST_TICK_NS = SECOND
# A look's work, and so an alert's delay, grows with its samples. With more than these, the tick is halved.
_SAMPLES_A_TICK = 2**17
# A silence of more ticks than this is looked at before it ends, so that it is seen as a gap.
_GAP_TICKS = 3
# Rows that are late by up to this many ticks join the next look. One of their own would show half a tick.
_LATE_TICKS = 5
_LEAST_LOOK_BACK_SAMPLES, _MOST_LOOK_BACK_SAMPLES, _LOOK_BACK_ROWS = 4, 20, 5_000_000


class Correlator:
    """Snapshots lie on a grid of event time, so the result does not depend on how rows were batched."""

    def __init__(self, settings: DiagnosisSettings) -> None:
        self._settings = settings
        self.ports, self.jobs, self.probes = (
            PortWatch(settings.lossless_queues, settings.pauses.deep_queue),
            Jobs(),
            Probes(),
        )
        self.tracker = Tracker(settings)
        self.outcomes = {detector.name: "not_enough_data" for detector in DETECTORS}
        """Each detector's outcome at the latest snapshot."""
        self.summary = dict(self.outcomes)
        """Each one's gravest outcome so far."""
        self.diagnosed_ns = BEFORE_ALL
        self._rules = [RuleWindow(rule) for rule in settings.rules]
        self._indexes = {name: SeriesIndex(TABLES[name]) for name in (*SIGNALS, PROBES.name)}
        self._slow_ns: dict[str, int] = {}
        self._static: Batch = {}
        self._new_rows: list[Batch] = []
        self._states: dict[Any, Any] = {}
        self._signals: set[str] = set()
        self._now_ns = self._recorded_ns = BEFORE_ALL
        self._due_ns: int | None = None
        """The end of the tick whose rows have not been looked at yet."""

    @property
    def tick_ns(self) -> int:
        if (interval_ns := self.ports.interval_ns) <= LONGEST_TICK_NS:
            return interval_ns
        samples = sum(map(len, self._indexes.values())) * LONGEST_TICK_NS // interval_ns
        return LONGEST_TICK_NS // 2 if samples > _SAMPLES_A_TICK else LONGEST_TICK_NS

    @property
    def look_back_ns(self) -> int:
        """How much of the ports' past rebuilds what the detectors know. It is less where that would take long."""
        series = sum(map(len, self._indexes.values()))
        samples = min(_MOST_LOOK_BACK_SAMPLES, max(_LEAST_LOOK_BACK_SAMPLES, _LOOK_BACK_ROWS // max(1, series)))
        of_rules = (rule.window * (rule.windows_to_open + 1) for rule in self._settings.rules)
        return max([samples * max(self._slow_ns.values(), default=SECOND), *of_rules])

    def describe(self, static: Batch) -> None:
        """Takes the tables that describe the cluster, whole."""
        self._static = static
        self.ports.describe(static)
        self.jobs.place(static.get(PLACEMENT.name, PLACEMENT.empty()))
        self._signals.update(*(signals_in(name, frame) for name, frame in static.items()))

    def feed(self, digest: Digest, through_ns: int) -> list[Incident]:
        """No more rows are expected up to `through_ns`. Returns the incidents that changed."""
        self._signals |= digest.signals
        batch = {name: self._numbered(name, rows, digest.resuming) for name, rows in digest.rows.items()}
        batch = {name: rows for name, rows in batch.items() if rows.height}
        series = {name: index.keys for name, index in self._indexes.items()}
        self.ports.expect(batch, series)
        changed: list[Incident] = []
        late_ns = _LATE_TICKS * min(self.ports.interval_ns, LONGEST_TICK_NS)
        for end_ns, first_ns, last_ns, rows in self._ticks(batch):
            if self.diagnosed_ns - late_ns <= first_ns <= last_ns <= self.diagnosed_ns:
                end_ns = self._due_ns or (self.diagnosed_ns // self.tick_ns + 1) * self.tick_ns
            if self._due_ns is not None and end_ns != self._due_ns:
                changed += self.look()
            self._recorded_ns = max(self._recorded_ns, _recorded_until(rows))
            if self._now_ns > BEFORE_ALL and first_ns - self._now_ns > _GAP_TICKS * self.ports.interval_ns:
                self._now_ns = first_ns - 1
                changed += self.look()
            self._now_ns, self._due_ns = max(self._now_ns, last_ns), end_ns
            self._apply(rows, series)
        if self._due_ns is not None and self._due_ns <= through_ns:
            changed += self.look()
        return changed

    def settle(self, last: bool = False) -> list[Incident]:
        """Looks at a tick that is not over, since its sources have gone quiet; `last` if for good."""
        changed = self.look(last) if self._due_ns is not None or (last and self._now_ns > BEFORE_ALL) else []
        return changed + self.tracker.refresh(self._now_ns) if last else changed

    def look(self, last: bool = False) -> list[Incident]:
        fabric = self.ports.fabric(self._now_ns, self.diagnosed_ns)
        self.jobs.update(self._now_ns)
        self.ports.memory.observe(fabric)
        pauses, recorded_ns = self._settings.pauses, min(self._recorded_ns, self._now_ns)
        rows, self._new_rows = concat(self._new_rows), []
        snapshot = Snapshot(
            fabric,
            self.ports.memory,
            self.jobs,
            self.probes,
            pauses,
            self.tick_ns,
            recorded_ns,
            rows,
            self._states,
            last,
        )
        findings: list[Finding] = []
        for detector in DETECTORS:
            if detector.can_run(self._signals):
                limits = getattr(self._settings.detectors, detector.name)
                findings += self._run(detector.name, partial(detector.detect, snapshot, limits))
        for window in [window for window in self._rules if window.is_due(self._now_ns) or last]:
            findings += self._run(
                f"rule {window.rule.name}", partial(window.findings, self._now_ns, self._static, last)
            )
        changed = self.tracker.observe(snapshot, findings)
        self.ports.learn(snapshot, self.tracker.abnormal_ports)
        self.probes.learn()
        self.diagnosed_ns, self._due_ns = self._now_ns, None
        return changed

    def _numbered(self, table: str, rows: pl.DataFrame, only_new: bool) -> pl.DataFrame:
        if table in SIGNALS and (slow_ns := slow_interval(rows, 0.95)):
            self._slow_ns[table] = slow_ns
        if table not in self._indexes:
            return rows
        rows, newer = self._indexes[table].admit(rows)
        rows = rows.filter(newer) if only_new else rows
        # From here on a series goes by its id, and sorting names is slow.
        keys = () if self._rules else TABLES[table].series_keys
        return _in_order(rows[[name for name in rows.columns if name not in keys]], "ts_ns")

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

    def _apply(self, rows: Batch, series: Mapping[str, pl.DataFrame]) -> None:
        for name, frame in rows.items():
            if name == COLLECTIVES.name:
                self.jobs.add(frame)
            elif name == PROBES.name:
                self.probes.add(frame, series[name])
            elif name in SIGNALS:
                self.ports.add(name, frame, self.diagnosed_ns + 1)
            else:
                self._new_rows.append({name: frame})
            for window in self._rules:
                window.add(name, frame)

    def _ticks(self, batch: Batch) -> Iterator[tuple[int, int, int, Batch]]:
        """Each tick that has rows: its end, its first and last event time, and its rows. Untimed rows join the last."""
        tick_ns, timed = self.tick_ns, {}
        times = {name: event_times(TABLES[name], frame) for name, frame in batch.items()}
        latest = max([self._now_ns, 0, *(int(ns.max()) for ns in times.values())])
        for name, ns in times.items():
            frame = batch[name].hstack([pl.Series("event_ns", np.where(ns == BEFORE_ALL, latest, ns))])
            timed[name] = _in_order(frame, "event_ns")
            times[name] = timed[name]["event_ns"].to_numpy()
        done = dict.fromkeys(times, 0)
        while waiting := [int(times[name][at]) for name, at in done.items() if at < len(times[name])]:
            end_ns = -(-min(waiting) // tick_ns) * tick_ns
            stops = {name: int(np.searchsorted(times[name], end_ns, "right")) for name in times}
            rows = {name: timed[name][done[name] : stop] for name, stop in stops.items() if stop > done[name]}
            yield end_ns, min(waiting), max(int(times[name][stops[name] - 1]) for name in rows), rows
            done = stops


def _recorded_until(rows: Batch) -> int:
    """A log that goes on for longer than the counters shows no gap in them."""
    paced = {name: frame for name, frame in rows.items() if TABLES[name].shape != "events"}
    times = (frame["start_ns" if name == COLLECTIVES.name else "event_ns"] for name, frame in paced.items())
    return max((int(filled(one, BEFORE_ALL).max()) for one in times), default=BEFORE_ALL)


def _in_order(rows: pl.DataFrame, time: str) -> pl.DataFrame:
    # Each shard's rows are in order already, and NumPy's stable sort merges such runs.
    return rows if rows[time].is_sorted() else rows[np.argsort(rows[time].to_numpy(), kind="stable")]
