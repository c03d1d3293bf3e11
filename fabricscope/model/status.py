"""What a running service says about itself, for /metrics and the dashboard."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict, Field


class Role(StrEnum):
    """The duties that a process offers to take."""

    ALL = "all"
    WORKER = "worker"
    CORRELATOR = "correlator"


class PartitionStatus(BaseModel):
    topic: str
    partition: int
    position: int
    end: int | None = None

    @property
    def lag(self) -> int | None:
        """Messages not read yet."""
        return None if self.end is None else max(0, self.end - self.position)


class ServiceStatus(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, validate_by_name=True, serialize_by_alias=True)

    worker_id: str
    running: bool = True
    """False once the service has stopped in good order."""
    updated_ns: int
    """Wall clock. A status that is not renewed every few seconds belongs to a dead service."""
    last_message_ns: int | None = None
    """Wall clock when telemetry last arrived."""
    watermark_ns: int | None = None
    """Event time up to which the data has been diagnosed."""
    catching_up: bool = False
    shards: list[int] = Field(default=[], validation_alias="shares", serialization_alias="shares")
    """Of the partitions: shard n is partition n of each topic."""
    correlator: bool = True
    """Whether this is the one that diagnoses and alerts. The others know nothing of detectors or headroom."""
    settled_ns: int | None = None
    """Wall clock when no shard had anything left to read, and all had been diagnosed."""
    partitions: list[PartitionStatus] = []
    rows: dict[str, int] = {}
    """Rows received since this start, by table, rejects among them."""
    late_rows: int = 0
    counter_resets: int = 0
    clocks_ahead_ns: dict[str, int] = {}
    """The devices of its shards whose clocks are corrected for diagnosis, and how far each is ahead."""
    lost_messages: int = 0
    """Dropped by Kafka's retention before they were read."""
    detectors: dict[str, str] = {}
    """Each detector's latest outcome: healthy, finding, not_enough_data or error."""
    n1_utilization: float | None = None
    """Load on the busiest link between switches after the worst single failure."""
    n1_worst_failure: str | None = None
    advisories: dict[str, str] = {}
    """Planning warnings that are no fault yet, such as n1_headroom and ecn_drift, each with its sentence."""
