"""The `capacity` section of the configuration. Every command reads it, so it imports nothing heavy."""

from typing import Annotated, Literal

from pydantic import Field

from fabricscope.model.settings import Duration, Settings
from fabricscope.model.units import MINUTE, SECOND

DEFAULT_WINDOW_NS = 5 * MINUTE


class Routing(Settings):
    """How the fabric spreads traffic over its shortest paths."""

    split: Literal["equal", "weighted", "adaptive", "hashed"] = "equal"
    """Equally over links, by the capacity behind each link, by load, or whole flows by hash."""
    failover: Literal["host", "fabric"] = "host"
    """Whether senders avoid a broken plane, or keep their split and leave the detour to the switches."""
    flows: int = Field(4, ge=1, le=1_000_000)
    """Under hashing: the flows that carry each row of a demand file, or else each host's traffic."""

    @property
    def by_capacity(self) -> bool:
        return self.split in ("weighted", "adaptive")

    @property
    def plain(self) -> "Routing":
        """The nearest routing that does not depend on load."""
        return self.model_copy(update={"split": "weighted" if self.by_capacity else "equal"})


class CapacitySettings(Settings):
    enabled: bool = True
    """Whether the service works out N+1 headroom and ECN drift."""
    interval: Duration = 5 * SECOND
    """Least time between two checks. While no link changes, they use at most a tenth of a core."""
    window: Annotated[Duration, Field(gt=0)] = DEFAULT_WINDOW_NS
    """How much recent telemetry demand and burstiness are taken from."""
    max_rows: int = Field(5_000_000, ge=1)
    """The window is cut short where it holds more rows of counters than this, but not to under two polls."""
    max_ports: int = Field(10_000_000, ge=0)
    """A larger fabric is not checked, as a check takes about 0.3 GB for each million ports."""
    max_cpu: Annotated[Duration, Field(gt=0)] = MINUTE
    """A check is given up after this much CPU time."""
    max_utilization: Annotated[float, Field(gt=0)] = 1.0
    """Headroom is gone when one failure would take a link between switches above this."""
    routing: Routing = Routing()
    """How the fabric spreads traffic."""
    drift_factor: Annotated[float, Field(ge=1.1)] = 2.0
    """Advise tuning again when bursts build queues this many times deeper or shallower than at the last tuning."""
