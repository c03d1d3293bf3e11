"""Slows a scenario down, so that slow polls sample it as often as quick ones do, for about the same work."""

from typing import TypeVar

from fabricscope.model.settings import Settings
from fabricscope.synth.spec import Spec, Traffic
from fabricscope.synth.workload.traffic import HABITS

Section = TypeVar("Section", bound=Settings)

_POLLS = ("port_interval", "pfc_interval", "queue_interval", "watermark_interval", "gpu_interval")


def scaled(spec: Spec) -> Spec:
    """With the times of the workload, the faults and the polls multiplied by `time_scale`. The hardware's stay."""
    if (factor := spec.time_scale) == 1:
        return spec

    def longer(section: Section, *keys: str) -> Section:
        given = {key: value for key in keys if (value := getattr(section, key))}
        return section.model_copy(update={key: max(1, round(value * factor)) for key, value in given.items()})

    spec = longer(spec, "duration", "sample_interval")
    # A device that refreshes a counter more slowly than it is polled goes on doing so.
    polls = {key: max(own, spec.sample_interval) for key in _POLLS if (own := getattr(spec.telemetry, key))}
    jobs = [
        longer(job, "start", "end", "compute").model_copy(
            update={"collectives": [longer(one, "bytes", "at_line_rate") for one in job.collectives]}
        )
        for job in spec.jobs
    ]
    changes = {
        "jobs": jobs,
        "cluster": spec.cluster and longer(spec.cluster, "step"),
        "traffic": [longer(_with_habit(one), "start", "end", "burst", "every") for one in spec.traffic],
        # A fault's spread is scaled when its delay is drawn.
        "faults": [longer(fault, "start", "end") for fault in spec.faults],
        "probes": longer(spec.probes, "interval"),
        "wear": longer(spec.wear, "flap_every", "stray_every"),
        "telemetry": spec.telemetry.model_copy(update=polls),
    }
    return spec.model_copy(update=changes)


def _with_habit(traffic: Traffic) -> Traffic:
    habit = HABITS[traffic.kind]
    return traffic.model_copy(update={"burst": traffic.burst or habit.burst, "every": traffic.every or habit.every})
