"""Whether a fault that no longer shows is over, or only out of sight."""

import numpy as np

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.incidents.persistence import clear_ns, hold_ns
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.ports.links import UNSAID
from fabricscope.model.incident import Incident
from fabricscope.model.topology import Ints

# A switch or plane that has come back may have left a few links behind, of which nothing is said.
_MOST_LINKS = 0.9


def follow_recovery(track: Track, snapshot: Snapshot, settings: DiagnosisSettings) -> Incident | None:
    """Silence from the root is no recovery."""
    now_ns, well_ns = snapshot.fabric.now_ns, clean_ns(track, snapshot)
    if snapshot.last and track.latest.end_is_told:
        well_ns = max(well_ns, clear_ns(track, settings))
    recovered, was_quiet = well_ns >= hold_ns(track, settings), track.quiet
    given_up = now_ns - track.seen_ns - well_ns * was_quiet >= settings.give_up_after
    if not (well_ns >= clear_ns(track, settings) or given_up) or (was_quiet and not (recovered or given_up)):
        return None
    track.end_episode()
    incident = track.describe(now_ns, resolved=recovered or given_up)
    if given_up and not recovered:
        missing = (*incident.missing, "The root stopped reporting, so no recovery was seen.")
        return incident.model_copy(update={"missing": missing})
    return incident


def still_unseen(track: Track, snapshot: Snapshot) -> bool:
    """A look-back shows no device that has been silent for longer, and no link's state if only changes are sent."""
    root, wiring = track.latest.root, snapshot.wiring
    if track.restored and track.kind == "telemetry_gap":
        names = [root.device] if root.device else [device for device, _ in track.victims]
        devices = np.array([wiring.device_ids[name] for name in names if name in wiring.device_ids], np.int64)
        return len(devices) < len(names) or bool(((snapshot.fabric.heard[0] < 0) & ~wiring.retired)[devices].any())
    if not track.unheard_links:
        # While its whole switch is down, a link is not found by itself.
        port = wiring.names.id(root.device, root.port) if track.kind == "link_down" else None
        return port is not None and bool(wiring.cabled[port] and snapshot.fabric.down[port])
    ports = _ports_at_root(track, snapshot)
    if not len(ports := ports[wiring.cabled[ports]]):
        return False
    said, own = snapshot.fabric.links.said, wiring.mask(ports)
    links = ports[~own[ports ^ 1] | (ports % 2 == 0)]
    heard = np.count_nonzero((said[links] != UNSAID) | (said[links ^ 1] != UNSAID))
    if heard >= _MOST_LINKS * min(track.unheard_links, len(links)):
        track.unheard_links = 0
    return track.unheard_links > 0


def cover_outage(track: Track, snapshot: Snapshot) -> None:
    """A switch or plane that is down by the incident log alone still explains what is found on its links."""
    if track.kind in ("switch_down", "plane_down") and not track.devices:
        devices = _devices_at_root(track, snapshot).tolist()
        track.devices.update(snapshot.wiring.devices[device] for device in devices)
        track.cover(snapshot.wiring.links_of(tuple(devices)))


def clean_ns(track: Track, snapshot: Snapshot) -> int:
    """For how long the root has reported without showing the fault."""
    root, now_ns, wiring = track.latest.root, snapshot.fabric.now_ns, snapshot.wiring
    job = snapshot.jobs.by_name.get(str(root.job))
    if track.kind == "rule" or (job and job.ended_ns is not None and job.ended_ns <= now_ns):
        return now_ns - track.seen_ns
    if job and track.kind == "straggler" and job.stalls and job.stall_ended_ns > track.last_ns:
        return job.last_ns - track.last_ns - job.stalls[-1][1]  # it could not show while the job hung
    if job or (track.restored and root.job is not None):
        return job.last_ns - track.last_ns if job else 0
    if track.unheard_links and _is_loose_and_unheard(track, snapshot):
        return 0
    port = wiring.names.id(root.device, root.port)
    if port is None or snapshot.fabric.down[port] or wiring.retired[wiring.device[port]]:
        return now_ns - track.seen_ns
    return snapshot.fabric.sampled_ns(port) - track.last_ns


def _is_loose_and_unheard(track: Track, snapshot: Snapshot) -> bool:
    """No topology says that its links still exist, so it is given up on in time, like any silent root."""
    if track.latest.root.plane or snapshot.wiring.retired[_devices_at_root(track, snapshot)].any():
        return False
    return not snapshot.fabric.links.was_up[_ports_at_root(track, snapshot)].any()


def _devices_at_root(track: Track, snapshot: Snapshot) -> Ints:
    root, wiring = track.latest.root, snapshot.wiring
    names, plane_of = wiring.layout.planes
    if root.plane in names:
        return np.flatnonzero(plane_of == names.index(root.plane))
    return wiring.nics_of([root.device] if root.device else [])


def _ports_at_root(track: Track, snapshot: Snapshot) -> Ints:
    root, wiring = track.latest.root, snapshot.wiring
    if root.device and root.port:
        return wiring.names.known_ids([(root.device, root.port)])
    return wiring.ports_on(_devices_at_root(track, snapshot))
