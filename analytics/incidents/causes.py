"""Which findings are only symptoms of another, so that one fault is one incident and two faults stay two.

One explains another only with all three of these:
- mechanism: it can cause that symptom. A fabric fault slows transfers, never compute. An idle link slows nothing;
- onset: it began or changed shortly before;
- reach: the traffic that suffers can cross it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from fabricscope.analytics.detectors.finding import UNTRACED
from fabricscope.analytics.detectors.registry import FABRIC, KINDS, OF_JOBS, OUTAGES, STOPPAGES, kind_of, precedence
from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.losses import Ledger
from fabricscope.analytics.incidents.reported import explains_report
from fabricscope.analytics.incidents.track import HEAD_START_SAMPLES, Track
from fabricscope.model.incident import Kind

_CROWDING = FABRIC - {"corruption", "lossless_drop", "degrading_link"}
_SHIFTS_LOAD_TO_HOSTS: frozenset[Kind] = frozenset({"plane_down", "switch_down", "plane_imbalance"})
_MANY_DEVICES = 64


def order(track: Track) -> tuple[float, int, float, tuple[str, ...]]:
    """A strict order, causes first, so that two findings never explain each other away."""
    kind: Kind = "overload" if track.kind == "ecmp_collision" else track.kind
    if track.key == UNTRACED:
        return precedence("ecmp_collision" if kind == "overload" else "slow_receiver"), 2, -track.harm, track.key
    if track.latest.proof == "hint":
        # Its kind is a guess too, so only its size counts. A NIC that pauses has at least shown itself.
        return precedence("ecmp_collision"), track.kind != "slow_receiver", -track.harm, track.key
    return precedence(kind), 0, -track.harm, track.key


def explains(cause: Track, symptom: Track, reach: Reach, ledger: Ledger) -> bool:
    if "rule" in (cause.kind, symptom.kind) or cause.latest.effects == () or not _comes_first(cause, symptom):
        return False
    if symptom.latest.layer == "application":
        return False
    if reported := symptom.latest.reported:
        return explains_report(cause, symptom, reported, reach)
    effects = kind_of(cause.kind).explains if cause.latest.effects is None else cause.latest.effects
    if symptom.kind in effects and _is_beside(cause, symptom, reach, ledger):
        return True
    if symptom.kind in OF_JOBS and symptom.latest.root.job is not None:
        return _explains_job(cause, symptom, reach, ledger)
    if symptom.kind in OUTAGES:
        return _contains(cause, symptom, reach.now_ns)
    if symptom.key == UNTRACED and cause.kind in STOPPAGES and not cause.victims.keys().isdisjoint(symptom.victims):
        return symptom.last_ns - cause.last_ns <= 2 * HEAD_START_SAMPLES * cause.interval_ns
    # A hint rests on harm to jobs, which may have a better explanation.
    harmed = reach.slowed_by(symptom) if symptom.latest.proof == "hint" else []
    beside = bool(harmed) and reach.shares_a_device(cause, symptom)
    if harmed and all(
        reach.may_slow(cause, job) and (reach.is_recent(cause, job) or (beside and ledger.charges(cause, job)))
        for job in harmed
    ):
        return True
    in_time = cause.shortly_before(symptom) or (cause.kind in OUTAGES | STOPPAGES and cause.ended_with(symptom))
    return in_time and _explains_signs(cause, symptom, reach)


def _comes_first(cause: Track, symptom: Track) -> bool:
    ours, theirs = order(cause), order(symptom)
    if ours[:2] == theirs[:2] and (cause.incident or symptom.incident):
        return not symptom.incident
    return ours < theirs


def _is_beside(cause: Track, symptom: Track, reach: Reach, ledger: Ledger) -> bool:
    """Onset and reach, for a mechanism that the cause's kind declares."""
    root, job = symptom.latest.root, reach.job(symptom.latest.root.job)
    if job is None:
        shares = any(map(cause.covers, symptom.ports)) or (root.device in cause.places and not root.port)
        return shares and cause.shortly_before(symptom)
    if symptom.kind == "tail_latency" and symptom.latest.in_transfers and cause.kind not in FABRIC:
        return False
    if job.name not in reach.jobs(cause) or (root.device and root.device not in cause.places):
        return False
    return ledger.charges(cause, job) or cause.shortly_before(symptom, job.baseline_ns or 0)


def _contains(cause: Track, outage: Track, now_ns: int) -> bool:
    """A link that was dead before its switch failed is a fault of its own, and one that is heard of late is not."""
    if not all(map(cause.covers, outage.latest.ports)):
        return False
    if outage.incident:
        return (
            outage.kind != "link_flap"
            and cause.shortly_before(outage)
            and cause.latest.standing >= outage.latest.standing
        )
    # The parts of a whole are heard to be back one after another.
    is_left_over = not cause.quiet and outage.start_ns <= cause.last_ns + cause.interval_ns
    return cause.shortly_before(outage) or (
        cause.start_ns <= outage.start_ns and (cause.is_present(now_ns) or is_left_over)
    )


def _explains_job(cause: Track, symptom: Track, reach: Reach, ledger: Ledger) -> bool:
    finding, job = symptom.latest, reach.job(symptom.latest.root.job)
    if job is None or job.name not in reach.jobs(cause) or cause.kind not in FABRIC | OF_JOBS:
        return False
    if cause.kind == "straggler":
        if symptom.kind == "hang":  # it is very slow, and not stuck
            slow_ns = reach.now_ns - job.last_ns
            return finding.root.ranks == cause.latest.root.ranks and slow_ns < 2 * (job.step_ns or 0)
        able = symptom.kind == "tail_latency" and not (finding.in_transfers and cause.latest.in_transfers is False)
    elif cause.kind in OF_JOBS:
        able = symptom.kind == "tail_latency"
    elif finding.in_transfers is False:
        # A rank that never arrived is its own fault, unless the network has cut it off.
        hosts = {job.hosts.get(rank) for rank in finding.root.ranks} or {finding.root.device}
        able = symptom.kind == "hang" and hosts <= reach.unreachable(cause)
    else:
        able = reach.carries_traffic(cause)
    if not able or (ledger.is_worse(job) and not reach.is_recent(cause, job)):
        return False
    # A straggler that opens in this very round is not charged yet, and jitter may have dated the tail earlier.
    will_be_charged = cause.kind == "straggler" and not symptom.incident
    return will_be_charged or ledger.charges(cause, job) or cause.shortly_before(symptom, job.baseline_ns or 0)


def _explains_signs(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding = symptom.latest
    if symptom.key == UNTRACED:
        return cause.kind in STOPPAGES or (symptom.kind == "overload" and cause.latest.proof != "direct")
    if symptom.kind == "telemetry_gap":
        return cause.kind in OUTAGES and finding.devices <= reach.unreachable(cause)
    if symptom.kind == "tail_latency":
        return cause.kind in FABRIC and reach.lies_between(cause, finding.devices)
    shares = any(map(cause.covers, finding.ports))
    if cause.kind in _upstream_causes(symptom):
        hosts = {device for device, _ in (*finding.ports, *symptom.victims)}
        on_the_way = symptom.kind == "idle_link" or reach.lies_between(cause, hosts)
        # Packets are sent again at once, so what has stopped losing them is no cause.
        outlasts = symptom.last_ns - cause.last_ns > 2 * max(cause.interval_ns, symptom.interval_ns)
        able = reach.carries_traffic(cause) and not (outlasts and symptom.kind == "degrading_link")
        return shares or (able and (on_the_way or reach.shares_a_job(cause, symptom)))
    if symptom.kind in (*STOPPAGES, "corruption", "degrading_link"):
        return shares
    if symptom.kind == "overload" and not reach.carries_traffic(cause):
        return False  # its group has lost nothing with a link that was not in use
    if shares or any(port in cause.victims for port in finding.ports):
        return symptom.kind != "lossless_drop" or cause.kind != "plane_imbalance"
    return reach.carries_traffic(cause) and _displaces(cause, symptom, reach)


def _upstream_causes(symptom: Track) -> frozenset[Kind]:
    """A NIC sends again what was lost anywhere on its paths, and a link falls idle when its flows stop elsewhere."""
    if symptom.is_resending:
        return FABRIC - {"degrading_link"}
    return OUTAGES | STOPPAGES if symptom.kind == "idle_link" else frozenset()


def _displaces(cause: Track, symptom: Track, reach: Reach) -> bool:
    """Whether the cause puts traffic where the symptom is, or keeps it away."""
    if symptom.kind == "plane_imbalance":
        return cause.kind in OUTAGES and reach.unbalances(cause, symptom)
    if symptom.kind == "lossless_drop":
        # Packets are lost on a dead link's switches until routing has moved off it.
        return cause.kind in OUTAGES and reach.shares_a_device(cause, symptom)
    if symptom.latest.proof == "direct" or cause.kind not in _CROWDING:
        return False
    if cause.kind == "plane_imbalance":
        return symptom.latest.root.device in cause.devices
    at_a_host = symptom.key[0] == "into"
    if cause.kind in OUTAGES:
        # Traffic moves onto what is left, and a host that has lost a link is a smaller target.
        far = not at_a_host or cause.kind in _SHIFTS_LOAD_TO_HOSTS
        if hosts := reach.only_at_hosts(cause):
            # Only their own traffic moves, so to share their switch is not enough.
            return not hosts.isdisjoint(symptom.places) or (far and bool(reach.jobs(cause) & reach.jobs(symptom)))
        return reach.shares_a_device(cause, symptom) or (far and reach.shares_a_job(cause, symptom))
    # Flows that converge on a bottleneck, or are let go after a pause, also crowd the links on their way.
    sure_of_itself = at_a_host or (symptom.kind == "slow_link" and symptom.latest.proof != "hint")
    return not sure_of_itself and reach.feeds(symptom, cause)


def _distant_causes(symptom: Track) -> frozenset[Kind]:
    """The kinds that can explain it without sharing a device or a job's name with it."""
    return _distant_by_family(symptom) | _declared_causes(symptom.kind) | _upstream_causes(symptom)


@cache
def _declared_causes(kind: Kind) -> frozenset[Kind]:
    return frozenset(name for name, cause in KINDS.items() if kind in cause.explains and kind in OF_JOBS)


def _distant_by_family(symptom: Track) -> frozenset[Kind]:
    proof = symptom.latest.proof
    if symptom.kind in OF_JOBS or symptom.key == UNTRACED or proof == "hint":
        return FABRIC
    if symptom.kind == "plane_imbalance":
        return OUTAGES
    if proof == "direct":
        return frozenset()
    if symptom.key[0] == "into":
        return _SHIFTS_LOAD_TO_HOSTS
    kinds: frozenset[Kind] = OUTAGES | {"plane_imbalance"} if symptom.kind == "slow_link" else _CROWDING
    return kinds - {"ecmp_collision"} if symptom.kind == "ecmp_collision" else kinds


class Neighbours:
    """The tracks that are worth comparing with each, so that many faults cost in proportion to their number."""

    def __init__(self, tracks: Iterable[Track]) -> None:
        self._all = list(tracks)
        self._large: list[Track] = []
        self._at: dict[str, list[Track]] = defaultdict(list)
        self._of_kind: dict[Kind, list[Track]] = defaultdict(list)
        self._waiting_on: dict[frozenset[Kind], list[Track]] = defaultdict(list)
        for track in self._all:
            self._of_kind[track.kind].append(track)
            self._waiting_on[_distant_causes(track)].append(track)
            if len(track.places) > _MANY_DEVICES:
                self._large.append(track)
            else:
                for place in track.places:
                    self._at[place].append(track)

    def causes_of(self, symptom: Track) -> set[Track]:
        distant = (track for kind in _distant_causes(symptom) for track in self._of_kind.get(kind, ()))
        return {*self._near(symptom), *distant} - {symptom}

    def symptoms_of(self, cause: Track) -> list[Track]:
        distant = (track for kinds, tracks in self._waiting_on.items() if cause.kind in kinds for track in tracks)
        return sorted({track for track in (*self._near(cause), *distant) if track.incident} - {cause}, key=order)

    def _near(self, track: Track) -> Iterator[Track]:
        if len(track.places) > _MANY_DEVICES:
            yield from self._all
            return
        yield from self._large
        for place in track.places:
            yield from self._at.get(place, ())
