"""Whether a fault that has persisted does harm enough to be an incident, and how long it waits for a cause."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property

from fabricscope.analytics.detectors.finding import UNTRACED, Snapshot
from fabricscope.analytics.detectors.registry import OF_JOBS, kind_of
from fabricscope.analytics.incidents.causes import Neighbours, explains
from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.losses import Ledger
from fabricscope.analytics.incidents.severity import gravest
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.model.incident import Incident
from fabricscope.model.units import MINUTE

# A symptom waits this many polls for its cause to show, though never for longer than this.
_POLLS_TO_SHOW, _LONGEST_WAIT_NS = 2.25, 2 * MINUTE
_FEWEST_LAPSES, _KEPT_LAPSES, _LAPSE_KEPT_POLLS = 20, 500, 300
# In samples. One that lasted longer was something.
_LONGEST_BY_CHANCE, _BEYOND_CHANCE = 12, 2


class Chance:
    """How long weak signs last on this fabric for no reason. With microbursts, some are there whenever a job slows."""

    def __init__(self) -> None:
        self._lapsed: deque[tuple[int, int]] = deque(maxlen=_KEPT_LAPSES)

    def note(self, lapsed: Track) -> None:
        if lapsed.latest.proof == "hint" and not lapsed.cause and lapsed.votes.total() <= _LONGEST_BY_CHANCE:
            self._lapsed.append((lapsed.seen_ns + _LAPSE_KEPT_POLLS * lapsed.interval_ns, lapsed.votes.total()))

    def samples(self, now_ns: int) -> int:
        """A weak sign that has shown no more often than this may be one of them."""
        recent = [samples for until_ns, samples in self._lapsed if until_ns > now_ns]
        return max(recent) + _BEYOND_CHANCE if len(recent) >= _FEWEST_LAPSES else 0


class Round:
    """What one snapshot works out at most once."""

    def __init__(self, snapshot: Snapshot, reach: Reach, tracks: Iterable[Track], chance: Chance) -> None:
        self.snapshot, self.reach, self.now_ns, self._tracks = snapshot, reach, snapshot.fabric.now_ns, tracks
        self._chance = chance
        self.active: dict[Track, None] = {}
        """Open, or opening, and showing."""
        self.blamed: dict[Track, None] = {}
        """Those of which a log's report has just been found, or ceased, to be a symptom."""

    @cached_property
    def samples_by_chance(self) -> int:
        return self._chance.samples(self.now_ns)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self._tracks)

    @cached_property
    def unexplained_tails(self) -> list[Track]:
        """Of jobs whose transfers are slow, while they wait for a cause to show."""
        waiting = (track for track in self._tracks if track.ready_ns is not None and not track.incident)
        return [track for track in waiting if track.kind == "tail_latency" and track.latest.in_transfers]

    @cached_property
    def drains(self) -> dict[str, list[Track]]:
        """By device, the faults that advise draining one of its links."""
        found = defaultdict(list)
        for track in (track for track in self.active if track.latest.drain):
            for device in track.port_devices:
                found[device].append(track)
        return found


def matters(track: Track, earlier: Incident | None, this: Round, ledger: Ledger, settings: DiagnosisSettings) -> bool:
    """A weak sign needs harm that began with it. So does congestion, to call back an incident that alerted."""
    if track.latest.proof == "direct":
        return True
    if track.latest.proof == "hint" and track.votes.total() <= this.samples_by_chance:
        return False
    reach, watched = this.reach, this.reach.is_watched(track)
    if track.latest.proof == "pattern":
        lasting = track.votes.total() >= settings.harmless_samples
        if lasting or not watched or earlier is None or earlier.severity == "info":
            return True
    if not watched:
        return reach.carries_less(track)
    # Transfers that are slow enough to alert are harm too, however little the steps show it.
    tails = (tail for tail in this.unexplained_tails if explains(track, tail, reach, ledger))
    return any(ledger.needs(track, job, reach) for job in reach.slowed_by(track)) or any(tails)


def has_waited(track: Track, this: Round, ledger: Ledger, settings: DiagnosisSettings) -> bool:
    """Whether one that is ready has given anything else that it might be the time to show."""
    finding, waited_ns = track.latest, this.now_ns - (track.ready_ns or 0)
    in_grace = waited_ns < min(finding.grace_ns, _LONGEST_WAIT_NS)
    # Without jobs' timings the harm is a port's lower load, which is noisy and has to persist as well.
    fleeting = waited_ns < (settings.samples_to_open - 1) * track.interval_ns
    if fleeting and finding.proof == "hint" and not this.reach.is_watched(track):
        return False
    return this.snapshot.last or not (in_grace or _awaits_a_cause(track, this, ledger, settings))


def _awaits_a_cause(track: Track, this: Round, ledger: Ledger, settings: DiagnosisSettings) -> bool:
    """Counters are polled less often than jobs and probes report, and a cause needs samples to persist."""
    now_ns, fabric, finding = this.now_ns, this.snapshot.fabric, track.latest
    of_fabric = (track.kind in OF_JOBS and finding.in_transfers is not False) or track.key == UNTRACED
    # A cycle shows only once each of its ports has been stopped for a whole sample.
    polls = _POLLS_TO_SHOW + (track.key == UNTRACED and len(track.victims) > 2)
    unpolled = now_ns - track.unexplained_ns < min(polls * fabric.interval_ns, _LONGEST_WAIT_NS)
    if of_fabric and unpolled and fabric.devices.first_times[1] > 0:
        return True
    waited_ns, wait_ns = now_ns - (track.ready_ns or 0), (settings.samples_to_open + 1) * fabric.interval_ns

    def is_about_to_alert(cause: Track) -> bool:
        """Plain evidence is worth the wait for a poll or two that were missed."""
        if cause.cause or now_ns - cause.start_ns >= 2 * min(wait_ns, _LONGEST_WAIT_NS):
            return False
        if cause.latest.proof == "direct":
            return (not cause.incident or cause.severity == "info") and now_ns <= cause.lapses_ns
        return not cause.incident and waited_ns < wait_ns and cause.is_present(now_ns)

    return waited_ns < min(2 * wait_ns, _LONGEST_WAIT_NS) and any(
        is_about_to_alert(one) and explains(one, track, this.reach, ledger) for one in this.neighbours.causes_of(track)
    )


def pass_on_loss(symptom: Track, cause: Track, reach: Reach, ledger: Ledger) -> None:
    finding, job = symptom.latest, reach.job(symptom.latest.root.job)
    if symptom.kind in kind_of(cause.kind).explains or (symptom.kind == "tail_latency" and finding.in_transfers):
        cause.severity = gravest(cause.severity, finding.severity)
    if job is None or cause.kind in OF_JOBS:
        return
    if symptom.kind == "hang":
        ledger.stall(cause, job)
    elif symptom.kind == "straggler" and finding.in_transfers is False and finding.lost_share:
        ledger.slow(cause, job, finding.lost_share, symptom.start_ns)
