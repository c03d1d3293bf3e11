"""`class_interference`: another traffic class fills a buffer or a port that the lossless class needs."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment, measured, on_link
from analytics.diagnosis.wording import pause_caveats, pause_query, spread
from fabricmodel.settings import Settings
from fabricmodel.units import format_bytes


class Limits(Settings):
    deeper_by: float = Field(1.0, gt=0)
    """The other class interferes when its queue is at least this many times as deep as the lossless one."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    fabric, wiring, pauses = moment.fabric, moment.wiring, moment.pauses
    if fabric.lossless.all():
        return
    suffers = pauses.pausing_devices | wiring.any_on_device(pauses.backed_up)
    deepest = wiring.max_on_device(fabric.peak)[wiring.device]
    crowding = pauses.crowded & suffers[wiring.device] & ~(fabric.other_peak < limits.deeper_by * deepest)
    for device in np.unique(wiring.device[crowding]):
        ports = wiring.ports_of(device)
        port = int(max(ports[crowding[ports]], key=lambda one: fabric.other_peak[one]))
        victims = pauses.victims(port)
        switch = wiring.devices[device]
        yield Finding(
            kind="class_interference",
            layer="fabric",
            severity="warn",
            **on_link(wiring, port, key=("buffer", switch)),
            sample=fabric.sample(port, "depth_bytes", "peak_bytes"),
            summary=f"Another traffic class holds {format_bytes(fabric.other_peak[port])} of {switch}'s buffer at "
            f"{wiring.label(port)}, and lossless traffic backs up behind it{spread(victims)}.",
            action=f"Throttle the other traffic, such as a storage rebuild, or give it its own pool on {switch}.",
            evidence=measured(
                wiring,
                port,
                ("queue of the other class", fabric.other_peak[port], "B", np.nan),
                ("throughput of the other class", fabric.other_gbps[port], "Gb/s", np.nan),
                ("lossless queue", fabric.peak[port], "B", moment.memory.normal("peak")[port]),
            ),
            query=pause_query(wiring, [port]),
            victims=victims,
            missing=pause_caveats(moment, port),
            devices=frozenset([switch]),
            weight=1 + sum(victim.paused_fraction or 0 for victim in victims),
            judge_by_jobs=True,
        )


DETECTOR = Detector("class_interference", Limits, ("queues.depth_bytes|queues.peak_bytes",), detect)
