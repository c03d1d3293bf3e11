"""`corruption`: a port that keeps receiving damaged frames. Errors that FEC corrects are normal, and are left alone."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from analytics.diagnosis.finding import Detector, Finding, Moment, measured, on_link, port_query
from fabricmodel.settings import Settings
from fabricmodel.text import plural


class Limits(Settings):
    errors_above: int = Field(0, ge=0)
    """A sample counts when it has more bad frames or uncorrectable codewords than this."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    fabric = moment.fabric
    ports = fabric.troubled
    errors = np.fmax(fabric.port("errors")[ports], fabric.port("uncorrected")[ports])
    # Frames are cut short whenever a link goes down or comes up.
    bad = (errors > limits.errors_above) & ~fabric.down[ports] & ~(fabric.port("transitions")[ports] > 0)
    for port, count in zip(ports[bad].tolist(), errors[bad].tolist(), strict=True):
        yield moment.finding(_finding, port, count)


def _finding(moment: Moment, port: int, count: float) -> Finding:
    fabric, wiring = moment.fabric, moment.wiring
    ends = [wiring.names[end] for end in wiring.ends(port)]
    sender = f" from {wiring.label(wiring.peer[port])}" if wiring.cabled[port] else ""
    return Finding(
        kind="corruption",
        layer="fabric",
        severity="warn",
        **on_link(wiring, port),
        sample=fabric.sample(port, "errors", "uncorrected"),
        summary=f"{wiring.label(port)} receives {plural(int(count), 'damaged frame')} a sample{sender}.",
        action="Drain the link, then clean or replace its optics and cable.",
        evidence=measured(
            wiring,
            port,
            ("frames with errors in one sample", fabric.port("errors")[port], "count", 0),
            ("uncorrectable codewords in one sample", fabric.port("uncorrected")[port], "count", 0),
            ("throughput in", fabric.port("rx_gbps")[port], "Gb/s", np.nan),
        ),
        query=port_query("port_rates", "rx_gbps, errors, corrected, uncorrected", ends),
        weight=2,
        drain=ends[0] if wiring.cabled[port] else None,
    )


DETECTOR = Detector("corruption", Limits, ("ports.rx_errors|ports.fec_uncorrected",), detect)
