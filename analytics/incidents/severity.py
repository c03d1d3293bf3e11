"""Whether a fault pages, warns or is only noted."""

from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.persistence import has_persisted
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.model.incident import SEVERITY_RANK, Severity

_PAGING_SLOWDOWN = 2


def gravest(*severities: Severity) -> Severity:
    return max(severities, key=SEVERITY_RANK.__getitem__)


def severity_of(track: Track, reach: Reach, settings: DiagnosisSettings) -> Severity:
    finding, harmed = track.latest, [job for job in track.jobs.values() if job.gpu_hours_lost is not None]
    if track.kind in ("straggler", "tail_latency"):
        # All ranks computing for longer may well be meant.
        by_design = track.kind == "tail_latency" and finding.layer == "compute"
        crippled = any((job.slowdown or _PAGING_SLOWDOWN) >= _PAGING_SLOWDOWN for job in harmed)
        return "page" if crippled and finding.severity != "info" and not by_design else finding.severity
    if harmed:
        return "page"
    if finding.proof != "direct":
        if track.votes.total() < settings.harmless_samples and reach.is_watched(track):
            return "info"
        return "warn" if finding.proof == "hint" else finding.severity
    # A link that flaps may also have cut off a host.
    shown = (one for one in track.newest.values() if one.proof == "direct" and has_persisted(track, one, settings))
    severity = gravest(finding.severity, *(one.severity for one in shown))
    return (
        "warn" if severity == "page" and not (reach.carries_traffic(track) or reach.untimed_jobs(track)) else severity
    )
