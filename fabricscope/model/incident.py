"""An incident: one fault, with its root, its victims, its evidence and its cost."""

from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, computed_field

from fabricscope.model.units import format_bytes, format_duration, format_number

Kind = str
"""Such as pause_storm. Detectors declare them."""
Severity = Literal["page", "warn", "info"]
Layer = Literal["fabric", "host", "compute", "application", "telemetry", "unknown"]
RemedyAction = Literal["drain_node", "drain_link", "repair_link", "reconfigure", "inspect"]
SEVERITY_RANK: dict[Severity, int] = {"info": 0, "warn": 1, "page": 2}
_KIND_NAMES = {
    "gpu_fault": "GPU fault",
    "ecmp_collision": "hash collision",
    "lossless_drop": "loss in a lossless class",
    "rule": "rule breach",
}


def kind_name(kind: str) -> str:
    return _KIND_NAMES.get(kind, kind.replace("_", " "))


class Record(BaseModel):
    """The base of what is reported: incidents, answers, reviews and audits."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Root(Record):
    """Where a fault started. What does not apply, or could not be traced, is empty."""

    device: str | None = None
    port: str | None = None
    ranks: tuple[int, ...] = ()
    job: str | None = None
    plane: str | None = None
    gpu: int | None = None

    @property
    def is_known(self) -> bool:
        return bool(self.device or self.job or self.plane)

    def __str__(self) -> str:
        gpu = "" if self.gpu is None else f" GPU {self.gpu}"
        if self.ranks:
            shown = ", ".join(map(str, self.ranks[:8])) + (", ..." if len(self.ranks) > 8 else "")
            host = f" on {self.device}{gpu}" if self.device else ""
            return f"{self.job} rank{'s' * (len(self.ranks) > 1)} {shown}{host}"
        if self.device:
            return f"{self.device}:{self.port}" if self.port else self.device + gpu
        return f"plane {self.plane}" if self.plane else self.job or "untraced"


class Victim(Record):
    """A port that suffers from someone else's fault."""

    device: str
    port: str | None = None
    paused_fraction: float | None = None
    hops: int | None = None
    """Distance from the root along the pause tree."""
    paused_by: str | None = None
    """The device that held this port: its parent in the pause tree."""


class Evidence(Record):
    """One measurement beside what it normally is."""

    what: str
    value: float
    unit: Literal["fraction", "Gb/s", "B", "ns", "x", "count", "per s", "MHz"]
    normal: float | None = None
    device: str | None = None
    port: str | None = None

    def __str__(self) -> str:
        place = f" at {self.device}:{self.port}" if self.port else ""
        normal = "" if self.normal is None else f" (normally {self.spell(self.normal)})"
        return f"{self.what}{place}: {self.spell(self.value)}{normal}"

    def spell(self, value: float) -> str:
        """A number in this measurement's unit, for people."""
        if self.unit in ("B", "ns"):
            return format_bytes(value) if self.unit == "B" else format_duration(value)
        if self.unit == "fraction":
            return f"{value:.0%}" if value >= 0.1 or value == 0 else f"{format_number(100 * value, 2)}%"
        return format_number(value) + {"x": "x", "count": ""}.get(self.unit, f" {self.unit}")


class JobImpact(Record):
    job: str
    gpus: int
    slowdown: float | None = None
    """Step time over the job's own baseline; empty while it completes no step, or has no baseline."""
    gpu_hours_lost: float | None = None
    """Empty for a job that is known only from its placement, and so was not measured."""

    @property
    def is_measured(self) -> bool:
        return self.slowdown is not None or self.gpu_hours_lost is not None

    @property
    def is_stalled(self) -> bool:
        return self.is_measured and self.slowdown is None


class Episode(Record):
    """One stretch of time in which the fault showed."""

    start_ns: int
    end_ns: int | None = None


class Port(Record):
    device: str
    port: str


class Remedy(Record):
    """What to do, for programs."""

    action: RemedyAction = "inspect"
    nodes: tuple[str, ...] = ()
    """The servers at the root. Only `drain_node` asks for them to be drained."""
    ports: tuple[Port, ...] = ()
    """The root's port, and then the far end of its link."""
    safe: bool | None = None
    """Of a drain: false if a running job would lose a rank or a link would be overloaded; empty if not known."""
    jobs: tuple[str, ...] = ()
    """The running jobs that have a rank on a node to be drained."""
    direct: bool = False
    """The evidence is a fault in itself, and not only a pattern or a weak sign."""


class Incident(Record):
    id: str
    key: tuple[str, ...] = ()
    """What makes later findings the same fault."""
    kind: Kind
    severity: Severity
    layer: Layer
    state: Literal["open", "resolved"] = "open"
    root: Root
    start_ns: int
    end_ns: int | None = None
    detected_ns: int
    """Event time of the sample that confirmed it."""
    last_seen_ns: int
    updated_ns: int = 0
    """Event time of this revision."""
    summary: str
    action: str
    remedy: Remedy = Remedy()
    episodes: tuple[Episode, ...] = ()
    """Oldest first. Of many, only the first and the latest are listed."""
    relapses: int = 0
    """Episodes after the first, listed or not."""
    victims: tuple[Victim, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    jobs: tuple[JobImpact, ...] = ()
    symptoms: tuple[str, ...] = ()
    """Follow-on findings that were folded into this incident."""
    missing: tuple[str, ...] = ()
    """Data that the diagnosis had to do without."""
    sql: str = ""
    """A query that reproduces the evidence."""
    harm: float = 0.0
    """Orders incidents of one severity: roughly the port-seconds or GPU-seconds lost."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def url(self) -> str:
        """Its page on the dashboard. The API and alerts put the dashboard's address in front."""
        return f"/incident?id={quote(self.id)}"

    @property
    def gpu_hours_lost(self) -> float | None:
        known = [job.gpu_hours_lost for job in self.jobs if job.gpu_hours_lost is not None]
        return sum(known) if known else None

    @property
    def unmeasured_jobs(self) -> list[str]:
        """While there are any, `gpu_hours_lost` is only a lower bound."""
        return [job.job for job in self.jobs if not job.is_measured]

    @property
    def episode_count(self) -> int:
        return max(len(self.episodes), self.relapses + 1)

    def ended(self) -> "Incident":
        """As resolved when it was last seen."""
        if self.state == "resolved":
            return self
        end_ns = max(self.last_seen_ns, self.start_ns)
        episodes = tuple(one.model_copy(update={"end_ns": one.end_ns or end_ns}) for one in self.episodes)
        return self.model_copy(update={"state": "resolved", "end_ns": end_ns, "episodes": episodes})


def by_harm(incidents: list[Incident]) -> list[Incident]:
    """Most harmful first."""
    return sorted(incidents, key=lambda one: (-SEVERITY_RANK[one.severity], -one.harm, one.start_ns, one.id))
