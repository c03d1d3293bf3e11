"""What each fault costs the jobs that it touches."""

from analytics.diagnosis.finding import Moment
from analytics.diagnosis.impact import Reach
from analytics.diagnosis.track import Track
from fabricmodel.incident import JobImpact
from fabricmodel.units import HOUR


def count_losses(moment: Moment, reach: Reach, tracks: list[Track]) -> None:
    """Faults that touch one job share its loss, so that the GPU-hours of all incidents add up."""
    now_ns = moment.fabric.now_ns
    faults: dict[str, list[Track]] = {}
    for track in tracks:
        for name in sorted(reach.suffering(track)):
            faults.setdefault(name, []).append(track)
    for name, sharing in faults.items():
        job = moment.jobs.by_name[name]
        for track in sharing:
            lost, before = reach.lost_share(track, job), track.jobs.get(name)
            # Before its first charge, the fault is taken to have cost as much since its onset.
            since_ns = track.charged_ns.get(name, track.start_ns if before is None else moment.fabric.since_ns)
            hours = job.ranks * lost * max(0, now_ns - since_ns) / HOUR / len(sharing)
            stalled = lost >= 1 or (before is not None and before.slowdown is None)
            worst = None if stalled else round(max(1 / (1 - lost), (before and before.slowdown) or 0), 3)
            so_far = (before and before.gpu_hours_lost) or 0
            track.jobs[name] = JobImpact(job=name, gpus=job.ranks, slowdown=worst, gpu_hours_lost=so_far + hours)
    for track in tracks:
        track.charged_ns.update(dict.fromkeys(track.jobs.keys() & moment.jobs.by_name.keys(), now_ns))
