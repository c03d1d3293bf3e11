"""Faults change the fabric, a host or the collector. Their symptoms come out of the engine."""

from collections.abc import Callable

from fabricscope.synth.faults import congestion, hosts, links
from fabricscope.synth.faults.stage import Effect, Stage
from fabricscope.synth.spec import Fault

PLANNERS: dict[str, Callable[[Stage, Fault], Effect]] = {
    "pause_storm": hosts.pause_storm,
    "slow_receiver": hosts.slow_receiver,
    "straggler": hosts.straggler,
    "hang": hosts.hang,
    "tail_latency": hosts.tail_latency,
    "telemetry_gap": hosts.telemetry_gap,
    "counter_reset": hosts.counter_reset,
    "late_batch": hosts.late_batch,
    "slow_link": links.slow_link,
    "link_down": links.link_down,
    "link_flap": links.link_flap,
    "corruption": links.corruption,
    "switch_down": links.switch_down,
    "plane_down": links.plane_down,
    "drain": links.drain,
    "incast": congestion.incast,
    "overload": congestion.overload,
    "class_interference": congestion.class_interference,
    "ecmp_collision": congestion.ecmp_collision,
    "plane_imbalance": congestion.plane_imbalance,
    "lossless_drop": congestion.lossless_drop,
    "pause_deadlock": congestion.pause_deadlock,
    "gpu_fault": hosts.gpu_fault,
    "degrading_link": links.degrading_link,
}

# The last three are routine events, which no detector should report.
INCIDENT_KINDS = [kind for kind in PLANNERS if kind not in ("drain", "counter_reset", "late_batch")]
