"""Which findings are only symptoms of another, so that one fault is one incident and two faults stay two."""

from analytics.diagnosis.impact import Reach
from analytics.diagnosis.track import Track
from fabricmodel.incident import PRECEDENCE, Kind

_OUTAGES = {"plane_down", "switch_down", "link_flap", "link_down"}
_STOPPAGES = {"pause_storm", "pause_deadlock", "slow_receiver"}
_OF_JOBS = {"straggler", "hang", "tail_latency"}
# A symptom may be noticed this many samples earlier than its cause.
_HEAD_START_SAMPLES = 3


def standing(track: Track) -> tuple[int, int, float, tuple[str, ...]]:
    """A strict order, causes first, so that two findings never explain each other away."""
    kind: Kind = "overload" if track.kind == "ecmp_collision" else track.kind
    if track.key == ("untraced",) and track.kind == "overload":
        return PRECEDENCE.index("ecmp_collision"), 2, -track.harm, track.key
    if track.latest.proof == "hint":
        # Its kind is a guess too, so only its size counts. A NIC that pauses has at least shown itself.
        return PRECEDENCE.index("ecmp_collision"), track.kind != "slow_receiver", -track.harm, track.key
    return PRECEDENCE.index(kind), 0, -track.harm, track.key


def explains(cause: Track, symptom: Track, reach: Reach) -> bool:
    if "rule" in (cause.kind, symptom.kind):
        return False
    ours, theirs = standing(cause), standing(symptom)
    by_age = ours[:2] == theirs[:2] and (cause.incident or symptom.incident)
    if not (cause.incident and not symptom.incident if by_age else ours < theirs):
        return False
    if symptom.key == ("untraced",):
        return cause.kind in _STOPPAGES or (symptom.kind == "overload" and cause.latest.proof != "direct")
    if symptom.kind == "telemetry_gap":
        return cause.kind in _OUTAGES and symptom.latest.devices <= reach.unreachable(cause)
    if symptom.kind in _OUTAGES:
        return all(map(cause.covers, symptom.latest.ports))
    if symptom.start_ns < cause.start_ns - _HEAD_START_SAMPLES * max(cause.interval_ns, symptom.interval_ns):
        return False
    return (_explains_job if symptom.kind in _OF_JOBS else _explains_fabric)(cause, symptom, reach)


def _explains_job(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding, job = symptom.latest, symptom.latest.root.job
    if finding.layer == "compute" and symptom.kind == "straggler":
        return False
    if cause.kind in _OF_JOBS:
        return symptom.kind != "straggler" and cause.latest.root.job == job and job is not None
    if finding.layer == "compute" and symptom.kind == "hang":
        # A rank that never arrived is its own fault, unless the network has cut it off or stopped its last collective.
        return finding.root.device in reach.unreachable(cause)
    return job is None or job in reach.jobs(cause)


def _explains_fabric(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding = symptom.latest
    shares = any(map(cause.covers, finding.ports))
    touches = shares or any(port in cause.victims for port in finding.ports)
    if finding.proof == "hint" and reach.suffering(symptom) <= reach.jobs(cause) and reach.suffering(symptom):
        # It rests on harm to jobs, and that harm has a better explanation.
        return True
    if symptom.kind in (*_STOPPAGES, "corruption"):
        return shares
    if symptom.kind == "plane_imbalance":
        return cause.kind in _OUTAGES and reach.unbalances(cause, symptom)
    if symptom.kind == "lossless_drop":
        return cause.kind in _OUTAGES or (touches and cause.kind != "plane_imbalance")
    return touches or (finding.proof != "direct" and _crowds(cause, symptom, reach))


def _crowds(cause: Track, symptom: Track, reach: Reach) -> bool:
    """Whether the cause puts traffic where the symptom is."""
    at_a_host = symptom.key[0] == "into"
    if cause.kind in _OUTAGES:
        # Traffic moves onto what is left, and a host that has lost a link is a smaller target.
        return not at_a_host or cause.kind != "link_down" or reach.shares_a_device(cause, symptom)
    if cause.kind == "plane_imbalance":
        return symptom.latest.root.device in cause.devices
    # Flows that converge on a bottleneck, or are let go after a pause, also crowd the links on their way.
    sure_of_itself = at_a_host or (symptom.kind == "slow_link" and symptom.latest.proof != "hint")
    return not sure_of_itself and cause.kind not in ("corruption", "lossless_drop") and reach.feeds(symptom, cause)
