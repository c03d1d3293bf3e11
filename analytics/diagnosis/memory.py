"""What each port did before this moment: its normal values, and its recent past."""

import numpy as np

from analytics.diagnosis.arrays import Reals, Records, extended
from analytics.diagnosis.fabric import Fabric
from fabricmodel.jit import compiled
from fabricmodel.topology import Ints, Mask

NORMAL_OVER_SAMPLES = 60
# Long enough to span the swings of DCQCN at the finest sampling.
RECENT_SAMPLES = 16
_FLAP_HALF_LIFE_SAMPLES = 20

_MEASURES = ("utilization", "ecn_fraction", "peak", "paused", "congested")
_SETTLED_SAMPLES = 5
# A mean that fades further would become a subnormal number, which some processors take far longer over.
_FADED = np.float32(1e-20)
_AT_FIRST: dict[str, np.generic] = {
    **dict.fromkeys((*_MEASURES, "ceiling"), np.float32(np.nan)),
    **dict.fromkeys(("ceiling_ns", "changed_ns"), np.int64(-1)),
    **dict.fromkeys(("was_down", "was_up"), np.False_),
    "samples": np.uint8(0),
    "changes": np.float32(0),
}


class Memory:
    def __init__(self) -> None:
        self._arrays: dict[str, Records] = {name: np.empty(0, first.dtype) for name, first in _AT_FIRST.items()}

    def grow(self, size: int) -> None:
        self._arrays = {name: extended(array, size, _AT_FIRST[name]) for name, array in self._arrays.items()}

    def move(self, new_ids: Ints, size: int) -> None:
        """To another numbering of the ports, in which those that are gone have a negative id."""
        kept = np.flatnonzero(new_ids >= 0)
        new_ids = new_ids[kept]
        for name, old in self._arrays.items():
            self._arrays[name] = np.full(size, _AT_FIRST[name])
            self._arrays[name][new_ids] = old[kept]

    def normal(self, measure: str) -> Reals:
        """A running mean of `utilization`, `ecn_fraction`, `peak`, `paused` or `congested`, outside of faults."""
        return self._arrays[measure]

    def settled(self, ports: Ints) -> Mask:
        """Whether these ports have been watched for long enough to have a normal."""
        return np.asarray(self._arrays["samples"][ports] >= _SETTLED_SAMPLES)

    @property
    def ceiling(self) -> Reals:
        """The highest recent utilization, counting only the time that the port was free to send."""
        return self._arrays["ceiling"]

    @property
    def changes(self) -> Reals:
        """Changes between up and down, the older ones fading."""
        return self._arrays["changes"]

    @property
    def changed_ns(self) -> Ints:
        return self._arrays["changed_ns"]

    @property
    def was_up(self) -> Mask:
        return self._arrays["was_up"]

    def observe(self, fabric: Fabric) -> None:
        """Before detection, so that the recent past includes the present."""
        times = fabric.now_ns, RECENT_SAMPLES * fabric.interval_ns
        _follow_ceiling(self.ceiling, self._arrays["ceiling_ns"], fabric.utilization, fabric.paused, *times)
        if fabric.has("up") or fabric.has("transitions"):
            self._count_changes(fabric)

    def learn(self, fabric: Fabric, congested: Mask, abnormal: Mask) -> None:
        """After detection, so that a fault never becomes the normal."""
        samples = self._arrays["samples"]
        samples += ~abnormal & (samples < NORMAL_OVER_SAMPLES)
        for measure in _MEASURES:
            now = congested if measure == "congested" else getattr(fabric, measure)
            _follow_mean(self._arrays[measure], now, samples, abnormal)

    def _count_changes(self, fabric: Fabric) -> None:
        """By the port's own count of them, or else as its state is seen to change."""
        counted, changes, was_down = fabric.port("transitions"), self.changes, self._arrays["was_down"]
        changes *= 0.5 ** ((fabric.now_ns - fabric.since_ns) / (_FLAP_HALF_LIFE_SAMPLES * fabric.interval_ns))
        told, seen = fabric.troubled, np.flatnonzero(fabric.down != was_down)
        told = told[(counted[told] > 0) & (fabric.port("transitions_heard_ns")[told] > fabric.since_ns)]
        was_down[seen] = fabric.down[seen]
        seen = seen[self.was_up[seen] & np.isnan(counted[seen])]
        changes[told] += counted[told]
        changes[seen] += 1
        self.changed_ns[told] = self.changed_ns[seen] = fabric.now_ns
        self._arrays["was_up"] |= fabric.said_up


@compiled
def _follow_ceiling(ceiling: Reals, since: Ints, load: Reals, paused: Reals, now_ns: int, lasts_ns: int) -> None:
    whole, least = np.float32(1), np.float32(0.2)
    for port in range(len(ceiling)):
        free = load[port] / (max(whole - paused[port], least) if paused[port] > 0 else whole)
        stands = (free < ceiling[port] * np.float32(0.98)) & (now_ns - since[port] <= lasts_ns)
        ceiling[port], since[port] = ceiling[port] if stands else free, since[port] if stands else now_ns


@compiled
def _follow_mean(means: Reals, values: Records, samples: Records, abnormal: Mask) -> None:
    # Written without branches, so that it is vectorised.
    for port in range(len(means)):
        mean, now, frozen, count = means[port], np.float32(values[port]), abnormal[port], np.float32(samples[port])
        moved = mean + (now - mean) / count
        moved = now if mean != mean else moved
        moved = np.float32(0) if moved < _FADED else moved
        means[port] = mean if frozen | (now != now) else moved
