"""The `alerts` section of the config file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fabricscope.analytics.alerts.draining.settings import DrainSettings
from fabricscope.analytics.alerts.silences import PlannedSilence
from fabricscope.model.http_access import HttpAccess, checked_url
from fabricscope.model.incident import Severity
from fabricscope.model.settings import Duration, Secret, Settings
from fabricscope.model.units import MINUTE, MS

TOPIC = "kafka"
OWN_LABELS = ("alertname", "incident", "severity", "kind", "layer")


def _text_or_secret(given: object) -> str | Secret:
    return checked_url(given) if isinstance(given, str) else Secret.model_validate(given)


def _base_url(url: str) -> str:
    if "?" in url or "#" in url:
        raise ValueError("expected the address of the dashboard's first page, without ? or #")
    return checked_url(url).rstrip("/")


_Url = Annotated[str | Secret, BeforeValidator(_text_or_secret)]
_ReceiverName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
_LabelName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
_LabelValue = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class ReceiverSettings(HttpAccess):
    type: Literal["alertmanager", "webhook", "slack"]
    url: _Url = Field(repr=False)
    min_severity: Severity = "warn"
    heartbeat: bool | None = None
    """Whether to send the always-firing heartbeat. By default only Alertmanager gets it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type == "slack" and self.heartbeat:
            raise ValueError("a heartbeat would flood a Slack channel; send it to Alertmanager or a webhook")
        return self


class AlertSettings(Settings):
    receivers: dict[_ReceiverName, ReceiverSettings] = Field(default_factory=dict)
    """By name. The store remembers what each name has been told."""
    kafka: bool = True
    """Whether every change to an incident goes to the incidents topic."""
    labels: dict[_LabelName, _LabelValue] = Field(default_factory=dict)
    """Added to every alert, such as the cluster's name."""
    dashboard_url: Annotated[str, AfterValidator(_base_url)] = "http://127.0.0.1:8501"
    """Where people open the dashboard. Each incident's link starts with it."""
    repeat_interval: Duration = MINUTE
    """How often firing alerts and the heartbeat are posted again."""
    silences: tuple[PlannedSilence, ...] = ()
    drain: DrainSettings | None = None
    """The scheduler in which faulty nodes are drained."""

    @field_validator("repeat_interval")
    @classmethod
    def _before_alerts_lapse(cls, interval: int) -> int:
        if not 100 * MS <= interval <= 5 * MINUTE:
            raise ValueError("must be between 100ms and 5m")
        return interval

    @field_validator("receivers")
    @classmethod
    def _no_reserved_name(cls, receivers: dict[str, ReceiverSettings]) -> dict[str, ReceiverSettings]:
        if TOPIC in receivers:
            raise ValueError(f"the name {TOPIC} belongs to the incidents topic; choose another")
        return receivers

    @field_validator("labels")
    @classmethod
    def _no_own_label(cls, labels: dict[str, str]) -> dict[str, str]:
        if taken := labels.keys() & OWN_LABELS:
            raise ValueError(f"fabricscope sets {', '.join(sorted(taken))} itself; choose another name")
        return labels
