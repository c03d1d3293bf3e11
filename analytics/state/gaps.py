"""Tells devices that have fallen silent from those whose polling has slowed, or that another's clock has left behind.

A lone device is silent as soon as it is overdue. Several at once may have been given a slower pace, and a leap of event
time may be one wrong clock. So those are in doubt until they have been away for longer than any usual poll, or until
their own time stamps, once they are back, show a gap that is long at their new pace too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fabricscope.analytics.state.ports.by_id import ById
from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.ingest.counters.series import NEVER
from fabricscope.ingest.event_time.majority import TOLERANCE_NS
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE, SECOND

# A device that has reported only a few times may be polled as seldom as this.
_SLOWEST_USUAL_POLL_NS = MINUTE
LONGEST_DOUBT_NS = 75 * SECOND
_LEAP_POLLS = 3
# If this share of the devices went on through a leap, the leap was no outage.
_WENT_ON = 0.25


class Gap(NamedTuple):
    devices: Ints
    since_ns: int
    interval_ns: int
    until_ns: int | None = None
    """Set if it was over before it was known."""


class Gaps(ById):
    """Arrays are by device. Those of a doubt are in the device's own time, and NEVER without one."""

    left_ns: Ints
    back_ns: Ints
    pace_ns: Ints
    """As it was when the doubt began."""
    slowed_ns: Ints
    """Its new pace, which some of its series may take long to show. It stands until it is polled more often again."""
    seen_ns: Ints
    is_known: Mask
    """It is silent, beyond doubt."""

    def __init__(self) -> None:
        never, zero = np.int64(NEVER), np.int64(0)
        super().__init__(left_ns=never, back_ns=never, pace_ns=zero, slowed_ns=zero, seen_ns=zero, is_known=np.False_)
        self._names: list[str] = []
        self._leapt_ns = self._went_on = 0
        self._doubted: Ints = np.empty(0, np.int64)

    def find(self, fabric: Fabric, now_ns: int, polls: float, last: bool) -> Iterator[Gap]:
        """A device is overdue after so many `polls`. `last` if nothing more will come to settle a doubt."""
        self._follow(fabric)
        heard_ns = fabric.devices.heard_ns
        if ended := self._judge_returns(fabric, polls):
            yield ended
        late = np.flatnonzero(heard_ns + fabric.devices.interval_ns < now_ns - fabric.beat_ns // 2)
        late = late[(heard_ns[late] >= 0) & ~fabric.wiring.retired[late]]
        known, self.is_known[:] = self.is_known[late], False
        if not len(late) or not (every := fabric.heard[1]).any():
            return
        every = np.where(every > 0, every, max(every.max(), _SLOWEST_USUAL_POLL_NS))
        every = np.maximum(every, self.slowed_ns)
        quiet_ns, own = now_ns - heard_ns[late], every[late]
        # Clocks may differ by as much as the times at which devices began to report.
        skew_ns = min(max(0, fabric.devices.first_times[1] - fabric.devices.first_times[0]), TOLERANCE_NS)
        overdue = quiet_ns > np.maximum(polls * own, 2 * own + skew_ns)
        # Devices are polled in turn, so of those that stopped together some are not overdue yet.
        lone = np.zeros(len(heard_ns), np.bool_)
        if overdue.any() and np.count_nonzero(heard_ns >= 0) > 1:
            groups = _together(late[quiet_ns > (polls - 1.5) * own], heard_ns, every)
            lone[[group[0] for group in groups if len(group) == 1]] = True
        away_ns = np.where(self.back_ns[late] == NEVER, 0, self.back_ns[late] - self.left_ns[late])
        waited = quiet_ns > np.maximum(LONGEST_DOUBT_NS, 1.5 * away_ns)
        if last:  # jobs' timings often go on for a moment after the last of the counters
            waited |= (away_ns == 0) & ((heard_ns.max() - heard_ns[late] > own) | (quiet_ns > TOLERANCE_NS + own))
        watched = now_ns - self._leapt_ns > polls * own
        sure = overdue & (known | (watched & (waited | (lone[late] & (self.left_ns[late] == NEVER)))))
        self._doubt(late[overdue & ~sure], fabric, every)
        self.is_known[late[sure]] = True
        self._end_doubts(late[sure])
        for group in _together(late[sure], heard_ns, every):
            if not (ended and group[0] in ended.devices):
                yield Gap(group, int(heard_ns[group[0]]), int(every[group].max()))

    def _follow(self, fabric: Fabric) -> None:
        if self._names is not fabric.wiring.devices:
            new_ids = [fabric.wiring.device_ids.get(name, NEVER) for name in self._names]
            self.move(np.array(new_ids, np.int64), len(fabric.devices))
            self._doubted = np.flatnonzero(self.left_ns != NEVER)
        self._names = fabric.wiring.devices
        self.grow(len(fabric.devices))
        if len(slowed := np.flatnonzero(self.slowed_ns)):
            step_ns = fabric.devices.sampled_ns[slowed] - self.seen_ns[slowed]
            self.slowed_ns[slowed[(2 * step_ns > self.pace_ns[slowed]) & (2 * step_ns < self.slowed_ns[slowed])]] = 0
            self.seen_ns[slowed] += step_ns
        if fabric.since_ns > 0 and fabric.now_ns - fabric.since_ns > _LEAP_POLLS * fabric.interval_ns:
            self._leapt_ns, self._went_on = fabric.now_ns, 0

    def _doubt(self, devices: Ints, fabric: Fabric, every: Ints) -> None:
        new = devices[self.left_ns[devices] == NEVER]
        self.left_ns[new], self.back_ns[new], self.pace_ns[new] = fabric.devices.sampled_ns[new], NEVER, every[new]
        self._doubted = np.append(self._doubted, new)

    def _judge_returns(self, fabric: Fabric, polls: float) -> Gap | None:
        """By the first two polls of the devices that are back."""
        if not len(devices := self._doubted):
            return None
        sampled_ns, left_ns, pace_ns = fabric.devices.sampled_ns[devices], self.left_ns[devices], self.pace_ns[devices]
        back_ns = np.where((self.back_ns[devices] == NEVER) & (sampled_ns > left_ns), sampled_ns, self.back_ns[devices])
        self.back_ns[devices], is_back = back_ns, back_ns != NEVER
        went_on = is_back & (back_ns - left_ns <= polls * pace_ns)
        again = is_back & ~went_on & (2 * (sampled_ns - back_ns) > pace_ns)
        slowed = again & (back_ns - left_ns <= polls * (sampled_ns - back_ns))
        self.slowed_ns[devices[slowed]] = (sampled_ns - back_ns)[slowed]
        self.seen_ns[devices] = sampled_ns
        self._went_on += int(np.count_nonzero(went_on))
        self._end_doubts(devices[went_on | slowed])
        # A lone device that is back may be the one whose clock leapt.
        if not (again & ~slowed).any() or np.count_nonzero(is_back) == 1 < len(devices) - 1:
            return None
        left = np.flatnonzero(~went_on & ~slowed)
        first = devices[np.argmax(again & ~slowed)]
        group = next(one for one in _together(devices[left], self.left_ns, self.pace_ns) if first in one)
        found = Gap(group, int(self.left_ns[group[0]]), int(self.pace_ns[group].max()), int(self.back_ns[first]))
        by_a_clock = self._leapt_ns > found.since_ns and self._went_on >= _WENT_ON * (self._went_on + len(group))
        self.is_known[group[self.back_ns[group] == NEVER]] = not by_a_clock
        self._end_doubts(group)
        return None if by_a_clock else found

    def _end_doubts(self, devices: Ints) -> None:
        self.left_ns[devices] = self.back_ns[devices] = NEVER
        self._doubted = self._doubted[self.left_ns[self._doubted] != NEVER]


def _together(devices: Ints, last_ns: Ints, every_ns: Ints) -> list[Ints]:
    """Those that stopped within two polls of each other, earliest first."""
    devices = devices[np.argsort(last_ns[devices], kind="stable")]
    apart = np.diff(last_ns[devices]) > 2 * every_ns[devices][1:]
    return np.split(devices, np.flatnonzero(apart) + 1) if len(devices) else []
