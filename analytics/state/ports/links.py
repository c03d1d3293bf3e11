"""Each link's state, which holds until it is said to have changed, and its recent past: flaps, damage and top load."""

import numpy as np
import polars as pl

from fabricscope.analytics.state.arrays import Reals
from fabricscope.analytics.state.ports.by_id import ById
from fabricscope.analytics.state.ports.devices import Devices
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.ingest.wire.digest_tables import BIT_OF, FRESH_INTERVALS
from fabricscope.model.topology import Ints, Mask
from fabricscope.model.units import MINUTE

UNSAID, UP, DOWN = range(3)
FLAP_HALF_LIFE_NS = 20 * MINUTE
DAMAGE_OVER_NS = 10 * MINUTE
"""Damaged frames fade over this long."""


class Links(ById):
    """By port. Times are 0 for never."""

    said: Ints
    """UNSAID, UP or DOWN, as this end last told."""
    said_ns: Ints
    reported_gbps: Reals
    was_up: Mask
    down: Mask
    """An end says so, and the other has not said otherwise since."""
    down_ns: Ints
    """When it was last seen so."""
    changes: Reals
    """Between up and down, as of the latest, the older ones fading."""
    changed_ns: Ints
    counted_ns: Ints
    """When either end last counted one."""
    uncounted: Reals
    """Changes that were seen while its own count of them was not to be had."""
    damage: Reals
    """Damaged frames or uncorrectable codewords, as of the latest, the older ones fading."""
    damaged_ns: Ints
    top_load: Reals
    top_load_ns: Ints

    def __init__(self) -> None:
        times = {f"{name}_ns": np.int64(0) for name in ("said", "down", "changed", "counted", "damaged", "top_load")}
        reals = dict.fromkeys(("reported_gbps", "changes", "uncounted", "damage", "top_load"), np.float32(0))
        super().__init__(**times, **reals, said=np.int8(UNSAID), was_up=np.False_, down=np.False_)
        self.down_ports = self.slow_ports = self._said_down = np.empty(0, np.int64)
        """The first leaves out those that are not in use. The second report less than their nominal speed."""
        self.just_changed: Ints = np.empty(0, np.int64)
        """The ports that went down or came up since the previous snapshot."""

    def rewire(self, new_ids: Ints, wiring: Wiring) -> None:
        self.move(new_ids, len(wiring))
        self.down_ports = np.flatnonzero(self.down)
        self._said_down = self.slow_ports = np.empty(0, np.int64)
        self._list(np.flatnonzero((self.said == DOWN) | (self.reported_gbps > 0)), wiring)

    def add(self, rows: pl.DataFrame, ports: Ints, wiring: Wiring) -> None:
        times, up, speed = (rows[name].to_numpy() for name in ("ts_ns", "up", "speed_gbps"))
        told = (up == up) & (times >= self.said_ns[ports])
        self.said[ports[told]], self.said_ns[ports[told]] = np.where(up[told] > 0, UP, DOWN), times[told]
        self.reported_gbps[ports[speed == speed]] = speed[speed == speed]
        self.was_up[ports[rows["was_up"].to_numpy()]] = True
        self._list(ports, wiring)

    def is_said_up(self, ports: Ints, wiring: Wiring, devices: Devices) -> Mask:
        """A worker repeats only bad news, so after a restart a port that is polled for its state is taken to be up."""
        polled = devices.signals[wiring.device[ports]] & BIT_OF["up"] != 0
        return np.asarray((self.said[ports] == UP) | ((self.said[ports] == UNSAID) & polled))

    def told_ns(self, ports: Ints, wiring: Wiring, devices: Devices) -> Ints:
        """When each last told its state."""
        return np.maximum(self.said_ns[ports], devices.restated_ns[wiring.device[ports]])

    def renew(self, wiring: Wiring, devices: Devices, interval_ns: int) -> None:
        """Works out which links are down."""
        ports, before = self._said_down, self.down_ports
        if not len(ports) and not len(before):
            self.just_changed = before
            return
        far = wiring.far_ends(ports)
        outdated = (
            self.told_ns(far, wiring, devices) - self.told_ns(ports, wiring, devices) > FRESH_INTERVALS * interval_ns
        )
        self.down_ports = np.unique(wiring.with_peers(ports[~(outdated & self.is_said_up(far, wiring, devices))]))
        self.down[before], self.down[self.down_ports] = False, True
        self.just_changed = np.setxor1d(before, self.down_ports, assume_unique=True)

    def _list(self, ports: Ints, wiring: Wiring) -> None:
        down = ports[(self.said[ports] == DOWN) & (wiring.cabled[ports] | self.was_up[ports])]
        self._said_down = np.union1d(self._said_down[self.said[self._said_down] == DOWN], down)
        ports = np.concatenate([self.slow_ports, ports])
        reported = self.reported_gbps[ports]
        self.slow_ports = np.unique(ports[(reported > 0) & (reported < wiring.speed_gbps[ports])])
