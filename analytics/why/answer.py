"""What `fabricscope why` returns."""

from typing import Any, Literal

from pydantic import Field

from fabricscope.analytics.detectors.jobs.hang_wording import ranks_text
from fabricscope.model.incident import Incident, Record
from fabricscope.model.units import MS, SECOND, format_time

Verdict = Literal["fabric", "host", "compute", "application", "none", "unknown"]

_HEADLINES: dict[Verdict, str] = {
    "fabric": "It was the network.",
    "host": "It was a host: a GPU, a network card or the machine itself.",
    "compute": "It was a rank: its GPU, its data loading or its code.",
    "application": "It was the program.",
    "none": "Nothing was found that harmed this job.",
    "unknown": "The data cannot tell.",
}


class Suspect(Record):
    """What does not apply, or is not known, is empty."""

    device: str | None = None
    port: str | None = None
    gpu: int | None = None
    ranks: tuple[int, ...] = ()
    """Of this job."""
    peer_device: str | None = None
    """At the far end of the port's cable."""
    peer_port: str | None = None
    plane: str | None = None
    reason: str
    incident: str
    """The id of the incident that names it."""

    def __str__(self) -> str:
        parts = (
            self.device,
            self.plane and f"plane {self.plane}",
            self.gpu is not None and f"GPU {self.gpu}",
            self.port and f"port {self.port}",
            self.peer_device and f"cabled to {self.peer_device}:{self.peer_port}",
            self.ranks and ranks_text(set(self.ranks)),
        )
        return ", ".join(part for part in parts if part)


class Moment(Record):
    ts_ns: int
    text: str


class Answer(Record):
    job: str | None
    """Empty if the data names none, as a kernel log does not."""
    verdict: Verdict
    summary: str
    gpu_hours_lost: float | None
    """Empty if it was not measured."""
    cost: str
    """The same in words."""
    action: str
    """What to do next, if a fault was found."""
    suspects: list[Suspect]
    """Likeliest first."""
    timeline: list[Moment]
    incidents: list[Incident]
    """Those that hit the job, or may have. The one behind the verdict is first."""
    checked: list[str]
    """What the data clears."""
    missing: list[str]
    """What to collect, so that the answer can say more."""
    other_jobs: list[str] = Field(default_factory=list)
    """The rest that the data has, troubled ones first. Only if no job was asked for."""
    notes: list[str] = Field(default_factory=list)
    """What the readers had to assume."""

    @property
    def headline(self) -> str:
        if self.verdict == "unknown" and self.suspects:
            return "There is a suspect, but no proof."
        return _HEADLINES[self.verdict]

    def suspects_in_words(self) -> list[tuple[str, str]]:
        """Each with its reason, unless that has been said already."""
        said, lines = self.summary, []
        for one in self.suspects:
            lines.append((str(one), "" if one.reason.rstrip(".") in said else one.reason))
            said += one.reason
        return lines

    def dated_timeline(self) -> list[tuple[str, str]]:
        """The date is given when it changes, and parts of a second only if all of it is that short."""
        is_brief = len(self.timeline) > 1 and self.timeline[-1].ts_ns - self.timeline[0].ts_ns < SECOND
        day, lines = "", []
        for one in self.timeline:
            when = format_time(one.ts_ns, MS if is_brief else SECOND)
            lines.append((when[11:].removesuffix(" UTC") if when[:10] == day else when, one.text))
            day = when[:10]
        return lines

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
