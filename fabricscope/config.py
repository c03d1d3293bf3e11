"""The configuration file: one section for each part. Every key is optional."""

from pathlib import Path

from pydantic import Field

from analytics.alerts import AlertSettings
from analytics.capacity import CapacitySettings
from analytics.diagnosis.settings import DiagnosisSettings
from fabricmodel.errors import InputError
from fabricmodel.settings import Duration, Settings, parse_yaml, validate
from fabricmodel.units import SECOND
from ingest.readers import ReaderSettings
from ingest.store.upkeep import UpkeepSettings
from ingest.transport.connect import KafkaSettings


class PipelineSettings(UpkeepSettings):
    lateness: Duration = Field(SECOND // 2, gt=0)
    """How long rows are held for slower partitions. Later rows are still stored."""
    commit_every: Duration = Field(2 * SECOND, gt=0)
    """How often rows are written to the store. A change to an incident is written at once."""
    tail_window: Duration = Field(10 * SECOND, gt=0)
    """The time that one row of the `tails` table covers."""


class Config(Settings):
    kafka: KafkaSettings = KafkaSettings()
    readers: ReaderSettings = ReaderSettings()
    pipeline: PipelineSettings = PipelineSettings()
    diagnosis: DiagnosisSettings = DiagnosisSettings()
    alerts: AlertSettings = AlertSettings()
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
