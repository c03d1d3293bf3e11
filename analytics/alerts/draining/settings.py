"""The `alerts.drain` section of the config file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from fabricscope.analytics.detectors.registry import KINDS
from fabricscope.model.http_access import HttpAccess, checked_url
from fabricscope.model.incident import Kind
from fabricscope.model.settings import Duration
from fabricscope.model.units import MINUTE


class DrainSettings(HttpAccess):
    scheduler: Literal["slurm", "kubernetes"]
    kinds: tuple[Kind, ...] = Field(min_length=1)
    """The kinds of incident that it acts on."""
    act: bool = False
    """Until this is set, it only says what it would do."""
    min_severity: Literal["warn", "page"] = "warn"
    only_if_safe: bool = False
    """Leaves a node alone unless it is known that no job runs there."""
    max_per_hour: int = Field(2, ge=1)
    """Nodes that it drains in any 60 minutes."""
    max_drained: int = Field(8, ge=1)
    """Nodes that it keeps drained at one time."""
    max_age: Duration = Field(10 * MINUTE, gt=0)
    """A fault that last showed longer ago than this, by the wall clock, is history."""
    resume_after: Duration | None = None
    """Puts a node back once its incident has been resolved for this long. By default a person must close it."""
    prefix: tuple[str, ...] = ()
    """What runs Slurm's `scontrol`, such as `[sudo, -n]` or `[ssh, login1]`."""
    url: Annotated[str, AfterValidator(checked_url)] | None = None
    """Of the Kubernetes API server."""

    @field_validator("kinds")
    @classmethod
    def _are_known(cls, kinds: tuple[Kind, ...]) -> tuple[Kind, ...]:
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            usual = ", ".join(name for name, kind in KINDS.items() if kind.remedy == "drain_node")
            raise ValueError(f"there is no kind {unknown[0]!r}; those that drain a node are {usual}")
        return kinds

    @model_validator(mode="after")
    def _fits_the_scheduler(self) -> Self:
        if self.scheduler == "kubernetes" and (self.prefix or not self.url):
            raise ValueError("kubernetes needs the url of its API server, and takes no prefix")
        if self.scheduler == "slurm" and (self.url or self.bearer_token or self.password or self.ca_file):
            raise ValueError("slurm is reached through scontrol, and takes no url or credentials")
        return self
