"""Which findings are only symptoms of another, so that one fault is one incident and two faults stay two."""

from analytics.diagnosis.impact import Reach
from analytics.diagnosis.track import Track
from fabricmodel.incident import Kind

# Where two findings share a place or explain each other, the earlier kind is the cause.
PRECEDENCE: tuple[Kind, ...] = (
    *("plane_down", "switch_down", "link_flap", "link_down", "pause_deadlock", "pause_storm", "slow_receiver"),
    *("corruption", "slow_link", "class_interference", "plane_imbalance", "lossless_drop", "incast", "overload"),
    *("ecmp_collision", "straggler", "hang", "tail_latency", "telemetry_gap", "rule"),
)
_CAPACITY_LOSS = {"plane_down", "switch_down", "link_flap", "link_down"}
_CROWDING = {"incast", "overload", "ecmp_collision"}
_OF_JOBS = {"straggler", "hang", "tail_latency"}
# A symptom may be noticed this many of its cause's samples earlier than the cause.
_HEAD_START_SAMPLES = 3


def explains(cause: Track, symptom: Track, reach: Reach) -> bool:
    if "rule" in (cause.kind, symptom.kind) or not _outranks(cause, symptom):
        return False
    if symptom.kind == "telemetry_gap":
        return cause.kind in _CAPACITY_LOSS and symptom.latest.devices <= reach.unreachable(cause)
    if symptom.start_ns < cause.start_ns - _HEAD_START_SAMPLES * max(cause.interval_ns, symptom.interval_ns):
        return cause.kind in _CAPACITY_LOSS and symptom.kind in _CAPACITY_LOSS and symptom.latest.ports <= cause.ports
    if symptom.kind in _OF_JOBS:
        return _explains_job(cause, symptom, reach)
    if symptom.kind in _CAPACITY_LOSS:
        return symptom.latest.ports <= cause.ports
    return _explains_fabric(cause, symptom, reach)


def _outranks(cause: Track, symptom: Track) -> bool:
    """A strict order, so that two findings never explain each other away."""
    if cause.kind == symptom.kind or {cause.kind, symptom.kind} <= _CROWDING - {"incast"}:
        return (cause.incident is not None, cause.harm, cause.key) > (
            symptom.incident is not None,
            symptom.harm,
            symptom.key,
        )
    return PRECEDENCE.index(cause.kind) < PRECEDENCE.index(symptom.kind)


def _explains_job(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding, job = symptom.latest, symptom.latest.root.job
    if finding.layer == "compute" and symptom.kind == "straggler":
        return False
    if cause.kind in _OF_JOBS:
        return symptom.kind != "straggler" and cause.latest.root.job == job and job is not None
    if finding.layer == "compute" and symptom.kind == "hang":
        # A rank that never arrived is its own fault, unless the network has cut it off or holds its last collective.
        return finding.root.device in reach.unreachable(cause)
    return job is None or job in reach.jobs(cause)


def _explains_fabric(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding = symptom.latest
    if finding.key == ("untraced",):
        return cause.kind in ("pause_storm", "pause_deadlock", "slow_receiver")
    if symptom.kind in ("pause_storm", "pause_deadlock", "slow_receiver", "corruption"):
        return bool(finding.ports & cause.ports)
    if finding.ports & cause.ports or any(port in cause.victims for port in finding.ports):
        return True
    if symptom.kind == "plane_imbalance":
        return cause.kind in _CAPACITY_LOSS
    if symptom.kind == "lossless_drop":
        return cause.kind in _CAPACITY_LOSS or finding.root.device in cause.devices
    inferred = symptom.kind in _CROWDING or (symptom.kind == "slow_link" and finding.judge_by_jobs)
    if not inferred:
        return False
    if cause.kind in _CAPACITY_LOSS:
        # Traffic moves onto what is left, and a host that has lost a link is a smaller target.
        return symptom.kind != "incast" or reach.shares_a_device(cause, symptom) or cause.kind != "link_down"
    if finding.root.device in cause.devices or cause.kind == "plane_imbalance":
        return True
    # Flows that converge on a bottleneck, or are let go after a pause, also crowd the links on their way.
    return (
        symptom.kind != "incast"
        and (symptom.kind != "slow_link" or cause.kind in _CROWDING)
        and reach.feeds(symptom, cause)
    )
