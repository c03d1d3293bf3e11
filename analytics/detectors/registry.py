"""The detectors that run."""

from typing import Any

from fabricscope.analytics.detectors.fabric import (
    class_interference,
    congestion,
    corruption,
    deadlock,
    link_flap,
    link_speed,
    lossless_drop,
    outage,
    pause_source,
    plane_imbalance,
    probe_tails,
    telemetry_gap,
)
from fabricscope.analytics.detectors.finding import Detector
from fabricscope.analytics.detectors.jobs import hang, job_tails, straggler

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
