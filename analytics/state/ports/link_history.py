"""Adds a snapshot to each link's recent past: its flaps, damage and top load."""

import numpy as np

from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.analytics.state.ports.links import DAMAGE_OVER_NS, FLAP_HALF_LIFE_NS
from fabricscope.model.topology import Ints

# Long enough to span the swings of DCQCN at the finest sampling.
_RECENT_SAMPLES = 16


def observe(fabric: Fabric) -> None:
    """Before detection, so that the recent past includes the present."""
    links = fabric.links
    links.down_ns[links.down_ports] = fabric.now_ns
    if len(seen := links.just_changed):
        # A source that sends only changes of state may have said long ago that a link was up, but traffic shows it.
        links.was_up[seen[fabric.is_detailed(seen) & (fabric.normal("utilization")[seen] > 0)]] = True
    if len(seen) or len(fabric.troubled):
        _count_changes(fabric, seen)
    if len(ports := fabric.damaged_ports):
        at_ns = fabric.samples(ports, "errors", "uncorrected")[:, 0]
        ports, at_ns = ports[at_ns > links.damaged_ns[ports]], at_ns[at_ns > links.damaged_ns[ports]]
        left = np.exp((links.damaged_ns[ports] - at_ns) / DAMAGE_OVER_NS)
        links.damage[ports], links.damaged_ns[ports] = links.damage[ports] * left + fabric.damage(ports), at_ns
    if len(ports := fabric.where(lambda of: of.is_notable)):
        load = fabric.utilization[ports] / np.fmax(1 - np.fmax(fabric.paused[ports], 0), 0.2)
        recent = fabric.now_ns - links.top_load_ns[ports] <= _RECENT_SAMPLES * fabric.interval_ns
        raised = ~(recent & (load < 0.98 * links.top_load[ports]))
        links.top_load[ports[raised]], links.top_load_ns[ports[raised]] = load[raised], fabric.now_ns


def _count_changes(fabric: Fabric, seen: Ints) -> None:
    """By the port's own count of them, or else as its state is seen to change."""
    links, counted, told = fabric.links, fabric.signal("transitions"), fabric.troubled
    told = told[counted[told] > 0]
    told = told[fabric.heard_ns("transitions", told) > fabric.since_ns] if len(told) else told
    seen = seen[links.was_up[seen] & np.isnan(counted[seen])]
    links.just_changed = changed = np.union1d(told, seen)
    links.changes[changed] *= 0.5 ** ((fabric.now_ns - links.changed_ns[changed]).clip(0) / FLAP_HALF_LIFE_NS)
    links.changes[told] += np.maximum(counted[told] - links.uncounted[told], 0)
    # Two collectors' stamps can cross, so that the old state comes again. A true change would have been counted.
    links.counted_ns[fabric.wiring.with_peers(told)] = fabric.now_ns
    links.changes[seen] += ~fabric.down[seen] | (2 * (fabric.now_ns - links.counted_ns[seen]) > fabric.interval_ns)
    links.uncounted[told], links.uncounted[seen] = 0, links.uncounted[seen] + 1
    links.changed_ns[changed] = fabric.now_ns
