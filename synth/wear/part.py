"""The truth about wear, kept beside the truth about faults."""

from dataclasses import dataclass

BROKEN_KINDS = ("dead_host", "dead_uplink", "flapping_host", "flapping_uplink")


@dataclass(frozen=True)
class WornPart:
    """A part that is worn, or one break in a job's training. What does not apply is empty."""

    kind: str
    device: str | None = None
    """A spare host, or a device that is polled twice."""
    ports: tuple[tuple[str, str], ...] = ()
    """The device and port at both ends of each broken link, or of the one port that counts errors."""
    job: str | None = None
    start_ns: int | None = None

    @property
    def broken(self) -> bool:
        """Whether someone should repair it."""
        return self.kind in BROKEN_KINDS
