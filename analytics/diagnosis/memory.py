"""What each port did before this moment: its normal values, and its recent past."""

import numpy as np

from analytics.diagnosis.fabric import Fabric
from analytics.diagnosis.wiring import Wiring
from fabricmodel.tables import PORTS
from fabricmodel.topology import Floats, Mask

NORMAL_OVER_SAMPLES = 60
# Long enough to span the swings of DCQCN at the finest sampling.
RECENT_SAMPLES = 16
_FLAP_HALF_LIFE_SAMPLES = 20

_MEASURES = ("utilization", "ecn_fraction", "peak", "paused", "congested")
_SETTLED_SAMPLES = 5


class Memory:
    def __init__(self, wiring: Wiring, before: "Memory | None" = None) -> None:
        self._ports = wiring.ports
        self._arrays = {
            name: np.full(len(wiring), np.nan) for name in (*_MEASURES, "ceiling", "ceiling_ns", "changed_ns")
        }
        self._arrays |= {name: np.zeros(len(wiring)) for name in ("samples", "changes", "was_down", "was_up")}
        if before is not None:
            moved = wiring.ports.with_row_index("new").join(before._ports.with_row_index("old"), on=["device", "port"])
            for name, array in self._arrays.items():
                array[moved["new"].to_numpy()] = before._arrays[name][moved["old"].to_numpy()]

    def normal(self, measure: str) -> Floats:
        """A running mean of `utilization`, `ecn_fraction`, `peak`, `paused` or `congested`, outside of faults."""
        return self._arrays[measure]

    @property
    def settled(self) -> Mask:
        """Ports that have been watched for long enough to have a normal."""
        return np.asarray(self._arrays["samples"] >= _SETTLED_SAMPLES)

    @property
    def ceiling(self) -> Floats:
        """The highest recent utilization, counting only the time that the port was free to send."""
        return self._arrays["ceiling"]

    @property
    def changes(self) -> Floats:
        """Changes between up and down, the older ones fading."""
        return self._arrays["changes"]

    @property
    def changed_ns(self) -> Floats:
        return self._arrays["changed_ns"]

    @property
    def was_up(self) -> Mask:
        return np.asarray(self._arrays["was_up"] > 0)

    def observe(self, fabric: Fabric) -> None:
        """Before detection, so that the recent past includes the present."""
        ceiling, since = self.ceiling, self._arrays["ceiling_ns"]
        free = fabric.utilization / np.maximum(1 - np.nan_to_num(fabric.paused), 0.2)
        renew = ~(free < ceiling * 0.98) | (fabric.now_ns - since > RECENT_SAMPLES * fabric.interval_ns)
        np.copyto(ceiling, free, where=renew)
        np.copyto(since, fabric.now_ns, where=renew)
        if fabric.has("up") or fabric.has("transitions"):
            self._count_changes(fabric)

    def learn(self, fabric: Fabric, congested: Mask, abnormal: Mask) -> None:
        """After detection, so that a fault never becomes the normal."""
        samples = self._arrays["samples"]
        samples += ~abnormal
        weight = np.where(abnormal, 0, 1 / np.clip(samples, 1, NORMAL_OVER_SAMPLES))
        for measure in _MEASURES:
            mean, now = self._arrays[measure], congested if measure == "congested" else getattr(fabric, measure)
            np.copyto(mean, now, where=np.isnan(mean) & ~abnormal)
            np.add(mean, weight * (now - mean), out=mean, where=~np.isnan(now))

    def _count_changes(self, fabric: Fabric) -> None:
        counted = fabric.new(PORTS.name, "transitions")
        seen = (fabric.down != (self._arrays["was_down"] > 0)) & self.was_up
        new = np.where(np.isnan(fabric.port("transitions")), seen, np.nan_to_num(counted))
        fading = 0.5 ** ((fabric.now_ns - fabric.since_ns) / (_FLAP_HALF_LIFE_SAMPLES * fabric.interval_ns))
        self._arrays["changes"] = self.changes * fading + new
        self.changed_ns[new > 0] = fabric.now_ns
        self._arrays["was_down"][:] = fabric.down
        self._arrays["was_up"][fabric.port("up") == 1] = 1
