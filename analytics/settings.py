"""The `diagnosis` section of the configuration."""

from typing import Any

from pydantic import Field, create_model

from fabricscope.analytics.detectors.registry import DETECTORS
from fabricscope.analytics.detectors.rules import Rule
from fabricscope.analytics.lossless import USUAL_LOSSLESS_QUEUES
from fabricscope.analytics.state.ports.pause_graph import PauseSettings
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.units import HOUR, SECOND

_LIMITS: dict[str, Any] = {detector.name: (detector.limits, detector.limits()) for detector in DETECTORS}
DetectorLimits = create_model("DetectorLimits", __base__=Settings, **_LIMITS)


class DiagnosisSettings(Settings):
    samples_to_open: int = Field(3, ge=1)
    """How many samples must show a fault before it is an incident."""
    samples_to_resolve: int = Field(5, ge=1)
    """How many samples in a row must be free of it before it is resolved."""
    evaluate_every: Duration = Field(SECOND, gt=0)
    """How often detectors run between slower polls. Longer takes less CPU, and delays an alert by up to that long."""
    give_up_after: Duration = HOUR
    """An incident whose root has stopped reporting stays open for this long."""
    relapse_within: Duration = HOUR
    """A part that fails again within this long reopens its incident, with another episode."""
    jobs_suffer_above: float = Field(1.15, gt=1)
    """A job suffers when its steps take this many times their baseline."""
    harmless_samples: int = Field(60, ge=1)
    """Congestion that slows no job is only information, until it has lasted this many samples."""
    lossless_queues: tuple[int, ...] = USUAL_LOSSLESS_QUEUES
    """Lossless unless `switch_settings` says otherwise. Any queue that has seen PFC is lossless too."""
    pauses: PauseSettings = PauseSettings()
    detectors: DetectorLimits = DetectorLimits()
    """Each detector's own thresholds."""
    rules: tuple[Rule, ...] = ()
    """Your own checks, in SQL."""
