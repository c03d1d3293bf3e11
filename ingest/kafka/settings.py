"""The `kafka` section of the config file."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from fabricscope.model.settings import Duration, Secret, Settings
from fabricscope.model.units import DAY, MINUTE


class TlsSettings(Settings):
    ca_file: Path | None = None
    """Certificates to trust, in PEM. By default the system's."""
    cert_file: Path | None = None
    """This client's certificate, in PEM, for brokers that ask for one."""
    key_file: Path | None = None
    """Its private key, unless `cert_file` holds that too."""
    key_password: Secret | None = None


class SaslSettings(Settings):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    username: str
    password: Secret


class KafkaSettings(Settings):
    topic_prefix: str = Field("fabricscope", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    """Topics are named `<prefix>.<table>`. Give each fabric its own."""
    group: str | None = Field(None, min_length=1)
    """Starts the name of each consumer group. By default the topic prefix."""
    partitions: int = Field(4, ge=1, le=4096)
    """Of the `queues` and `ports` topics, when they are created."""
    replication_factor: int | None = Field(None, ge=1, le=32767)
    """Of new topics. By default the broker's."""
    retention: Duration = 3 * DAY
    """How long new topics keep telemetry. Topology is kept for ever."""
    tls: TlsSettings | None = None
    """Present, even as `{}`, to connect with TLS."""
    sasl: SaslSettings | None = None

    @field_validator("retention")
    @classmethod
    def _long_enough_to_read(cls, retention: int) -> int:
        if retention < MINUTE:
            raise ValueError("must be at least 1m")
        return retention

    @property
    def consumer_group(self) -> str:
        return self.group or self.topic_prefix
