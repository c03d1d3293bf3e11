"""The three health rules, and the verdict: is it the network, where, and what to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from fabricscope.analytics.audit.rules.oversubscription import severity_of, switch_capacities
from fabricscope.analytics.audit.subject import Subject
from fabricscope.analytics.lossless import SEEN_PFC, configured_lossless, recorded_lossless_queues
from fabricscope.analytics.sql.window import TIMED
from fabricscope.analytics.tails import MIN_DURATIONS
from fabricscope.analytics.views import jobs
from fabricscope.analytics.views.freshness import Freshness
from fabricscope.analytics.views.period import Period
from fabricscope.model.incident import Incident, kind_name
from fabricscope.model.tables import SWITCH_SETTINGS
from fabricscope.model.text import plural
from fabricscope.model.topology import Floats
from fabricscope.model.units import MINUTE, SECOND, US, format_duration, format_time

Status = Literal["healthy", "degraded", "warning", "unknown", "resolved"]

_TAILS, _LOSS = "Tail ratio, P99/P50", "Lossless drops"
_LAYERS = {
    "fabric": "It is the network",
    "host": "It is a host, not the switches",
    "compute": "It is compute, not the network",
    "application": "It is the program, not the network",
    "telemetry": "Telemetry is missing",
    "unknown": "The cause is not clear",
}


@dataclass(frozen=True)
class Indicator:
    name: str
    status: Status
    value: str
    detail: str
    word: str | None = None
    """In place of the status's own name."""


@dataclass(frozen=True)
class Verdict:
    status: Status
    headline: str
    detail: str
    incident: Incident | None = None


def tail_rule(period: Period, current: bool, incidents: Sequence[Incident] = ()) -> Indicator:
    """Of the worst collective: in the newest window if `current`, and otherwise in the worst window of the range."""
    # A collective that never ends has no duration, so the ratio of a stalled job would look fine.
    suspects = {job.job for one in incidents if one.state == "open" for job in one.jobs if job.is_stalled}
    if current and suspects and (stalled := sorted(suspects & jobs.waiting(period))):
        who = f"{stalled[0]} finishes" if len(stalled) == 1 else f"{len(stalled)} jobs finish"
        return Indicator(_TAILS, "warning", "stalled", f"{who} no collective")
    reading = _worst_tail(period, current)
    # Nor do the jobs that report timings speak for one that is hit and reports none.
    unmeasured = sorted({job for one in incidents if one.state == "open" or not current for job in one.unmeasured_jobs})
    if unmeasured and reading.status == "healthy":
        who = f"{unmeasured[0]} is" if len(unmeasured) == 1 else f"{len(unmeasured)} jobs are"
        return replace(reading, status="unknown", detail=f"{reading.detail}. {who} hit, but not measured")
    return reading


def _worst_tail(period: Period, current: bool) -> Indicator:
    name, rows = _TAILS, jobs.tails_over_time(period)
    timed = not rows.is_empty()
    rows = rows if timed else jobs.tails(period)
    judged = rows.filter(pl.col("status") != "unknown")
    if judged.is_empty():
        return Indicator(
            name, "unknown", "no data", f"Fewer than {MIN_DURATIONS} timings" if rows.height else "No job timings"
        )
    if current and timed:
        ago, width = period.window.end_ns - pl.col("end_ns"), pl.col("end_ns") - pl.col("start_ns")
        recent = judged.filter(ago <= pl.max_horizontal(MINUTE, 2 * width))
        if recent.is_empty():
            return Indicator(
                name, "unknown", "no data", f"No timings for {format_duration(judged.select(ago.min()).item())}"
            )
        judged = recent.filter(pl.col("start_ns") == pl.max("start_ns").over("job", "communicator", "op", "bytes"))
    worst = judged.sort("ratio").row(-1, named=True)
    when = (
        f", {'latest' if current else 'worst'} {format_duration(worst['end_ns'] - worst['start_ns'])}" if timed else ""
    )
    ratio = f"{worst['ratio']:.2f}" if worst["ratio"] < 10 else f"{worst['ratio']:,.0f}"
    return Indicator(name, worst["status"], f"{ratio}\N{MULTIPLICATION SIGN}", f"{worst['job']} {worst['op']}{when}")


def loss_rule(period: Period) -> Indicator:
    """As for the detectors, a queue is lossless if it is configured so or has seen PFC."""
    name = _LOSS
    if not (period.has("queues", "drops") or period.has("priorities", "ingress_dropped")):
        by_port = period.has("ports", "discards")
        return Indicator(
            name, "unknown", "no data", "Discards are not counted by queue" if by_port else "No drop counters"
        )
    drops = period.query(
        "SELECT device, port, queue, sum(drops)::BIGINT AS n FROM (SELECT device, port, queue, drops FROM queues "
        "UNION ALL SELECT device, port, queue, ingress_dropped FROM priorities) WHERE drops > 0 GROUP BY ALL"
    )
    settings, usual = period.store.read(SWITCH_SETTINGS.name), recorded_lossless_queues(period.store)
    lossless = configured_lossless(drops, settings, usual)
    drops, others = drops.filter(lossless), drops.filter(~lossless)
    if others.height:
        listed = ", ".join(map(str, others["queue"].unique().sort()))
        paused = f"({SEEN_PFC} OR greatest(pfc_rx_per_s, pfc_tx_per_s, paused_fraction, pausing_fraction) > 0)"
        seen = period.query(f"SELECT DISTINCT device, port, queue FROM queues WHERE queue IN ({listed}) AND {paused}")
        drops = pl.concat([drops, others.join(seen, on=seen.columns, how="semi")])
    drops = drops.sort("n", "device", "port")
    if drops.is_empty():
        return Indicator(name, "healthy", "0", "No packet lost in this range")
    worst = drops.row(-1, named=True)
    return Indicator(name, "warning", f"{drops['n'].sum():,}", f"Most at {worst['device']}:{worst['port']}")


def link_speeds(period: Period) -> Floats:
    """Of each link: its nominal speed, or else the highest that its ports report in the range. NaN if neither."""
    topology = period.topology
    nominal = topology.speed_gbps[::2]
    if not (np.isnan(nominal).any() and period.has("ports", "speed_gbps")):
        return nominal
    reported = period.query("SELECT device, port, max(speed_gbps) AS gbps FROM ports WHERE speed_gbps > 0 GROUP BY ALL")
    ends = topology.ports.join(reported, on=["device", "port"], how="left", maintain_order="left")["gbps"].to_numpy()
    return np.where(np.isnan(nominal), np.fmin(ends[::2], ends[1::2]), nominal)


def oversubscription_rule(period: Period) -> Indicator:
    """Capacity down over capacity up, at the worst switch that has both."""
    name = "Oversubscription"
    if not period.topology.n_ports:
        return Indicator(name, "unknown", "no data", "No topology")
    switches = switch_capacities(Subject(period.topology, reported_gbps=link_speeds(period)))
    judged = switches.filter(~pl.col("unknown"), pl.col("below") > 0, pl.col("above") > 0)
    unknown = switches["unknown"].sum()
    lacking = f"A link's speed is missing at {unknown:,} of {plural(switches.height, 'switch')}"
    if judged.is_empty():
        return Indicator(name, "unknown", "no data", lacking if unknown else "No switch has links both up and down")
    ratios = judged["below"] / judged["above"]
    device, below, above = judged.select("device", "below", "above").row(ratios.arg_max() or 0)
    status = severity_of(below, above, allowed=1)
    ratio = f"{round(below / above, 2):g}:1"
    if status:
        return Indicator(name, status, ratio, f"Worst at {device}" + f". {lacking}" * bool(unknown))
    if unknown:
        return Indicator(name, "unknown", "unknown", lacking)
    return Indicator(name, "healthy", ratio, "Non-blocking, as cabled")


def age_reading(fresh: Freshness) -> Indicator:
    name, age = "Data age", "no data" if fresh.age_ns is None else format_duration(max(fresh.age_ns, 0))
    if fresh.mode == "live":
        return Indicator(name, "healthy", age, "Since the newest sample", "live")
    if fresh.streaming:
        return Indicator(name, "warning", age, fresh.why, fresh.mode)
    return Indicator(
        name, "unknown", age, "A recording" if fresh.mode == "recording" else "Nothing has arrived", "not live"
    )


def title(incident: Incident) -> str:
    """`pause storm at host6:p1`."""
    kind, root = kind_name(incident.kind), str(incident.root)
    return f"{kind}, root not traced" if root == "untraced" else f"{kind} at {root}"


def diagnosis(incident: Incident, past: bool) -> str:
    sentence = f"{_LAYERS[incident.layer]}: {title(incident)}."
    return sentence.replace(" is ", " was ", 1) if past else sentence


def status_of(incident: Incident) -> Status:
    return "warning" if incident.severity == "page" else "degraded" if incident.severity == "warn" else "unknown"


def verdict_on(incident: Incident, past: bool) -> Verdict:
    """One that has ended is history, and raises no alarm."""
    headline = diagnosis(incident, past)
    if incident.state == "open":
        return Verdict(status_of(incident), headline, incident.summary, incident)
    end_ns = incident.end_ns or incident.last_seen_ns
    ended = format_time(end_ns, US if end_ns - incident.start_ns < 5 * SECOND else SECOND)
    return Verdict("resolved", headline, f"Resolved. It ended at {ended}.", incident)


def verdict(
    period: Period, fresh: Freshness, current: bool, incidents: list[Incident], rules: list[Indicator]
) -> Verdict:
    """`current` is whether the range follows a stream. Its `incidents` come open ones first, and then by harm."""
    if fresh.mode == "empty":
        return Verdict("unknown", "No telemetry yet.", "Nothing can be said about the fabric until some arrives.")
    faults = [one for one in incidents if one.severity != "info"]
    pressing = [one for one in faults if one.state == "open"] if current else faults
    if current and fresh.mode != "live":
        last = f"When last seen: {title(pressing[0])}." if pressing else "No incident was open when it was last seen."
        return Verdict(
            "warning", "The state of the fabric is not known.", f"{fresh.why}. {last}", next(iter(pressing), None)
        )
    if pressing:
        worst, others = verdict_on(pressing[0], past=not current), len(pressing) - 1
        more = f" {plural(others, 'more incident')} below." if others else ""
        return replace(worst, detail=worst.detail + more)
    if gap := next((one for one in incidents if one.layer == "telemetry" and one.state == "open"), None):
        return Verdict("unknown", "No fault was found, but some telemetry is missing.", gap.summary, gap)
    return _without_a_fault(period, fresh, current, faults, rules)


def _without_a_fault(
    period: Period, fresh: Freshness, current: bool, past: list[Incident], rules: list[Indicator]
) -> Verdict:
    if not any(period.has(table.name, table.keys[0]) for table in TIMED):
        return Verdict("unknown", "No samples in this range.", "Choose another range.")
    if not (period.has("queues", "interval_ns") or period.has("ports", "interval_ns")):
        detail = "There are no switch counters in this range, so the network itself has not been checked."
        return Verdict("unknown", "No fault was found, but the network is not measured.", detail)
    outcomes = [(name, outcome) for one in fresh.current if one.running for name, outcome in one.detectors.items()]
    if current and (broken := sorted({name for name, outcome in outcomes if outcome == "error"})):
        return Verdict(
            "degraded",
            "No fault was found, but some checks are failing.",
            f"Failing: {', '.join(broken)}. See the service's log.",
        )
    if current and not any(outcome in ("healthy", "finding") for _, outcome in outcomes):
        return Verdict("unknown", "Too little data to judge yet.", "No check has seen enough samples.")
    # Drops are counted over the whole range, so a fault that has ended accounts for them.
    breached = [one for one in rules if one.status in ("degraded", "warning") and not (past and one.name == _LOSS)]
    if past and not breached:
        last = max(past, key=lambda one: one.end_ns or 0)
        ago = format_duration(max(0, period.window.end_ns - (last.end_ns or 0)))
        return Verdict(
            "healthy", "The fabric has recovered.", f"No incident is open. The {title(last)} ended {ago} ago."
        )
    if breached:
        detail = " ".join(f"{rule.name}: {rule.value} ({rule.detail})." for rule in breached)
        return Verdict("degraded", "No fault is diagnosed, but a health rule is not met.", detail)
    if current:
        return Verdict("healthy", "The fabric is healthy.", "No incident is open, and the data is live.")
    return Verdict(
        "unknown", "No fault was found in this range.", "This is history, and says nothing about the fabric now."
    )


def out_of_date(reading: Indicator) -> Indicator:
    """Good news from old data is no news."""
    return replace(reading, status="unknown", detail="When last seen") if reading.status == "healthy" else reading
