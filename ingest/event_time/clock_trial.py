"""Whether a device whose rows leapt ahead of the others' has a wrong clock. In doubt, it has not.

The others might as well be late, or about to follow after an outage. So they must go on at the old time and at the
device's own pace, which a backlog that is being caught up does not.
"""

import time
from dataclasses import dataclass, field
from typing import Literal

from fabricscope.model.units import HOUR, MINUTE, MS, SECOND

LEAST_LEAD_NS = 10 * SECOND
_LEAST_LEAD_POLLS = 3
# The lead of a device that has shown no step, and is not in the future, could be a delay of all the others.
_UNPROVEN_LEAD_NS = 2 * MINUTE
# Times closer than this may be of one poll.
_POLL_NS = 500 * MS
_PATIENCE_NS, _SLOWEST_POLL_NS, _MOST_POLLS = 30 * SECOND, 90 * SECOND, 5


@dataclass(frozen=True)
class WallClock:
    live: bool
    """Otherwise it has no say, so that a recording gives the same result whenever it is read."""

    def is_future(self, at_ns: int) -> bool:
        return self.live and at_ns > time.time_ns() + LEAST_LEAD_NS

    def is_present(self, at_ns: int) -> bool:
        """It vouches for such a row, so a live feed with sound clocks is never doubted."""
        return self.live and -LEAST_LEAD_NS <= time.time_ns() - at_ns <= MINUTE


@dataclass
class Trial:
    """Times are less the offset that the device already had. The front is the newest time that is believed."""

    base_ns: int | None
    """That offset."""
    first_ns: int
    opening_front_ns: int
    previous_ns: int | None
    """The device's last row before the leap."""
    position: int
    """All that the source gave before this came before the leap."""
    future: bool
    """By the wall clock."""
    rows: list[tuple[int, int]] = field(default_factory=list)
    """The start and stop of each run that is held."""
    witnesses: set[int] = field(default_factory=set)
    """Devices that have gone on at the old time since."""

    def __post_init__(self) -> None:
        self._anchor_ns, self._anchor_front_ns, self._poll_ns = self.first_ns, self.opening_front_ns, 0
        self._paced_ns = 0

    @property
    def lead_ns(self) -> int:
        """As of the end of its first delivery, which may hold several samples."""
        lead_ns = self._anchor_ns - self._anchor_front_ns
        if self.previous_ns is None or self._anchor_ns - self.first_ns >= _POLL_NS:
            return lead_ns
        # The front is up to a poll out, and the device's own cadence is exact.
        step_ns = self.first_ns - self.previous_ns - self._poll_ns
        return step_ns if abs(step_ns - lead_ns) <= self._poll_ns + _POLL_NS else lead_ns

    def is_outvoted(self, alike: int) -> bool:
        """`alike` devices share its lead, itself among them. A lead of over an hour is for the `StrayFilter`."""
        return len(self.witnesses) >= 2 * alike and self.lead_ns <= HOUR

    def hear(self, at_ns: int, front_ns: int, alike: int) -> Literal["ahead", "sound"] | None:
        """The verdict after another of its rows, if any."""
        if front_ns - self.opening_front_ns < _POLL_NS and at_ns >= self._anchor_ns:
            self._anchor_ns, self._anchor_front_ns = at_ns, front_ns
            # Once others have been heard at the old time, their next slow poll is worth waiting for.
            return "sound" if at_ns - self.first_ns > (_SLOWEST_POLL_NS if self.witnesses else _PATIENCE_NS) else None
        own_ns, theirs_ns = at_ns - self._anchor_ns, front_ns - self._anchor_front_ns
        if own_ns >= _POLL_NS:
            self._poll_ns = self._poll_ns or own_ns
            # It may come before the others in one poll, and after them in another.
            slack_ns = max(own_ns // 4, 5 * self._poll_ns // 4 if 2 * own_ns > 3 * self._poll_ns else 0)
            if abs(own_ns - theirs_ns) <= slack_ns and self.is_outvoted(alike):
                self._paced_ns = self._paced_ns or own_ns
                # Without the wall clock's word, once could be chance.
                if self.future or own_ns - self._paced_ns >= 3 * self._poll_ns // 2:
                    return "ahead" if self._is_proven(alone=alike == 1) else "sound"
        return "sound" if own_ns > max(_PATIENCE_NS, _MOST_POLLS * self._poll_ns) else None

    def _is_proven(self, alone: bool) -> bool:
        least_ns = max(LEAST_LEAD_NS, _LEAST_LEAD_POLLS * self._poll_ns)
        stepped = self.previous_ns is not None and self.opening_front_ns - self.previous_ns <= least_ns
        if stepped or self.future or self.base_ns is not None:
            return self.lead_ns > least_ns
        return alone and self.lead_ns > max(least_ns, _UNPROVEN_LEAD_NS)
