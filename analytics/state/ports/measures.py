"""Ports' measures, from what both ends of each link say. Each is worked out when it is first asked for."""

from functools import cached_property

import numpy as np

from fabricscope.analytics.state.arrays import Reals, first_known
from fabricscope.analytics.state.ports.latest import ROW
from fabricscope.analytics.state.ports.signals import Signals
from fabricscope.model.signals import DEEP_BYTES

_LONGEST_PAUSE_BITS = 65_535 * 512
# Without a speed, assume a fast port: a frame holds it least, and its queue drains soonest.
_FAST_GBPS = 400


class Measures(Signals):
    @cached_property
    def reported_gbps(self) -> Reals:
        own = self.of.links.reported_gbps[self.ports]
        own = np.where(own > 0, own, np.float32(np.nan))
        return np.fmin(own, self.far(own))

    @cached_property
    def speed_gbps(self) -> Reals:
        return first_known(self.of.wiring.speed_gbps[self.ports], self.reported_gbps)

    @cached_property
    def gbps(self) -> Reals:
        """An end that was sent in detail knows better than a summary."""
        own, far = first_known(self.signal("tx_gbps"), self.signal("gbps")), self.far(self.signal("rx_gbps"))
        far_is_exact = (
            self._summed_up & self._cabled & ~self._summed_up[self._peer] & ~self.of.wiring.on_host[self.ports]
        )
        return np.where(far_is_exact, first_known(far, own), first_known(own, far))

    @cached_property
    def utilization(self) -> Reals:
        return first_known(self.gbps / self.speed_gbps)

    @cached_property
    def normal_utilization(self) -> Reals:
        own, far = first_known(self.normal("tx_gbps"), self.normal("gbps")), self.far(self.normal("rx_gbps"))
        far_is_exact = ~self.has_entry & self._cabled & self.has_entry[self._peer]
        return first_known(np.where(far_is_exact, first_known(far, own), first_known(own, far)) / self.speed_gbps)

    @cached_property
    def normal_peak(self) -> Reals:
        return np.fmax(self.normal("peak_bytes"), self.normal("depth_bytes"))

    @cached_property
    def lossless_gbps(self) -> Reals:
        """Queues are often polled more slowly than ports, and no class sends more than its port."""
        return np.fmin(self._sum(self._fresh("gbps"), self._lossless), self.gbps)

    @cached_property
    def training_gbps(self) -> Reals:
        return self._sum(self._fresh("gbps"), self.of.training[self.entries])

    @cached_property
    def other_gbps(self) -> Reals:
        return self._sum(self._fresh("gbps"), ~self.of.training[self.entries])

    @cached_property
    def peak(self) -> Reals:
        return self._most(self._deepest, self._lossless)

    @cached_property
    def other_peak(self) -> Reals:
        return self._most(self._deepest, ~self.of.training[self.entries])

    @cached_property
    def previous_depth(self) -> Reals:
        previous = self.of.latest.values[ROW["depth_bytes_previous"], self.entries]
        return self._most(previous + 0 * self._fresh("depth_bytes"), self._lossless)

    @cached_property
    def queue_delay_ns(self) -> Reals:
        return self.peak * 8 / first_known(self.speed_gbps, _FAST_GBPS)

    @cached_property
    def ecn_fraction(self) -> Reals:
        marks = self.signal("ecn_marked_per_s")
        return np.where(marks > 0, self.signal("ecn_fraction"), marks)

    @cached_property
    def usual_share(self) -> Reals:
        """How much of its marks, or of a deep queue, is normal for it. The smaller counts."""
        marks, peak = self.signal("ecn_marked_per_s"), self.peak
        of_marks = self.normal("ecn_marked_per_s") / np.where(marks > 0, marks, np.nan)
        return np.fmin(of_marks, self.normal_peak / np.where(peak > DEEP_BYTES, peak, np.nan))

    @cached_property
    def timed_pause(self) -> Reals:
        ours, theirs = self.signal("paused_fraction"), self.far(self.signal("pausing_fraction"))
        if not ((ours > 0) | (theirs > 0)).any():
            return np.fmax(ours, theirs)
        # An end that is polled far more often knows the present better.
        their_ns = self.clock("pausing_fraction")[1][self._peer]
        prompter = (theirs == theirs) & (their_ns > 0) & (3 * their_ns < self.clock("paused_fraction")[1])
        # Where the two ends' clocks differ, the peer's word can contradict what the port has just sent.
        contradicted = theirs + self.lossless_gbps / self.speed_gbps > 1.1
        return np.where(prompter, theirs, np.where(contradicted, ours, np.fmax(ours, theirs)))

    @cached_property
    def paused(self) -> Reals:
        return (
            first_known(self.timed_pause, self._estimated_pause())
            if np.isnan(self.timed_pause).any()
            else self.timed_pause
        )

    @cached_property
    def pausing(self) -> Reals:
        counted = self._held_by(self.signal("pfc_tx_per_s"))
        return first_known(self.far(self.paused), self.signal("pausing_fraction"), counted)

    @cached_property
    def _deepest(self) -> Reals:
        """Of each entry."""
        latest, depth, peak = self.of.latest, self._fresh("depth_bytes"), self._fresh("peak_bytes")
        # Some watermarks are never cleared. One that has not moved is old news, unless the queue shows it too.
        shown = (abs(peak - latest.values[ROW["peak_bytes_previous"], self.entries]) > 0) | (peak == 0)
        for name in ("ecn_marked_per_s", "paused_fraction", "pfc_rx_per_s"):
            shown |= self._fresh(name) > 0
        rows = [[ROW["depth_bytes"]], [ROW["peak_bytes"]]], self.entries
        (spot_ns, mark_ns), (spot_every_ns, mark_every_ns) = latest.sampled_ns[rows], latest.interval_ns[rows]
        # One that is polled far more slowly says little about now.
        prompt = (mark_every_ns <= 2 * spot_every_ns) & (mark_ns >= spot_ns - spot_every_ns // 2)
        return np.where(shown & (prompt | np.isnan(depth)), np.fmax(depth, peak), depth)

    def _estimated_pause(self) -> Reals:
        """The most that the frames counted could have held it."""
        frames = np.fmax(self.signal("pfc_rx_per_s"), self.far(self.signal("pfc_tx_per_s")))
        idle = 1 - first_known(self.lossless_gbps / self.speed_gbps, 0).clip(0, 1)
        # InfiniBand has no pause. The length of a wait tick varies by chip; it is taken as the time of 8 bytes.
        waited = np.minimum(self.signal("xmit_wait_per_s") * 64 / (self.speed_gbps * 1e9), idle)
        # One frame can hold a port until it is released, so a full queue that has sent nothing since is held too.
        stuck = (self.lossless_gbps == 0) & (self.signal("depth_bytes") > 0) & (self.previous_depth > 0)
        stuck[stuck] = np.isin(self.ports[stuck], self.of.were_paused) & ~self.of.links.down[self.ports[stuck]]
        return np.where(np.isnan(frames), waited, np.where(stuck, 1, np.minimum(self._held_by(frames), idle)))

    def _held_by(self, frames_per_s: Reals) -> Reals:
        return np.minimum(frames_per_s * _LONGEST_PAUSE_BITS / (first_known(self.speed_gbps, _FAST_GBPS) * 1e9), 1)
