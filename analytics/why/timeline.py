"""A job's story in a few lines: its starts, its last step, the faults, and the first of each thing that logs said."""

from collections.abc import Iterator

import polars as pl

from fabricscope.analytics.detectors.jobs.hang_wording import ranks_text
from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.state.logs.event import Event, events_in
from fabricscope.analytics.why.answer import Moment, Suspect
from fabricscope.analytics.why.blows import SLACK_NS, Blow
from fabricscope.analytics.why.run import Run
from fabricscope.analytics.why.wording import in_words
from fabricscope.model.incident import Incident
from fabricscope.model.tables import EVENTS
from fabricscope.model.text import capitalised, place_name, plural
from fabricscope.model.units import HOUR

_MOST_FAULTS, _MOST_SORTS, _MOST_STARTS = 3, 4, 2
_CLEAN_UP_XID = 45
_OF_RANKS = {
    "timeout": "timed out",
    "watchdog_stuck": "reported a stuck watchdog",
    "completion_error": "reported that a network transfer failed",
    "size_mismatch": "received more data than expected",
    "peer_lost": "lost the connection to another rank",
    "crash": "crashed with {message}",
    "exit": "exited with status {code}",
    "unresponsive": "gave NCCL no answer",
}
_OF_DEVICES = {
    "xid": "logged the GPU error Xid {code}",
    "sxid": "logged the NVSwitch error SXid {code}",
    "link_down": "logged that {port} went down",
    "nic_error": "logged that a NIC stopped answering",
    "pfc_storm": "logged a pause storm on {port}",
}


def timeline_of(run: Run, blows: list[Blow], suspects: list[Suspect]) -> list[Moment]:
    """Of a job that failed several times, the logs are those around the first of `blows`."""
    lead = blows[0].incident if blows else None
    near = Window(lead.start_ns - SLACK_NS, lead.last_seen_ns + HOUR) if lead else run.span
    logged = list(_of_devices(run, near, suspects)) if near else []
    found = [
        *_starts(run),
        *_progress(run, blows[0] if blows else None),
        *(one for blow in blows[:_MOST_FAULTS] for one in _of_incident(run, blow.incident, {ns for ns, _ in logged})),
        *logged,
        *(_of_ranks(run, near) if near else ()),
    ]
    return [Moment(ts_ns=ns, text=text) for ns, text in sorted(found, key=lambda one: one[0]) if ns > 0]


def _starts(run: Run) -> Iterator[tuple[int, str]]:
    for one in run.starts.tail(_MOST_STARTS).iter_rows(named=True):
        size = f" on {plural(one['gpus'], 'GPU')}" if one["gpus"] else ""
        yield one["start_ns"] or 0, f"The job started{' again' * bool(one['attempt'])}{size}."
        yield one["end_ns"] or 0, "The job ended" + (f" as {one['state']}." if one["state"] else ".")
    joined = (one.ts_ns for one in run.events if one.kind == "joined" and one.source != "ras")
    if run.starts.is_empty() and (joined_ns := next(joined, None)):
        yield joined_ns, "Its ranks connected."


def _progress(run: Run, lead: Blow | None) -> Iterator[tuple[int, str]]:
    steps = run.steps
    if lead and lead.stopped:
        before = steps.filter(pl.col("ts_ns") <= lead.incident.start_ns + SLACK_NS)
        yield from ((ns, f"Step {step:,} was the last that it logged.") for ns, step, _ in before.tail(1).iter_rows())
    elif steps.height:
        yield from ((ns, f"It logged step {step:,}.") for ns, step, _ in steps[sorted({0, steps.height - 1})].rows())
    elif run.timings.first_ns and run.timings.last_ns and not lead:
        yield from ((run.timings.first_ns, "Its timings begin."), (run.timings.last_ns, "Its timings end."))


def _of_incident(run: Run, incident: Incident, logged_ns: set[int]) -> Iterator[tuple[int, str]]:
    """One that began with a line of a log is told by that line."""
    root, what = incident.root, in_words(incident.kind)
    place = place_name(root.device, root.port)
    if incident.kind == "hang":
        began, ended = (
            "The job stopped making progress.",
            "The job moved on." * ((run.heard_ns or 0) >= (incident.end_ns or 0) > 0),
        )
    elif incident.kind == "straggler":
        who = capitalised(ranks_text(set(root.ranks)))
        began, ended = f"{who} began to hold the others up.", f"{who} no longer held them up."
    elif incident.kind == "tail_latency":
        began, ended = "The job slowed down.", "The slowdown ended."
    else:
        fault = f"The {what}{f' at {place}' * bool(place)}"
        began, ended = f"{fault} began.", f"{fault} ended."
    if incident.start_ns not in logged_ns:
        again = f" It came back {plural(incident.relapses, 'time')}." if incident.relapses else ""
        yield incident.start_ns, began + again
    if incident.end_ns and incident.end_ns > incident.start_ns and ended:
        yield incident.end_ns, ended


def _of_ranks(run: Run, near: Window) -> Iterator[tuple[int, str]]:
    sorts: dict[str, list[Event]] = {}
    for event in run.alarms:
        if near.start_ns <= event.ts_ns <= near.end_ns:
            sorts.setdefault(_OF_RANKS[event.kind].format(**event._asdict()), []).append(event)
    for what, events in list(sorts.items())[:_MOST_SORTS]:
        members = run.members(events[-1].ts_ns)
        ranks = {rank for one in events if (rank := members.rank_of(one)) is not None}
        hosts = sorted({one.device for one in events if one.device})
        where = hosts[0] if len(hosts) == 1 else plural(len(hosts), "host")
        who = capitalised(ranks_text(ranks)) if ranks else f"Ranks on {where}" if hosts else "A rank"
        yield events[0].ts_ns, f"{who} {what}."


def _of_devices(run: Run, near: Window, suspects: list[Suspect]) -> Iterator[tuple[int, str]]:
    """An Xid that is the program's own raises no incident, and still belongs to the story."""
    named = {run.host_of(name) for one in suspects for name in (one.device, one.peer_device) if name}
    places, sorts = named | run.hosts(near), dict[tuple[bool, str], list[Event]]()
    rows = run.records.query("FROM events WHERE list_contains($kinds, kind)", near, kinds=list(_OF_DEVICES))
    for event in events_in({EVENTS.name: rows.unique().sort("ts_ns", "device", "code")}):
        if event.device and (host := run.host_of(event.device)) in places:
            what = _OF_DEVICES[event.kind].format(code=event.code, port=event.port or "a port")
            if event.kind == "xid" and event.code == _CLEAN_UP_XID:
                what = f"logged that the GPU's driver cleaned up after a process (Xid {event.code})"
            sorts.setdefault((host not in named, what), []).append(event)
    for (_, what), events in sorted(sorts.items(), key=lambda one: one[0][0])[:_MOST_SORTS]:
        devices, times = {one.device for one in events}, len({one.ts_ns for one in events})
        who = plural(len(devices), "host") if len(devices) > 1 else events[0].device
        yield events[0].ts_ns, f"{who} {what}{f' ({times:,} times)' * (times > len(devices))}."
