"""Which fault explains what a job's log reports. A timeout is logged minutes after its cause, which may be over."""

from collections import deque
from collections.abc import Iterator

from fabricscope.analytics.detectors.finding import Reported
from fabricscope.analytics.detectors.registry import FABRIC, OF_CABLES, OUTAGES, STOPPAGES, kind_of
from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.track import HEAD_START_SAMPLES, Track
from fabricscope.model.units import HOUR, MINUTE

# Retries and hosts' clocks put a cause this far from the wait that it began.
_SLACK_NS = 2 * MINUTE
# Longer than timeouts are usually set.
_KEPT_NS, _KEPT_FAULTS = 3 * HOUR, 2000
_LOSES_TRAFFIC = (OUTAGES | STOPPAGES | OF_CABLES | {"lossless_drop"}) - {"slow_link", "slow_receiver"}


class ResolvedFaults:
    """Those that a log may yet blame."""

    def __init__(self) -> None:
        self._tracks = deque[Track](maxlen=_KEPT_FAULTS)

    def add(self, track: Track) -> None:
        self._tracks.append(track)

    def newest_first(self, now_ns: int) -> Iterator[Track]:
        """Of a fault that came back, only the last time, which lists the others."""
        while self._tracks and now_ns - self._tracks[0].seen_ns > _KEPT_NS:
            self._tracks.popleft()
        return reversed({track.key: track for track in self._tracks}.values())


def explains_report(cause: Track, symptom: Track, reported: Reported, reach: Reach) -> bool:
    return _can_cause(cause, symptom, reach) and _began_with(cause, reported) and _touches(cause, reported, reach)


def _can_cause(cause: Track, symptom: Track, reach: Reach) -> bool:
    finding = cause.latest
    if cause.kind not in FABRIC:
        return symptom.kind in (kind_of(cause.kind).explains if finding.effects is None else finding.effects)
    able = cause.kind in _LOSES_TRAFFIC or symptom.kind != "hang"
    return (
        able and symptom.latest.in_transfers is not False and finding.proof == "direct" and reach.carries_traffic(cause)
    )


def _began_with(cause: Track, reported: Reported) -> bool:
    slack_ns = _SLACK_NS + HEAD_START_SAMPLES * cause.interval_ns
    # A driver may notice only later that its GPU has stopped.
    low_ns, high_ns = reported.since_ns - slack_ns, reported.since_ns + slack_ns
    high_ns = high_ns if cause.kind in FABRIC else max(high_ns, reported.until_ns)
    onsets = [episode.start_ns for episode in cause.episodes]
    return any(low_ns <= ns <= high_ns for ns in onsets) or (cause.start_ns <= high_ns and cause.changed_ns >= low_ns)


def _touches(cause: Track, reported: Reported, reach: Reach) -> bool:
    """A job that cannot be placed may be anywhere, and so may the far end of a port that no topology has."""
    if not reported.hosts or cause.latest.far_end_unknown:
        return True
    places = {*cause.places, *filter(None, [cause.latest.root.device])}
    if not {_short(name) for name in places}.isdisjoint(map(_short, reported.hosts)):
        return True
    return (
        not reported.are_suspects
        and cause.kind in FABRIC
        and reach.is_cabled(cause)
        and reach.lies_between(cause, reported.hosts)
    )


def _short(name: str) -> str:
    """One log has a host with its domain, and another without."""
    return name if name[:1].isdigit() else name.partition(".")[0].lower()
