"""What a rule returns, and what an audit reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fabricscope.model.incident import Record
from fabricscope.model.text import listed

Severity = Literal["warning", "degraded"]
Outcome = Literal["passed", "findings", "not_enough_data", "not_applicable"]


class Fault(NamedTuple):
    severity: Severity
    place: str
    expected: str
    found: str
    advice: str


@dataclass(frozen=True)
class Verdict:
    faults: list[Fault] = field(default_factory=list)
    lacking: str = ""
    """What could not be checked, and for want of what. A rule that says anything here has not passed."""
    exempt: str = ""
    """Why the rule does not apply to this fabric."""


class Finding(Record):
    rule: str
    severity: Severity
    place: str
    expected: str
    found: str
    advice: str


class RuleResult(Record):
    rule: str
    outcome: Outcome
    findings: int
    detail: str


class Report(Record):
    findings: list[Finding]
    rules: list[RuleResult]
    notes: list[str]


def place_of(device: str, ports: Sequence[str | None], queue: int | None = None) -> str:
    """`leaf0:p1, p2 and 6 more, queue 3`."""
    named = [port for port in ports if port is not None]
    return device + (f":{listed(named, 2)}" if named else "") + ("" if queue is None else f", queue {queue}")
