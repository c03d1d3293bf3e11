"""One value for a port that has several instances of a counter, such as one for each PHY or lane."""

from dataclasses import dataclass, field

from fabricscope.ingest.readers.metrics.conversion import LARGEST
from fabricscope.model.units import SECOND

Instance = tuple[str, ...]


@dataclass(slots=True)
class Instances:
    """They come in separate messages, a moment apart. Each poll gives one value, at the time of its first message."""

    is_counter: bool
    """Counters are summed. Of anything else, the largest stands."""
    ts_ns: int = 0
    _latest: dict[Instance, tuple[int, int]] = field(default_factory=dict)
    _in_poll: list[Instance] = field(default_factory=list)
    _polls: int = 0
    _uncounted: int = 0

    def add(self, instance: Instance, ts_ns: int, value: int) -> bool:
        """Whether it opens a poll, rather than amends the last."""
        if self._latest.get(instance) == (ts_ns, value):
            # Sent again, under the time of its last change.
            return instance == self._in_poll[0]
        if opens := not self._in_poll or instance in self._in_poll or ts_ns > self.ts_ns + SECOND:
            self.ts_ns, self._in_poll, self._polls = ts_ns, [], self._polls + 1
        if instance not in self._latest and self._polls > 1:
            # What it counted before it was first heard is no increase.
            self._uncounted += value
        self._latest[instance] = ts_ns, value
        self._in_poll.append(instance)
        return opens

    @property
    def value(self) -> int:
        values = [value for _, value in self._latest.values()]
        if not self.is_counter:
            return max(values)
        self._uncounted = min(self._uncounted, sum(values))
        return min(sum(values) - self._uncounted, LARGEST)
