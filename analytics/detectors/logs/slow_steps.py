"""`tail_latency` from the step times that a trainer logs, for a job that reports no other timings."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, Finding, Reported, Snapshot
from fabricscope.analytics.detectors.jobs.parts import cost, events_query, hosts_and_nics
from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.state.logs.job_logs import JobLogs
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence, Root
from fabricscope.model.settings import Settings
from fabricscope.model.units import HOUR, format_duration

# The first steps compile kernels and fill caches.
_WARM_UP, _FEWEST_USUAL, _MOST_USUAL = 2, 5, 50


class Limits(Settings):
    slower_by: float = Field(1.5, gt=1)
    """Steps this many times as long as the job's first are slow."""
    steps: int = Field(5, ge=2)
    """So many logged steps in a row must be slow, as one checkpoint is not."""


@dataclass
class _Pace:
    """Of one start of a job."""

    last: Event
    seen: int = 0
    usual: list[int] = field(default_factory=list)
    slow: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_USUAL))
    """The latest steps, while all are slow."""
    since_ns: int = 0
    lost_ns: float = 0

    def add(self, event: Event, step_ns: int, limits: Limits) -> None:
        steps, self.last, self.seen = max(1, (event.step or 0) - (self.last.step or 0)), event, self.seen + 1
        if len(self.usual) >= _FEWEST_USUAL and step_ns >= limits.slower_by * (usual_ns := median(self.usual)):
            if not self.slow:
                self.since_ns, self.lost_ns = max(0, event.ts_ns - steps * step_ns), 0
            self.slow.append(step_ns)
            self.lost_ns += steps * (step_ns - usual_ns)
            return
        self.slow.clear()
        if self.seen > _WARM_UP and len(self.usual) < _MOST_USUAL:
            self.usual.append(step_ns)


class _Paces(dict[str, _Pace]):
    pass


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    paces, worst = snapshot.state(_Paces), dict[str, _Pace]()
    least = min(limits.steps, _MOST_USUAL)
    for event in events_in(snapshot.rows, "step"):
        if not event.job or not event.duration_ns or event.step is None or event.job in snapshot.jobs.by_name:
            continue
        pace = paces.get(event.job)
        if pace is None or event.step < (pace.last.step or 0) or event.attempt != pace.last.attempt:
            pace = paces[event.job] = _Pace(event)
        elif event.step == pace.last.step:
            continue
        before = replace(pace, slow=pace.slow.copy()) if len(pace.slow) >= least else None
        pace.add(event, event.duration_ns, limits)
        # Steps come in batches, within which a slow stretch may end.
        if slow := pace if len(pace.slow) >= least else before:
            worst[event.job] = slow
    for name in [name for name, pace in paces.items() if snapshot.fabric.now_ns - pace.last.ts_ns > HOUR]:
        del paces[name]
    going_on = {name: pace for name, pace in paces.items() if len(pace.slow) >= least}
    yield from (_finding(snapshot, name, pace) for name, pace in (worst | going_on).items())


def _finding(snapshot: Snapshot, job: str, pace: _Pace) -> Finding:
    log = snapshot.state(JobLogs).follow(snapshot.rows, snapshot.fabric.now_ns).by_name.get(job)
    placed, usual_ns, step_ns = snapshot.jobs.untimed.get(job), median(pace.usual), median(pace.slow)
    hosts = (log.hosts() if log else set()).union(placed.hosts.values() if placed else ())
    ranks = (log.size if log else None) or (placed.ranks if placed else 0)
    lost = cost(job, ranks, pace.lost_ns)
    return Finding(
        kind="tail_latency",
        layer="unknown",
        severity="warn",
        root=Root(job=job),
        key=("steps", job),
        sample=Sample(snapshot.fabric.now_ns, snapshot.beat_ns),
        summary=f"Job {job} has slowed from {format_duration(usual_ns)} a step to {format_duration(step_ns)}.",
        action="Unless its batches have grown, profile a few steps of every rank to see which one the others wait for.",
        evidence=(Evidence(what="step time", value=step_ns, unit="ns", normal=usual_ns),),
        query=events_query(job, "kind = 'step'"),
        missing=("Each rank's timings, which tell a slow GPU from a slow network.",),
        weight=0,
        samples_to_open=1,
        onset_ns=pace.since_ns,
        reported=Reported(
            since_ns=pace.since_ns,
            until_ns=pace.since_ns,
            hosts=hosts_and_nics(snapshot, hosts),
            are_suspects=False,
            cost=lost.model_copy(update={"slowdown": round(step_ns / usual_ns, 3)}),
        ),
    )


DETECTOR = Detector("slow_steps", Limits, ("events.step",), detect)
