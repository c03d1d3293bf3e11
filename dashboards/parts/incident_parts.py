"""An incident in words and tables, for its page, its report and its card."""

from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.analytics.views import health
from fabricscope.analytics.views.health import Verdict
from fabricscope.analytics.views.incidents import FACING, REST, ROOT, VICTIMS, PauseTree, Timeline
from fabricscope.dashboards import markup
from fabricscope.dashboards.charts import AMBER, GREY, PURPLE, VERMILLION, Panel
from fabricscope.dashboards.markup import Html, tag
from fabricscope.dashboards.spelling import clock, moment, spell
from fabricscope.model.incident import Incident, JobImpact
from fabricscope.model.text import capitalised, place_name, plural
from fabricscope.model.units import HOUR, format_duration, format_gpu_time

_MOST_VICTIMS = 200
_DONE = {"ack": "acknowledged", "note": "noted", "close": "closed", "false_alarm": "closed as a false alarm"}


def lasted_ns(incident: Incident, now_ns: int) -> int:
    return (incident.end_ns or max(now_ns, incident.last_seen_ns)) - incident.start_ns


def label(incident: Incident) -> str:
    """One line that tells it from others of its kind. It must not change while the incident is open."""
    scale_ns = incident.detected_ns - incident.start_ns
    return f"{capitalised(health.title(incident))} · {moment(incident.start_ns, 10 * scale_ns)}"


def _when(incident: Incident, now_ns: int) -> str:
    lasted = lasted_ns(incident, now_ns)
    began = "Since" if incident.state == "open" else "At"
    return f"{began} {clock(incident.start_ns, lasted)}, for {format_duration(lasted)}{_relapses(incident)}"


def _relapses(incident: Incident) -> str:
    return f", in {incident.episode_count:,} episodes" if incident.episode_count > 1 else ""


def line(incident: Incident, now_ns: int) -> Html:
    title, when = tag("b", capitalised(health.title(incident))), tag("span", _when(incident, now_ns), style="detail")
    return tag("div", _badges(incident, silenced=False), title, when, style="row")


def card(incident: Incident, now_ns: int, silenced: bool) -> Html:
    reach = [plural(len(incident.victims), "victim port")] * bool(incident.victims)
    if incident.jobs:
        reach.append(f"{plural(len(incident.jobs), 'job')} on {plural(sum(job.gpus for job in incident.jobs), 'GPU')}")
    if incident.gpu_hours_lost:
        reach.append("at least " * bool(incident.unmeasured_jobs) + f"{format_gpu_time(incident.gpu_hours_lost)} lost")
    elif incident.unmeasured_jobs:
        reach.append("cost not measured")
    return tag(
        "div",
        _badges(incident, silenced),
        tag("div", capitalised(health.title(incident)), style="title"),
        tag("div", _when(incident, now_ns), style="detail"),
        tag("div", " · ".join(reach), style="detail"),
        style="card",
    )


def _badges(incident: Incident, silenced: bool) -> Html:
    tone = health.status_of(incident) if incident.state == "open" else "unknown"
    handled = incident.mark if isinstance(incident, HandledIncident) else None
    return tag(
        "div",
        markup.badge(incident.severity, tone),
        markup.badge(incident.layer),
        markup.badge(incident.state, tone),
        markup.badge(handled) if handled else None,
        markup.badge("silenced") if silenced else None,
    )


def notes(incident: HandledIncident) -> Html:
    rows = [
        (moment(one.ts_ns, HOUR), one.author, _DONE[one.action], tag("span", one.text, style="said"))
        for one in incident.notes
    ]
    table = markup.table(["When", "Who", "Did", "Said"], rows) if rows else None
    return markup.join([markup.heading("Handover", capitalised(incident.standing)), table])


def banner(incident: Incident) -> Html:
    return banner_of(health.verdict_on(incident, past=incident.state != "open"))


def banner_of(verdict: Verdict) -> Html:
    """The summary and advice of an incident were written while it was open, so once it has ended they are a record."""
    incident = verdict.incident
    if incident is None:
        return markup.banner(verdict)
    if incident.state == "open":
        return markup.banner(verdict, tag("p", tag("b", "Next: "), incident.action))
    said = tag("p", tag("q", incident.summary)), tag("p", "The advice then was: ", tag("q", incident.action))
    return markup.banner(verdict, tag("details", tag("summary", "What was said while it was open"), *said))


def facts(incident: Incident, now_ns: int) -> Html:
    lasted, victims, lost = lasted_ns(incident, now_ns), incident.victims, incident.gpu_hours_lost
    hops = max((one.hops or 0 for one in victims), default=0)
    spread = (
        f"On {plural(len({one.device for one in victims}), 'device')}"
        + f", up to {plural(hops, 'hop')} away" * bool(hops)
    )
    confirmed = f"confirmed after {format_duration(incident.detected_ns - incident.start_ns)}"
    gpus = f"{plural(len(incident.jobs), 'job')} on {plural(sum(job.gpus for job in incident.jobs), 'GPU')}"
    if lost is not None and incident.unmeasured_jobs:
        gpus += f"; {plural(len(incident.unmeasured_jobs), 'job')} not measured, so it may be more"
    return markup.tiles(
        [
            ("Onset, UTC", clock(incident.start_ns, lasted), f"{moment(incident.start_ns, lasted)[:10]}, {confirmed}"),
            (
                "Open for" if incident.state == "open" else "Lasted",
                format_duration(lasted),
                f"{capitalised(incident.state)}, severity {incident.severity}{_relapses(incident)}",
            ),
            ("Victim ports", f"{len(victims):,}", spread if victims else "None was traced to it"),
            (
                "Training time lost",
                format_gpu_time(lost) if lost is not None else "not measured" if incident.jobs else "unknown",
                gpus if incident.jobs else "No job is linked to it",
            ),
        ]
    )


def _step_time(job: JobImpact) -> str:
    return "stalled" if job.is_stalled else "not measured" if job.slowdown is None else spell(job.slowdown, "x")


def _episodes(incident: Incident, now_ns: int) -> list[Html]:
    """Nothing for an incident that never relapsed."""
    listed, total = incident.episodes, incident.episode_count
    if total < 2 or not listed:
        return []
    rows = []
    for one in listed:
        lasted = (one.end_ns or max(now_ns, incident.last_seen_ns)) - one.start_ns
        end = moment(one.end_ns, lasted) if one.end_ns else "still going on"
        rows.append((moment(one.start_ns, lasted), end, format_duration(lasted)))
    note = f"only the first and the latest {len(listed) - 1} of {total:,} are listed and shaded" * (total > len(listed))
    return [markup.heading("Episodes", note), markup.table(["From", "To", "Lasted"], rows, (2,))]


def evidence(incident: Incident, now_ns: int) -> Html:
    rows = [
        (
            one.what,
            place_name(one.device, one.port),
            tag("b", one.spell(one.value)),
            None if one.normal is None else one.spell(one.normal),
        )
        for one in incident.evidence
    ]
    parts = [markup.heading("Evidence"), markup.table(["Measurement", "Where", "Seen", "Normal"], rows, (2, 3))] * bool(
        rows
    )
    if incident.jobs:
        hit = [
            (
                one.job,
                f"{one.gpus:,}",
                _step_time(one),
                "not measured" if one.gpu_hours_lost is None else format_gpu_time(one.gpu_hours_lost),
            )
            for one in incident.jobs
        ]
        parts += [markup.heading("Jobs hit"), markup.table(["Job", "GPUs", "Step time", "Lost"], hit, (1, 2, 3))]
    parts += _episodes(incident, now_ns)
    for title, lines in (("Folded in", incident.symptoms), ("Diagnosed without", incident.missing)):
        parts += [markup.heading(title), markup.notes(lines)] * bool(lines)
    return tag("div", *parts, style="stack")


def victims(incident: Incident) -> Html:
    nearest = sorted(incident.victims, key=lambda one: (one.hops is None, one.hops, -(one.paused_fraction or 0)))
    rows = [
        (place_name(one.device, one.port), one.paused_by, one.hops, spell(one.paused_fraction, "fraction"))
        for one in nearest[:_MOST_VICTIMS]
    ]
    more = tag("p", f"And {len(nearest) - len(rows):,} more.", style="detail") if len(nearest) > len(rows) else None
    return markup.join([markup.table(["Port", "Held by", "Hops from the root", "Paused"], rows, (2, 3)), more])


def panels(timeline: Timeline) -> list[Panel]:
    """What was not measured is left out; the evidence says what the diagnosis lacked."""
    colours = {REST: GREY, VICTIMS: AMBER, FACING: PURPLE, ROOT: VERMILLION}
    drawn = [Panel(signal.label, signal.unit, rows, colours) for signal, rows in timeline.signals.items()]
    return [panel for panel in (*drawn, Panel("Step time", "ns", timeline.steps)) if not panel.rows.is_empty()]


def tree_heading(tree: PauseTree) -> Html:
    if tree.arrows:
        return markup.heading("Pause tree", "pause spreads from the ringed root along the arrows; colour is time held")
    return markup.heading("Where it is", "the root is ringed" if tree.root is not None else "the victims are coloured")
