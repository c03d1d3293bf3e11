"""Switches and planes that may have failed whole. Their neighbours are polled in turn, so it shows a link at a time."""

from typing import NamedTuple

import numpy as np

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.state.ports.links import DOWN
from fabricscope.model.topology import Ints

# By then every neighbour has had its say, even if it missed a poll.
_WAIT_POLLS = 2.5


class Waits(NamedTuple):
    """In nanoseconds, by switch."""

    switches: dict[int, int]
    """For those that may be down themselves."""
    planes: dict[int, int]
    """For those whose plane may be."""

    def of(self, device: int) -> int:
        return max(self.switches.get(device, 0), self.planes.get(device, 0))


def time_to_wait(snapshot: Snapshot, failed: Ints) -> Waits:
    """How long an outage should wait, to be told as part of a larger one.

    A lone link never waits, nor do scattered ones once a link beside them has been seen up since. That reading may be
    a cached one, so it does not outweigh several links that a switch has just lost.
    """
    fabric, wiring = snapshot.fabric, snapshot.wiring
    failed = failed[wiring.cabled[failed] & ~wiring.on_host[failed]]
    waits = Waits({}, {})
    names, plane_of = wiring.layout.planes
    to_hosts = failed[wiring.faces_host[failed]]
    for plane in np.unique(plane_of[wiring.device[to_hosts]]).tolist() if len(names) > 1 else ():
        lost = to_hosts[plane_of[wiring.device[to_hosts]] == plane]
        if plane >= 0 and len(lost) > 1 and len(sampled := wiring.layout.sampled_plane_links[plane]):
            news, wait_ns = _down_since_any_was_up(snapshot, lost, sampled)
            if len(np.unique(wiring.device[news])) > 1 or _have_just_lost_several(snapshot, lost, wait_ns) > 1:
                waits.planes.update(dict.fromkeys(np.flatnonzero(plane_of == plane).tolist(), wait_ns))
    # A switch that has told of a link itself outlived that link.
    untold = failed[fabric.links.said[failed] != DOWN]
    (devices, counts), is_untold = np.unique(wiring.device[untold], return_counts=True), wiring.mask(untold)
    for device in set(devices[counts > 1].tolist()) - waits.planes.keys():
        ports = wiring.ports_of(device)
        news, wait_ns = _down_since_any_was_up(snapshot, lost := ports[is_untold[ports]], ports)
        most = 2 * len(lost) > wiring.cabled[ports].sum()
        if len(news) > 1 or most or _have_just_lost_several(snapshot, lost, wait_ns):
            waits.switches[device] = wait_ns
    return waits


def _have_just_lost_several(snapshot: Snapshot, lost: Ints, within_ns: int) -> int:
    """How many switches have, by what the far ends say."""
    fresh = lost[snapshot.fabric.now_ns - snapshot.fabric.links.changed_ns[lost ^ 1] <= within_ns]
    return int(np.count_nonzero(np.unique(snapshot.wiring.device[fresh], return_counts=True)[1] > 1))


def _down_since_any_was_up(snapshot: Snapshot, lost: Ints, beside: Ints) -> tuple[Ints, int]:
    """Those of `lost` that were seen down after all `beside` them were last seen up, and a wait."""
    fabric = snapshot.fabric
    up = beside[snapshot.wiring.cabled[beside] & ~fabric.down[beside]]
    up = up[fabric.has_told(up) | fabric.has_told(up ^ 1)]
    up_ns = fabric.samples(np.concatenate([up, up ^ 1]), "up")[:, 0].max(initial=0)
    near, far = fabric.samples(lost, "up"), fabric.samples(lost ^ 1, "up")
    # State that is sent only when it changes has no cadence, and the device's other rows have.
    poll_ns = int(fabric.heard[1][snapshot.wiring.peer_device[lost]].max()) or fabric.interval_ns
    return lost[np.maximum(near[:, 0], far[:, 0]) > up_ns], int(_WAIT_POLLS * poll_ns)
