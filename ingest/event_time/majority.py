"""What time it is according to most devices of one source.

Devices are compared by their *skew*: a row's time less the timestamp of its record in the log. So a pause of the whole
feed changes nothing. Without such timestamps, as in a file, that comes down to comparing the times themselves.
"""

from collections import deque

from fabricscope.ingest.event_time.sightings import VOTERS, Sighting
from fabricscope.model.units import HOUR, MS, SECOND

TOLERANCE_NS = 10 * SECOND
"""Clocks that differ by less than this agree."""
POLL_NS = 500 * MS
"""Times closer than this may be of one poll."""


def least_wrong_ns(poll_ns: int) -> int:
    """A clock that is off by less than this counts as right."""
    return max(3 * poll_ns, TOLERANCE_NS)


def is_on_time(one: Sighting) -> bool:
    """By the timestamp of its record, which outranks any majority."""
    return abs(one.skew_ns) <= TOLERANCE_NS


class Majority:
    def __init__(self) -> None:
        self.recent: deque[Sighting] = deque(maxlen=VOTERS)
        self.skew_ns: int | None = None
        """That of most devices, when it was last worked out."""
        self.on_time: Sighting | None = None
        """The latest that its record bore out. While there is one, a row from after its record has no vote."""
        self._ahead: dict[str, Sighting] = {}
        """The first such row of each device since."""

    def add(self, sightings: list[Sighting]) -> None:
        for one in sightings:
            self.follow_records(one)
            if not self._is_outranked(one):
                self.recent.append(one)

    def follow_records(self, one: Sighting) -> None:
        """If a whole poll passes with no row on time, it is the records that are wrong, or the feed outruns them."""
        if is_on_time(one):
            self.on_time, self._ahead = one, {}
        elif self.on_time and one.skew_ns > TOLERANCE_NS:
            first = self._ahead.setdefault(one.device, one)
            if one.device == self.on_time.device or one.last_ns - first.last_ns >= POLL_NS:
                self.recent.extend(self._ahead.values())
                self.on_time, self._ahead = None, {}

    def _is_outranked(self, one: Sighting) -> bool:
        return self.on_time is not None and one.skew_ns > TOLERANCE_NS

    def skip_to(self, agreeing: list[Sighting]) -> None:
        """Catches up with sightings that needed no judging."""
        if agreeing:
            self.add(agreeing)
            self.skew_ns = self.recent[-1].skew_ns

    def witness(self, one: Sighting) -> Sighting | None:
        """The latest sighting of another device that has the majority's time. None if two thirds do not agree.

        Fewer than two other devices are no majority, and count only if their records show them to be on time.
        """
        if self._is_outranked(one):
            return self.on_time
        latest = {other.device: other for other in self.recent}
        latest.pop(one.device, None)
        skews = sorted(other.skew_ns for other in latest.values())
        if len(skews) < 2:
            return self._without_majority(one, next(iter(latest.values()), None))
        usual_ns, cut = skews[len(skews) // 2], (len(skews) - 1) // 3
        margin_ns = max(TOLERANCE_NS, abs(one.skew_ns - usual_ns) // 3)
        if skews[-1 - cut] - skews[cut] > margin_ns:
            return None
        self.skew_ns = usual_ns
        others = (other for other in reversed(self.recent) if other.device != one.device)
        return next(other for other in others if abs(other.skew_ns - usual_ns) <= margin_ns)

    def _without_majority(self, one: Sighting, other: Sighting | None) -> Sighting | None:
        if other and is_on_time(other):
            return other
        if self.recent and one.skew_ns - self.recent[-1].skew_ns > HOUR:
            return self.recent[-1]
        if other is None and one.skew_ns > TOLERANCE_NS:  # it is later than its own record, so that is the witness
            return Sighting("", one.last_ns - one.skew_ns, one.last_ns - one.skew_ns, 0)
        return None
