"""When a fault has shown for long enough to count, which of its kinds leads, and how long it must be gone."""

from fabricscope.analytics.detectors.finding import Finding
from fabricscope.analytics.detectors.registry import precedence
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.analytics.state.ports.links import FLAP_HALF_LIFE_NS
from fabricscope.model.units import MS

# A kind that is more specific takes over once it has this share of the leading kind's samples.
_CONTENDER_SHARE = 0.5
# Samples that cover this long have averaged over a fault's ups and downs, and need no others to confirm them.
# It is 10 s less some jitter, or half of all polls at that common period would fall short.
_PERSISTENT_NS = 9500 * MS
# Outages that are further apart than this no longer add up to a flap.
_STILL_FLAPPING_NS = 3 * FLAP_HALF_LIFE_NS


def has_persisted(track: Track, finding: Finding, settings: DiagnosisSettings) -> bool:
    votes = track.votes[finding.kind]
    if votes >= (finding.samples_to_open or settings.samples_to_open):
        return True
    # A fault's first sample may cover only a part of it.
    telling = votes >= max(finding.least_samples, 1 if finding.proof == "direct" else 2)
    return finding.kind != "rule" and telling and votes * finding.sample.interval_ns >= _PERSISTENT_NS


def clear_ns(track: Track, settings: DiagnosisSettings) -> int:
    """How long it must be absent for an episode to be over."""
    samples = 2 if track.kind == "rule" else settings.samples_to_resolve
    return max(samples * track.interval_ns - track.interval_ns // 2, track.latest.least_clear_ns)


def hold_ns(track: Track, settings: DiagnosisSettings) -> int:
    """The same for the incident. A part that keeps relapsing stays open, so that it alerts no more."""
    return max(clear_ns(track, settings), min(2 * track.lull_ns, settings.relapse_within))


def leader(track: Track, settings: DiagnosisSettings) -> Finding:
    """One sample at the edge of a fault can look like another kind, so the kinds seen lately take a vote."""
    if len(track.newest) == 1 and not track.incident:
        return next(iter(track.newest.values()))
    lately_ns = hold_ns(track, settings)
    # Stale samples outlast a fault's end, and must not rename it.
    spans = {track.kind: 2 * lately_ns} if track.incident else {}
    kinds = [one for one in track.newest.values() if track.last_ns - one.sample.at_ns <= spans.get(one.kind, lately_ns)]
    if (flap := track.newest.get("link_flap")) and track.last_ns - flap.sample.at_ns <= _STILL_FLAPPING_NS:
        kinds = [one for one in kinds if one.kind not in ("link_down", "link_flap")] + [flap]
    if not track.incident and (storm := track.newest.get("pause_storm")) and storm.sample.at_ns == track.last_ns:
        kinds = [one for one in kinds if one.kind != "slow_receiver"]  # which its first samples looked like
    persistent = [finding for finding in kinds if has_persisted(track, finding, settings)]
    if track.incident and track.latest.proof != "hint":
        persistent = [finding for finding in persistent if finding.proof != "hint"]
    if not persistent:
        if track.incident:
            return track.latest
        # None is recent if its samples have gone back in time.
        kinds = kinds or list(track.newest.values())
        return max(kinds, key=lambda finding: (track.votes[finding.kind], -precedence(finding.kind)))
    most = max(track.votes[finding.kind] for finding in persistent)
    # A detector that sets its own persistence has done its own counting, and a hint has to win outright.
    share = {"direct": _CONTENDER_SHARE, "pattern": _CONTENDER_SHARE, "hint": 1}
    contenders = [one for one in persistent if one.samples_to_open or track.votes[one.kind] >= share[one.proof] * most]
    return min(contenders, key=lambda finding: (finding.proof == "hint", precedence(finding.kind)))
