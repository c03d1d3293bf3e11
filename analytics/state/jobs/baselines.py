"""What each job's steps and transfers take when all is well. A job is compared with itself, in the same attempt."""

from typing import Any

from pydantic import BaseModel, model_validator

from fabricscope.model.units import HOUR

# Within this factor either way, a measurement is the same pace.
_SAME_PACE = 1.08
_WARM_UP = 30
_LEAST_TO_ADOPT = 10


class Baseline(BaseModel):
    """It follows noise, but neither a slow creep nor a short run of quick steps."""

    ns: float
    settled_ns: float
    """What it was after its warm-up, and stays close to."""
    compute_ns: float | None = None
    """Of a step: the part in which the typical rank computes."""
    former_ns: float | None = None
    """The slower pace that it replaced."""
    count: int = 0
    since_ns: int = 0
    quicker: int = 0
    """Measurements in a row at a quicker pace."""
    quicker_since_ns: int = 0

    def follow(self, recent_ns: float, compute_ns: float | None, new: int, now_ns: int) -> None:
        """A quicker pace takes over once it has lasted longer than this one had, or an hour."""
        if recent_ns < self.ns / _SAME_PACE:
            self.quicker_since_ns, self.quicker = self.quicker_since_ns if self.quicker else now_ns, self.quicker + new
            outlasts = now_ns - self.quicker_since_ns > min(self.quicker_since_ns - self.since_ns, HOUR)
            if outlasts and self.quicker >= _LEAST_TO_ADOPT:
                self.adopt(recent_ns, compute_ns, self.quicker_since_ns)
            return
        self.quicker = 0
        if recent_ns < self.ns * _SAME_PACE:
            self.count, moved_ns = self.count + new, 0.9 * self.ns + 0.1 * recent_ns
            self.settled_ns = moved_ns if self.count <= _WARM_UP else self.settled_ns
            if self.settled_ns / _SAME_PACE <= moved_ns <= self.settled_ns * _SAME_PACE:
                self.ns, self.compute_ns = (
                    moved_ns,
                    compute_ns and 0.9 * (self.compute_ns or compute_ns) + 0.1 * compute_ns,
                )

    def adopt(self, ns: float, compute_ns: float | None, since_ns: int) -> None:
        self.former_ns = self.ns if ns < self.ns else None
        self.ns = self.settled_ns = ns
        self.compute_ns, self.since_ns, self.count, self.quicker = compute_ns, since_ns, 0, 0

    def may_be_a_phase(self, slower_ns: float) -> bool:
        """Whether a slower pace may be the job's usual one: it has had it before, or has hardly had any other."""
        brief = not self.is_settled or self.count * self.ns < _LEAST_TO_ADOPT * slower_ns
        return brief or slower_ns < (self.former_ns or 0) * _SAME_PACE

    @property
    def is_settled(self) -> bool:
        return self.count >= _WARM_UP


class Baselines(BaseModel):
    """Kept across restarts, so that a fault is not learnt as normal."""

    jobs: dict[str, dict[str, Baseline]] = {}
    attempts: dict[str, int] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_bare_times(cls, saved: Any) -> Any:
        """As store format 1 first kept them."""
        if not isinstance(saved, dict) or "ns" not in saved:
            return saved
        return {
            "jobs": {
                job: {name: Baseline(ns=ns, settled_ns=ns, count=_WARM_UP) for name, ns in times.items()}
                for job, times in saved["ns"].items()
            }
        }

    def of(self, job: str, attempt: int) -> dict[str, Baseline]:
        """By measure. Another attempt may have another size, batch or placement, so it starts afresh."""
        known = self.attempts.setdefault(job, attempt)
        if attempt > known:
            self.attempts[job], self.jobs[job] = attempt, {}
        return self.jobs.setdefault(job, {}) if attempt >= known else {}

    def forget(self, job: str) -> None:
        self.jobs.pop(job, None)
        self.attempts.pop(job, None)
