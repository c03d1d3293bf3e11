"""The finding of a hang that a job's logs tell of, with what its timings or dumps add."""

from dataclasses import replace

from fabricscope.analytics.detectors.finding import Finding, Reported, Snapshot
from fabricscope.analytics.detectors.jobs.hang_wording import Facts, wording
from fabricscope.analytics.detectors.jobs.parts import cost, events_query, hosts_and_nics
from fabricscope.analytics.state.jobs.blame import Blame
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.logs.failure import Failure, failure_of
from fabricscope.analytics.state.logs.job_logs import JobLog, JobLogs
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Evidence, Root

_LOGS_KNOW_BEST = ("crashed", "unreachable", "unresponsive")


class LoggedHangs:
    """A job is judged again only when it has logged something."""

    def __init__(self) -> None:
        self._judged: dict[str, tuple[tuple[int, ...], Finding | None]] = {}

    def findings(self, snapshot: Snapshot) -> dict[str, Finding]:
        judged, self._judged = self._judged, {}
        for name, log in snapshot.state(JobLogs).follow(snapshot.rows, snapshot.fabric.now_ns).troubled.items():
            job = snapshot.jobs.by_name.get(name) or snapshot.jobs.untimed.get(name)
            for step in job.steps.latest(1) if job else ():
                log.ran_at(step.start_ns)
            state = log.revision, job.snapshots if job else 0, snapshot.last
            if name in judged and judged[name][0] == state:
                self._judged[name] = judged[name]
            else:
                failure = failure_of(log, snapshot.last)
                self._judged[name] = state, failure and _finding(snapshot, log, failure, job)
        return {name: finding for name, (_, finding) in self._judged.items() if finding}


def _with_timings(logged: Blame, timed: Blame) -> Blame:
    """Timings and dumps see every collective, and logs see what happened to a process."""
    if logged.reason == "mismatch" and timed.reason != "mismatch":
        return logged._replace(ranks=logged.ranks & timed.ranks or logged.ranks)
    if timed.reason == "mismatch" or (timed.ranks and logged.reason not in _LOGS_KNOW_BEST):
        return timed
    return logged._replace(at=logged.at or timed.at)


def _finding(snapshot: Snapshot, log: JobLog, failure: Failure, job: Job | None) -> Finding:
    blame, members, waiting, missing = failure.blame, failure.members, len(failure.waiting), failure.missing
    hosts, size = (job.hosts if job else {}) | members.hosts, max(len(failure.everyone), job.ranks if job else 0)
    if job and job.waiting:
        blame, waiting = _with_timings(blame, job.wait.blame), max(waiting, job.wait.waiting)
        missing = tuple(text for text in missing if "Flight Recorder" not in text and "job's size" not in text)
    suspects = {hosts.get(rank) for rank in blame.ranks} if blame.device is None else {blame.device}
    host = next(iter(suspects)) if len(suspects) == 1 else None
    whole_host = len(blame.ranks) > 1 and blame.ranks == {rank for rank, name in hosts.items() if name == host}
    waited_ns = failure.waited_ns
    told = wording(blame, Facts(log.name, host, whole_host, size, waiting, waited_ns))
    evidence = (
        ("time in the collective", waited_ns, "ns"),
        ("ranks waiting", waiting, "count"),
        ("processes whose retries ran out", failure.reporters, "count"),
    )
    finding = Finding(
        kind="hang",
        layer=told.layer,
        severity=failure.severity,
        root=Root(
            job=log.name,
            ranks=tuple(sorted(blame.ranks)),
            device=host,
            gpu=members.gpus.get(min(blame.ranks)) if host and len(blame.ranks) == 1 else None,
        ),
        key=("job", log.name),
        sample=Sample(snapshot.fabric.now_ns, snapshot.beat_ns),
        summary=told.summary,
        action=told.action,
        evidence=tuple(Evidence.model_validate({"what": w, "value": v, "unit": u}) for w, v, u in evidence if v),
        query=events_query(log.name, "kind NOT IN ('step', 'joined', 'address')"),
        missing=tuple(text for text in missing if not (hosts and text.startswith("The ranks' hosts"))),
        weight=0,
        samples_to_open=1,
        onset_ns=failure.since_ns,
        lost_share=1 if job and job.waiting and job.measured else None,
        in_transfers=told.in_transfers,
    )
    known = log.hosts().union(hosts.values())
    # Of a single connection that failed, either end may be at fault. An address that no host has claimed may be any.
    places = failure.ends if len(failure.ends) == 2 else {name for name in suspects if name}
    pinned = bool(places) and None not in suspects and places <= known
    anywhere = bool(blame.device) and blame.device not in known
    reported = Reported(
        since_ns=failure.since_ns,
        until_ns=failure.until_ns,
        hosts=hosts_and_nics(snapshot, () if anywhere else places if pinned else known),
        are_suspects=pinned,
        cost=cost(log.name, size or failure.reporters, waited_ns if size and failure.severity == "page" else 0),
    )
    return replace(finding, reported=reported)
