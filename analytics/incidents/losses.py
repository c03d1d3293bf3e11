"""What each fault costs. Time that a job has lost is charged once, to the fault that began with it."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from fabricscope.analytics.detectors.finding import Snapshot
from fabricscope.analytics.detectors.registry import CONGESTION, STOPPAGES, kind_of
from fabricscope.analytics.incidents.impact import Reach
from fabricscope.analytics.incidents.track import HEAD_START_SAMPLES, Track
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.jobs.steps import PACE_STEPS
from fabricscope.ingest.event_time.times import BEFORE_ALL
from fabricscope.model.incident import JobImpact
from fabricscope.model.units import HOUR

# A job that is this much slower than its known faults have made it has another.
_WORSE = 1.4
# A step within this of what was expected has only jittered.
_JITTER = 1.05
_KEPT_POLLS = 32


@dataclass
class _Account:
    """Of one job. A share is a part of its time that is lost, so 1 is a stall."""

    paid_ns: int
    """Steps that ended by then have been charged."""
    claims: dict[Track, float] = field(default_factory=dict)
    """The largest share that each fault has cost. One that began while another had it all has 0, and is its heir."""
    unclaimed: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=_KEPT_POLLS))
    """Once a poll: the time, and the share that no known cause had."""
    stall: tuple[int, float] = (BEFORE_ALL, 0)
    """When the step began that has been charged before its end, and for how long."""
    built_in: float = 0
    """The share that a straggler cost from the start, and that is therefore part of the baseline."""
    losing_ns: int = BEFORE_ALL

    @property
    def claimed(self) -> float:
        return min(1, sum(share for track, share in self.claims.items() if track.kind != "tail_latency"))

    def is_exceeded(self, job: Job, share: float) -> bool:
        return _WORSE * (1 - self.built_in) / job.steps.least_slowdown(PACE_STEPS) < 1 - share

    def unclaimed_before(self, track: Track) -> float:
        before_ns = track.changed_ns - HEAD_START_SAMPLES * track.interval_ns
        return next((share for at_ns, share in reversed(self.unclaimed) if at_ns <= before_ns), 0)


class Ledger:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._paid_ns = self._now_ns = self._paced_ns = BEFORE_ALL

    def charges(self, track: Track, job: Job) -> bool:
        return job.name in self._accounts and self._accounts[job.name].claims.get(track, 0) > 0

    def is_worse(self, job: Job) -> bool:
        """Whether it has known faults, and loses much more than they have cost it."""
        account = self._accounts.get(job.name)
        if account is None or not account.claimed:
            return False
        return job.stalled(self._now_ns) > (account.claimed >= 1) or account.is_exceeded(job, account.claimed)

    def is_unexplained(self, job: Job) -> bool:
        """Whether its slow steps are more than a straggler or a fault of the cluster accounts for."""
        account = self._account(job)
        claimed = sum(share for track, share in account.claims.items() if track.kind not in ("tail_latency", "hang"))
        return not claimed or account.is_exceeded(job, claimed)

    def has_new_loss(self, track: Track, job: Job, reach: Reach) -> bool:
        """Whether the job loses time that no fault accounts for, and that it did not lose before this one began."""
        account = self._account(job)
        known = account.claimed + account.unclaimed_before(track)
        return (_WORSE if known else reach.suffer_above) * (1 - self._lost(job, account)) <= 1 - known > 0

    def needs(self, track: Track, job: Job, reach: Reach) -> bool:
        """Whether it takes this fault too to account for the job's pace."""
        return self.has_new_loss(track, job, reach) and (not self._account(job).claimed or self.is_worse(job))

    def stall(self, track: Track, job: Job) -> None:
        """The fault is the cause of the job's hang."""
        self._account(job).claims[track] = 1

    def slow(self, track: Track, job: Job, share: float, since_ns: int) -> None:
        """The fault is the job's straggler, or its cause, and has cost this share since then."""
        if track not in (account := self._account(job)).claims:
            account.built_in = max(account.built_in, share * job.steps.is_in_baseline(since_ns))
            # A tail has had this loss for as long as nothing else accounted for it.
            tails = {one: had for one, had in account.claims.items() if one.kind == "tail_latency"}
            account.claims |= {one: max(0, had - share) for one, had in tails.items()}
        account.claims[track], account.losing_ns = share, self._now_ns

    def hand_over(self, symptom: Track, cause: Track) -> None:
        for name in symptom.jobs.keys() & self._accounts.keys():
            claims = self._accounts[name].claims
            claims[cause] = max(claims.pop(symptom, 0), claims.get(cause, 0))

    def resume(self, tracks: Iterable[Track]) -> None:
        """After a look-back, whose steps were charged before."""
        self._paid_ns, stalls = self._now_ns, {name: one.stall for name, one in self._accounts.items()}
        self._accounts = {name: _Account(self._now_ns, stall=stall) for name, stall in stalls.items()}
        for track in tracks:
            for job in (job for job in track.jobs.values() if job.gpu_hours_lost is not None):
                account = self._accounts.setdefault(job.job, _Account(self._now_ns))
                account.claims[track], account.losing_ns = 1 - 1 / (job.slowdown or float("inf")), self._now_ns

    def settle(self, snapshot: Snapshot, reach: Reach, tracks: list[Track]) -> None:
        """`tracks` are the open faults that show at present."""
        self._now_ns, jobs = snapshot.fabric.now_ns, snapshot.jobs.by_name
        self._paced_ns, suspects = snapshot.paced_ns, dict[str, list[Track]]()
        for track in tracks:
            own = track.latest.root.job is not None
            for name in reach.jobs(track) if own else reach.losing and reach.losing.keys() & reach.jobs(track):
                suspects.setdefault(name, []).append(track)
        self._accounts = {name: account for name, account in self._accounts.items() if name in jobs}
        for name in sorted({*suspects, *reach.losing, *self._accounts}):
            job, account = jobs[name], self._account(jobs[name])
            self._assign(job, account, suspects.get(name, []), reach)
            self._note_unclaimed(job, account, reach, snapshot.fabric.interval_ns)
            if any(account.claims.values()):
                self._charge(job, account)

    def _account(self, job: Job) -> _Account:
        return self._accounts.get(job.name) or self._accounts.setdefault(job.name, _Account(self._paid_ns))

    def _lost(self, job: Job, account: _Account) -> float:
        return 1 if job.stalled(self._now_ns) else max(0, 1 - (1 - account.built_in) / job.slowdown)

    def _assign(self, job: Job, account: _Account, tracks: list[Track], reach: Reach) -> None:
        claims, suffers = account.claims, job.name in reach.losing
        account.losing_ns = self._now_ns if suffers else account.losing_ns
        freed = sum(claims.pop(track) for track in list(claims) if self._has_lapsed(track, job, account))
        self._assign_own(job, account, [track for track in tracks if track.latest.root.job is not None])
        able = [track for track in tracks if suffers and reach.may_slow(track, job)]
        recent = [track for track in able if reach.is_recent(track, job)]
        takers = _likeliest(recent or [track for track in able if freed and track in claims])
        claims.update({track: 0 for track in recent if track not in claims})
        if takers and (any(claims[one] for one in takers) or self.has_new_loss(takers[0], job, reach)):
            gain = max(0, self._lost(job, account) - account.claimed - account.unclaimed_before(takers[0]))
            for track in takers:
                claims[track] = min(1, claims[track] + gain / len(takers))

    def _assign_own(self, job: Job, account: _Account, tracks: list[Track]) -> None:
        """A hang or a straggler says what it costs. A tail has whatever nothing else accounts for."""
        claims = account.claims
        for track in tracks:
            if (share := track.latest.lost_share) is not None:
                if track.kind == "straggler":
                    self.slow(track, job, share, track.start_ns)
                claims[track], account.losing_ns = share, self._now_ns
            elif track.kind == "tail_latency" and job.step_ns and job.baseline_ns:
                lost = 1 - job.baseline_ns / job.step_ns
                if track.latest.layer != "compute":
                    lost = min(lost, self._lost(job, account))
                if track.latest.in_transfers:  # a loss beyond theirs may yet prove a straggler's
                    lasting = 1 - 1 / job.steps.least_slowdown(job.steps_to_blame)
                    lost = min(lost, max(lasting, account.claimed + job.steps.transfers_add_ns() / job.step_ns))
                claims[track] = max(claims.get(track, 0), lost - account.claimed)
                account.losing_ns = self._now_ns
        if not any("straggler" in (track.kind, *kind_of(track.kind).explains) for track in claims):
            account.built_in = 0

    def _has_lapsed(self, track: Track, job: Job, account: _Account) -> bool:
        """The job has run a few steps without the fault, or has been well for as many."""
        latest = job.steps.latest(PACE_STEPS + 1)
        ran_since_ns = latest[0].start_ns if latest else job.last_ns
        return track.is_over or ran_since_ns > min(track.seen_ns, account.losing_ns + track.interval_ns)

    def _note_unclaimed(self, job: Job, account: _Account, reach: Reach, poll_ns: int) -> None:
        if not account.unclaimed or self._now_ns - account.unclaimed[-1][0] >= poll_ns:
            lasting = job.name in reach.losing and not job.stalled(self._now_ns)
            lasting = lasting and job.steps.least_slowdown(PACE_STEPS) >= reach.suffer_above
            account.unclaimed.append((self._now_ns, max(0, self._lost(job, account) - account.claimed) * lasting))

    def _charge(self, job: Job, account: _Account) -> None:
        claims, steps = {track: share for track, share in account.claims.items() if share}, job.steps
        for track, share in claims.items():
            _note_slowdown(track, job, share)
        own_pace = any(track.kind == "tail_latency" and track.latest.layer == "compute" for track in claims)
        for step in (step for step in steps.done if step.end_ns > account.paid_ns):
            usual_ns = min(steps.expected_ns(step), job.baseline_ns or step.ns) if own_pace else steps.expected_ns(step)
            usual_ns -= account.built_in * min(usual_ns, job.baseline_ns or usual_ns)
            lost_ns = step.ns - usual_ns if step.ns > _JITTER * usual_ns else 0
            paid_ns = account.stall[1] if account.stall[0] == step.start_ns else 0
            begun = {track: share for track, share in claims.items() if track.start_ns < step.end_ns}
            if (total := sum(begun.values())) < 1 and not any(track.kind == "tail_latency" for track in begun):
                lost_ns = min(lost_ns, usual_ns * (_WORSE / (1 - total) - 1))
            _divide_step(job, lost_ns - paid_ns, usual_ns, begun)
            account.paid_ns = step.end_ns
        stalling = {one: 1.0 for one, share in claims.items() if share >= 1 and one.is_present(self._now_ns)}
        if stalling and (job.waiting or job.stalled(self._now_ns)):
            known = steps.baseline is not None
            since_ns = steps.done[-1].end_ns if known else job.wait.since_ns
            before_ns = account.stall[1] if account.stall[0] == since_ns else 0
            lost_ns = max(before_ns, self._paced_ns - since_ns - max(job.baseline_ns or 0, known * (job.step_ns or 0)))
            _divide(job, lost_ns - before_ns, stalling)
            account.stall = since_ns, lost_ns


def _likeliest(tracks: list[Track]) -> list[Track]:
    """Of the faults that are seen to hold traffic up, or else of all, those that changed last."""
    tracks = (
        [one for one in tracks if one.kind in STOPPAGES] or [one for one in tracks if one.kind in CONGESTION] or tracks
    )
    newest_ns = max((track.changed_ns for track in tracks), default=0)
    return [track for track in tracks if newest_ns - track.changed_ns <= HEAD_START_SAMPLES * track.interval_ns]


def _note_slowdown(track: Track, job: Job, share: float) -> None:
    before = track.jobs.get(job.name)
    so_far = before.gpu_hours_lost if before else None
    stalled = share >= 1 or (before is not None and so_far is not None and before.slowdown is None)
    worst = None if stalled else round(max(1 / (1 - share), (before and before.slowdown) or 0), 3)
    track.jobs[job.name] = JobImpact(job=job.name, gpus=job.ranks, slowdown=worst, gpu_hours_lost=so_far or 0)


def _divide_step(job: Job, lost_ns: float, usual_ns: float, claims: dict[Track, float]) -> None:
    """A stall has all of its step's loss, but for what the others cost in every step."""
    stalls = {track: share for track, share in claims.items() if share >= 1}
    others = {track: share for track, share in claims.items() if share < 1}
    total = sum(others.values())
    theirs_ns = min(lost_ns, usual_ns * total / (1 - total)) if stalls and total < 1 else lost_ns
    _divide(job, theirs_ns, others)
    _divide(job, lost_ns - theirs_ns, stalls)


def _divide(job: Job, lost_ns: float, claims: dict[Track, float]) -> None:
    for track, share in claims.items() if lost_ns > 0 else ():
        before, hours = track.jobs[job.name], job.ranks * lost_ns / HOUR * share / sum(claims.values())
        track.jobs[job.name] = before.model_copy(update={"gpu_hours_lost": (before.gpu_hours_lost or 0) + hours})
