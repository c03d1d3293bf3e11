"""What the service asks of a capacity check, and what it gets back."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from fabricscope.analytics.capacity.settings import CapacitySettings

LinkNews = tuple[str, str, float | None]
"""A device, a port, and the Gb/s at which its link runs: 0 if it is down, and None if it is up again."""


@dataclass(frozen=True)
class Outlook:
    n1_utilization: float | None = None
    n1_worst_failure: str | None = None
    advisories: dict[str, str] = field(default_factory=dict)


class Request(BaseModel):
    settings: CapacitySettings
    before: Outlook
    news: list[LinkNews]
    """What the correlator knows, and the store may not have yet."""


class Answer(BaseModel):
    outlook: Outlook = Outlook()
    problems: list[str] = []
