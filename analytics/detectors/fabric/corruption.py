"""`corruption`: a port that receives more damaged frames than a sound link may, for its traffic.

Errors are judged over the same span of time at any rate of polling. Those that FEC corrects are normal.
"""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    measured,
    on_link,
    port_query,
)
from fabricscope.analytics.state.ports.links import DAMAGE_OVER_NS
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural
from fabricscope.model.units import format_duration


class Limits(Settings):
    errors_above: int = Field(0, ge=0)
    """A sample counts when it has more bad frames or uncorrectable codewords than this."""
    least_errors: int = Field(20, ge=1)
    """A port must have had this many in about the last ten minutes."""
    errors_per_bit: float = Field(1e-12, ge=0)
    """It must also have had more than this for each bit that it received. The default is Ethernet's own limit."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, ports = snapshot.fabric, snapshot.fabric.damaged_ports
    if not len(ports):
        return
    gbps = fabric.signal("rx_gbps")[ports]
    gbps = np.where(np.isnan(gbps) & snapshot.wiring.cabled[ports], fabric.gbps[snapshot.wiring.peer[ports]], gbps)
    allowed = np.fmax(limits.least_errors, limits.errors_per_bit * DAMAGE_OVER_NS * gbps)
    errors, lately = fabric.damage(ports), snapshot.fabric.links.damage[ports]
    bad = (errors > limits.errors_above) & (lately >= allowed)
    for port, count, total in zip(ports[bad].tolist(), errors[bad].tolist(), lately[bad].tolist(), strict=True):
        yield snapshot.finding(_finding, port, count, round(total))


def _finding(snapshot: Snapshot, port: int, count: float, lately: int) -> Finding:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ends = [wiring.names[end] for end in wiring.ends(port)]
    sender = f" from {wiring.label(wiring.peer[port])}" if wiring.cabled[port] else ""
    sample = fabric.sample(port, "errors", "uncorrected")
    received = f"{plural(int(count), 'damaged frame')} in {format_duration(sample.interval_ns)}"
    return Finding(
        kind="corruption",
        layer="fabric",
        severity="warn",
        **on_link(wiring, port),
        sample=sample,
        summary=f"{wiring.label(port)} receives {received}{sender}.",
        action="Drain the link, then clean or replace its optics and cable.",
        evidence=measured(
            wiring,
            port,
            ("frames with errors in one sample", fabric.signal("errors")[port], "count", 0),
            ("uncorrectable codewords in one sample", fabric.signal("uncorrected")[port], "count", 0),
            ("errors in about the last ten minutes", lately, "count", 0),
            ("throughput in", fabric.signal("rx_gbps")[port], "Gb/s", np.nan),
        ),
        query=port_query("port_rates", "rx_gbps, errors, corrected, uncorrected", ends),
        weight=2,
        level=(count / sample.interval_ns) ** 0.25,  # counts are noisy, so only fivefold is worse
        samples_to_open=1,
        drain=ends[0] if wiring.cabled[port] else None,
    )


_KINDS = (FaultKind("corruption", 80, ("fabric", "cable"), remedy="drain_link"),)
DETECTOR = Detector("corruption", Limits, ("ports.rx_errors|ports.fec_uncorrected",), detect, _KINDS)
