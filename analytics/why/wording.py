"""Faults in words for whoever trains a model, and need not know what a switch does."""

from fabricscope.analytics.detectors.jobs.hang_wording import ranks_text
from fabricscope.analytics.why.blows import Blow, is_of_a_job
from fabricscope.model.incident import Incident, kind_name
from fabricscope.model.text import capitalised, place_name, plural
from fabricscope.model.units import format_gpu_time

_FAULTS = {
    "pause_storm": "a pause storm: {} told the network to stop sending, and traffic backed up behind it",
    "pause_deadlock": "a deadlock: switches around {} each waited for the next, and their traffic stood still",
    "slow_receiver": "a slow receiver: {} took in data too slowly, and traffic backed up behind it",
    "incast": "congestion: too many senders sent to {} at once",
    "overload": "congestion: more traffic than the links at {} can carry",
    "ecmp_collision": "congestion: too many flows were routed over the link at {}",
    "class_interference": "other traffic that crowded the link at {}",
    "plane_imbalance": "traffic that was spread unevenly over the network's planes ({})",
    "lossless_drop": "packets that were dropped at {}",
    "corruption": "a link that damaged packets, at {}",
    "degrading_link": "a link that is wearing out, at {}",
    "slow_link": "a link that ran below its speed, at {}",
    "idle_link": "a link that carried nothing, at {}",
    "link_flap": "a link that kept going down and up, at {}",
    "link_down": "a link that went down, at {}",
    "switch_down": "the failure of the switch {}",
    "plane_down": "the failure of {} of the network",
}


def fault(incident: Incident) -> str:
    """A noun phrase."""
    root = incident.root
    place = place_name(root.device, root.port) or (root.plane and f"plane {root.plane}")
    if incident.kind == "gpu_fault":
        return f"a GPU fault: {incident.summary.rstrip('.')}"
    if incident.kind in _FAULTS:
        return _FAULTS[incident.kind].format(place or "a port that could not be traced")
    return f"this fault: {incident.summary.rstrip('.')}"


def in_words(kind: str) -> str:
    """A noun, such as `switch failure`."""
    return kind_name(kind).replace(" down", " failure")


def summary(job: str | None, blow: Blow, is_sure: bool) -> str:
    incident, root, slowdown = blow.incident, blow.incident.root, blow.impact and blow.impact.slowdown
    slow = f"ran up to {slowdown:.1f}x slower" if slowdown and slowdown >= 1.05 else "was slowed"
    if job is None:
        return f"The data names no job, but shows {fault(incident)}."
    if incident.kind == "straggler":
        who = ranks_text(set(root.ranks)) + (f" on {root.device}" if root.device else "")
        return f"Job {job} {slow}, as its other ranks waited for {who} step after step."
    if is_of_a_job(incident):
        return incident.summary
    if not blow.is_proven:
        return f"Job {job} {'was exposed to' if is_sure else 'may have been hit by'} {fault(incident)}."
    return f"Job {job} {'stalled' if blow.stopped else slow} because of {fault(incident)}."


def cost(hours: float | None, blows: list[Blow]) -> str:
    if hours is None or not blows:
        return "Not measured." if blows else ""
    impacts = [blow.impact for blow in blows if blow.impact]
    least = (
        "At least " if any(blow.is_proven and not (blow.impact and blow.impact.is_measured) for blow in blows) else ""
    )
    lost = f"{least}{format_gpu_time(hours)} lost, on {plural(max(one.gpus for one in impacts), 'GPU')}"
    return capitalised(lost + (f", to {len(impacts)} faults." if len(impacts) > 1 else "."))


def listed(words: list[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
