"""A job's hang and its tail share an incident, since a job that crawls looks like now one and now the other.

Short transfers also jitter by many times their length, at no cost. Such a tail must not take in what befalls the job.
"""

from fabricscope.analytics.detectors.finding import Finding
from fabricscope.analytics.incidents.losses import Ledger
from fabricscope.analytics.incidents.track import Track
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.jobs.steps import CRAWLING, PACE_STEPS
from fabricscope.model.incident import Incident


def is_beside_the_point(finding: Finding, track: Track, job: Job, ledger: Ledger) -> bool:
    """Whether it is a tail that does not belong in the open incident: jitter after a page, or a straggler's pace."""
    if finding.kind != "tail_latency" or not track.incident:
        return False
    if track.kind == "hang" or (finding.in_transfers and track.severity == "page"):
        return not _is_costly(finding, job, ledger)
    if finding.in_transfers or not track.latest.in_transfers or not _is_slow(job, PACE_STEPS):
        return False
    return not (_is_slow(job, job.steps_to_blame) and _crawls(job, ledger))


def is_a_new_fault(finding: Finding, track: Track, job: Job, ledger: Ledger) -> bool:
    """Whether it is a hang that the job's tail was no forerunner of."""
    if (finding.kind, track.kind) != ("hang", "tail_latency") or "hang" in track.newest:
        return False
    return (track.severity != "page" or track.quiet) and not _crawls(job, ledger)


def goes_on_from(past: Incident, track: Track, job: Job, ledger: Ledger) -> bool:
    """Whether it is the job's resolved incident again, and not a hang after jitter, nor jitter after a page."""
    if track.kind != "tail_latency":
        return past.kind == track.kind or past.severity == "page"
    may_be_jitter = past.kind == "hang" or (past.severity == "page" and track.latest.in_transfers)
    return not may_be_jitter or _is_costly(track.latest, job, ledger)


def _is_costly(tail: Finding, job: Job, ledger: Ledger) -> bool:
    return tail.effects != () if tail.in_transfers else _crawls(job, ledger)


def _crawls(job: Job, ledger: Ledger) -> bool:
    return _is_slow(job, PACE_STEPS) and ledger.is_unexplained(job)


def _is_slow(job: Job, steps: int) -> bool:
    return job.steps.least_slowdown(steps) >= CRAWLING
