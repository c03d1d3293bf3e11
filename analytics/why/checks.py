"""What the data clears, and what it lacks. A part is cleared only by rows from this job's hosts and time."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from fabricscope.analytics.detectors.jobs.hang_wording import ranks_text
from fabricscope.analytics.detectors.jobs.job_tails import NO_COUNTERS
from fabricscope.analytics.detectors.registry import FABRIC
from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.why.blows import SLACK_NS, Blow
from fabricscope.analytics.why.run import Run
from fabricscope.analytics.why.wording import listed
from fabricscope.model.text import plural
from fabricscope.model.topology import natural_key
from fabricscope.model.units import HOUR, format_duration

UNPLACED = "The job's hosts, from sacct or a log with NCCL_DEBUG=INFO, to tie faults and counters to it."
# Fewer give a detector no baseline to compare with.
_FEWEST_STEPS, _FEWEST_COLLECTIVES, _FEWEST_LOGGED_STEPS = 5, 10, 12
_COVERED_SHARE, _POLLS_AT_ENDS, _HOSTS_SHOWN = 0.9, 3, 3
_NETWORK_SIGNALS = {
    "pauses": ("queues.paused_fraction", "queues.pausing_fraction", "queues.pfc_rx_per_s", "ports.xmit_wait_per_s"),
    "congestion": ("queues.ecn_fraction", "queues.peak_bytes", "queues.depth_bytes"),
    "drops": ("queues.drops", "priorities.ingress_dropped"),
    "link errors": ("ports.errors", "ports.uncorrected"),
    "link state": ("ports.up", "ports.transitions"),
}


class Check(NamedTuple):
    cleared: str = ""
    lacks: str = ""
    """What to collect."""
    is_whole: bool = False
    """It would have shown a fault of its kind at any time of the run."""


def checks_of(run: Run, blows: list[Blow]) -> dict[str, Check]:
    """By what they are about. What a fault was found in is not cleared."""
    kinds, lead = {blow.incident.kind for blow in blows}, blows[0] if blows else None
    checks = {"log": _log(run, kinds, lead), "timings": _timings(run, blows)}
    span = Window(lead.incident.start_ns, lead.incident.last_seen_ns) if lead else run.span
    if kinds.isdisjoint(FABRIC) and not any(blow.incident.layer == "fabric" for blow in blows):
        checks["network"] = _network(run, span)
    if "gpu_fault" not in kinds:
        checks["gpus"] = _gpus(run, span, lead and lead.incident.root.device)
    return checks


def _log(run: Run, kinds: set[str], lead: Blow | None) -> Check:
    if not run.events and run.steps.is_empty():
        return Check(lacks="The job's log, from every rank, best with NCCL_DEBUG=INFO.")
    if run.alarms:
        blamed = lead.incident.root.ranks if lead and lead.incident.root.job == run.name else ()
        members = run.members(run.alarms[-1].ts_ns)
        waited = {rank for one in run.alarms if one.kind == "timeout" and (rank := members.rank_of(one)) is not None}
        if blamed and (victims := waited - set(blamed)):
            return Check(f"The timeout on {ranks_text(victims)} is an effect, not the cause.")
        return Check()
    timed = run.steps["duration_ns"].drop_nulls()
    if len(timed) >= _FEWEST_LOGGED_STEPS and not kinds:
        pace = f"{plural(len(timed), 'logged step')} took {format_duration(timed.sort()[len(timed) // 2])} as a rule"
        return Check(f"Log: no timeout or crash. Its {pace}, with no lasting slowdown.", is_whole=True)
    lacks = "The log up to its end: a hang shows only once PyTorch's timeout has run out, by default after 10 minutes."
    return Check() if "hang" in kinds else Check("Log: no timeout or crash.", "" if kinds else lacks)


def _timings(run: Run, blows: list[Blow]) -> Check:
    timings, kinds = run.timings, {blow.incident.kind for blow in blows}
    if timings.ranks < 2 or (timings.steps < _FEWEST_STEPS and timings.collectives < _FEWEST_COLLECTIVES):
        if any(blow.stopped for blow in blows):
            return Check()
        return Check(lacks="Each rank's timings over 20 steps or more, as in profiler traces, to find a slow rank.")
    among = f"{plural(timings.ranks, 'rank')} over " + (
        plural(timings.steps, "step") if timings.steps else plural(timings.collectives, "collective")
    )
    if not any(blow.is_proven for blow in blows):
        return Check(f"Timings: no hang, slow rank or lasting slowdown among {among}.", is_whole=True)
    if kinds.isdisjoint({"straggler", "gpu_fault", "hang"}) and timings.steps >= _FEWEST_STEPS:
        return Check(f"Timings: no rank was steadily slower than its peers, among {among}.")
    return Check()


def _network(run: Run, span: Window | None) -> Check:
    lacks = NO_COUNTERS
    if span is None:
        return Check(lacks=lacks)
    near = _last_hour(span)
    seen = [
        name
        for name, columns in _NETWORK_SIGNALS.items()
        if any(
            run.records.has(table, column, _around(near)) for table, _, column in (c.partition(".") for c in columns)
        )
    ]
    if not seen:
        return Check(lacks=lacks)
    if not (hosts := run.hosts(near)):
        return Check(lacks=UNPLACED)
    heard = {device for table in ("queues", "ports") for device in _heard(run, table, near)}
    watched = {run.host_of(name) for name in heard} | {host for host, at, _ in run.ports_of(hosts) if at in heard}
    gaps = [
        one for one in run.records.incidents if one.layer == "telemetry" and _overlaps(one.start_ns, one.end_ns, span)
    ]
    if hosts - watched:
        return Check(
            lacks=lacks if hosts.isdisjoint(watched) else f"Counters of {_some(hosts - watched)} for that time."
        )
    found = f"Network: nothing that held it up, by the counters of {listed(seen)}."
    if gaps:
        return Check(f"{found} Some were not recorded.", f"The counters that are missing. {gaps[0].summary}")
    return _for_how_long(run, found, span, "queues", "ports")


def _gpus(run: Run, span: Window | None, suspect: str | None) -> Check:
    hosts = run.hosts(_last_hour(span)) if span else set()
    heard = {run.host_of(name) for name in _heard(run, "gpus", _last_hour(span))} if span and hosts else set()
    if span and hosts and hosts <= heard:
        found = f"GPUs: no hardware error or throttling that held it up, on its {plural(len(hosts), 'host')}."
        return _for_how_long(run, found, span, "gpus")
    if suspect and (host := run.host_of(suspect)) in hosts:
        if host in heard:
            return Check(f"GPUs: no hardware error or throttling on {host}.")
        hosts = {host}
    where = _some(hosts - heard) if hosts else "the job's hosts"
    return Check(lacks=f"The kernel log (journalctl -k) or dcgm-exporter's metrics of {where}, to check the GPUs.")


def _for_how_long(run: Run, found: str, span: Window, *tables: str) -> Check:
    """Hosts are looked up in the last hour only, and the rest goes by the files' times."""
    ranges = [one for store in run.records.stores for table in tables if (one := store.time_range(table))]
    unseen_ns = min(first for first, _ in ranges) - span.start_ns
    if span.length_ns <= HOUR or unseen_ns <= (1 - _COVERED_SHARE) * span.length_ns:
        return Check(found, is_whole=True)
    return Check(found, f"The same for the first {format_duration(unseen_ns)}, which the data does not cover.")


def _heard(run: Run, table: str, window: Window) -> Iterator[str]:
    """The devices whose samples cover the window."""
    rows = run.records.query(
        f"""SELECT device, min(ts_ns - interval_ns) AS first_ns, max(ts_ns) AS last_ns, avg(interval_ns) AS poll_ns
            FROM {table} WHERE interval_ns > 0 GROUP BY device""",
        _around(window),
    )
    covered = pl.min_horizontal("last_ns", window.end_ns) - pl.max_horizontal("first_ns", window.start_ns)
    slack = pl.min_horizontal(_POLLS_AT_ENDS * pl.col("poll_ns"), window.length_ns / 2)
    yield from rows.filter(covered + slack >= _COVERED_SHARE * window.length_ns)["device"]


def _last_hour(span: Window) -> Window:
    return Window(max(span.start_ns, span.end_ns - HOUR), span.end_ns)


def _around(window: Window) -> Window:
    return Window(window.start_ns, window.end_ns + SLACK_NS)


def _overlaps(start_ns: int, end_ns: int | None, span: Window) -> bool:
    return start_ns <= span.end_ns and (end_ns is None or end_ns >= span.start_ns)


def _some(hosts: set[str]) -> str:
    names = sorted(hosts, key=natural_key)
    rest = len(names) - _HOSTS_SHOWN
    return listed([*names[:_HOSTS_SHOWN], plural(rest, "more host")] if rest > 1 else names)
