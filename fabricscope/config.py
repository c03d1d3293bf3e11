"""The configuration file: one section for each part. Every key is optional."""

from pathlib import Path

from pydantic import Field

from fabricscope.analytics.alerts import AlertSettings
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.settings import DiagnosisSettings
from fabricscope.ingest.kafka.connect import KafkaSettings
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.store.maintenance.schedule import MaintenanceSettings
from fabricscope.model.errors import InputError
from fabricscope.model.settings import Duration, Secret, Settings, parse_yaml, validate
from fabricscope.model.units import SECOND


class PipelineSettings(MaintenanceSettings):
    lateness: Duration = Field(SECOND // 2, gt=0)
    """How long rows are held for slower partitions. Later rows are still stored."""
    commit_every: Duration = Field(2 * SECOND, gt=0)
    """How often rows are written to the store. A change to an incident is written at once."""
    tail_window: Duration = Field(10 * SECOND, gt=0)
    """The time that one row of the `tails` table covers."""


class ApiSettings(Settings):
    token: Secret | None = None
    """What clients send as a bearer token. Without one, the API is served only on loopback."""


class Config(Settings):
    kafka: KafkaSettings = KafkaSettings()
    readers: ReaderSettings = ReaderSettings()
    pipeline: PipelineSettings = PipelineSettings()
    diagnosis: DiagnosisSettings = DiagnosisSettings()
    alerts: AlertSettings = AlertSettings()
    api: ApiSettings = ApiSettings()
    capacity: CapacitySettings = CapacitySettings()


def load_config(path: str | Path | None) -> Config:
    if path is None:
        return Config()
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return validate(Config, parse_yaml(text, str(path)), str(path))
