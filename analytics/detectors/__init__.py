"""One file a detector: its settings, the signals it needs, and a pure function from a moment to findings."""

from typing import Any

from analytics.detectors import (
    class_interference,
    congestion,
    corruption,
    deadlock,
    hang,
    job_tails,
    link_flap,
    link_speed,
    lossless_drop,
    outage,
    pause_source,
    plane_imbalance,
    probe_tails,
    straggler,
    telemetry_gap,
)
from analytics.diagnosis.finding import Detector

DETECTORS: tuple[Detector[Any], ...] = (
    pause_source.DETECTOR,
    deadlock.DETECTOR,
    congestion.DETECTOR,
    class_interference.DETECTOR,
    lossless_drop.DETECTOR,
    outage.DETECTOR,
    link_flap.DETECTOR,
    link_speed.DETECTOR,
    corruption.DETECTOR,
    plane_imbalance.DETECTOR,
    straggler.DETECTOR,
    hang.DETECTOR,
    job_tails.DETECTOR,
    probe_tails.DETECTOR,
    telemetry_gap.DETECTOR,
)
