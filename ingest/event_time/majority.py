"""What time it is according to most devices of one source.

Devices are compared by their *skew*: a row's time less the timestamp of its record in the log. So a pause of the whole
feed changes nothing. Without such timestamps, as in a file, that comes down to comparing the times themselves.
"""

from collections import deque

from fabricscope.ingest.event_time.sightings import VOTERS, Sighting
from fabricscope.model.units import HOUR, SECOND

TOLERANCE_NS = 10 * SECOND
"""Clocks that differ by less than this agree."""


def is_on_time(one: Sighting) -> bool:
    """By the timestamp of its record, which outranks any majority."""
    return abs(one.skew_ns) <= TOLERANCE_NS


class Majority:
    def __init__(self) -> None:
        self.recent: deque[Sighting] = deque(maxlen=VOTERS)
        self.skew_ns: int | None = None
        """That of most devices, when it was last worked out."""

    def skip_to(self, agreeing: list[Sighting]) -> None:
        """Catches up with sightings that needed no judging."""
        if agreeing:
            self.recent.extend(agreeing)
            self.skew_ns = agreeing[-1].skew_ns

    def witness(self, one: Sighting) -> Sighting | None:
        """The latest sighting of another device that has the majority's time. None if two thirds do not agree.

        Fewer than two other devices are no majority, and count only if their records show them to be on time.
        """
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
