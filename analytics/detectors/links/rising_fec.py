"""`degrading_link` by FEC: it corrects far more than it used to, or nearly as much as it can. Nothing is lost yet."""

from collections.abc import Iterator

from pydantic import Field

from fabricscope.analytics.detectors.finding import (
    Detector,
    FaultKind,
    Finding,
    Snapshot,
    lasting,
    measured,
    on_link,
    port_query,
)
from fabricscope.analytics.state.arrays import first_known
from fabricscope.model.settings import Settings
from fabricscope.model.units import SECOND

_FAST_GBPS = 400
# A link corrects a great deal while it trains.
_LONGER_THAN_A_BURST_NS = 4 * SECOND


class Limits(Settings):
    risen_by: float = Field(30, ge=10)
    """Times the lowest rate of corrections that the port has kept up."""
    least_errors_per_bit: float = Field(2.5e-7, ge=1e-7)
    """Below this many corrections for each bit of the line rate, a rise is harmless."""
    most_errors_per_bit: float = Field(5e-5, ge=2e-5)
    """Above this it needs no rise. RS(544, 514) begins to lose frames near 2e-4."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    fabric, wiring = snapshot.fabric, snapshot.wiring
    ports = fabric.where(lambda of: of.trend("corrected_per_s", "corrected") > 0)
    if not len(ports):
        return
    rates, usual = (fabric.trend(name, "corrected")[ports] for name in ("corrected_per_s", "corrected_baseline"))
    ratios = rates / (1e9 * first_known(fabric.speed_gbps[ports], _FAST_GBPS))
    risen = (rates > limits.risen_by * usual) & (ratios > limits.least_errors_per_bit)
    for at in (risen | (ratios > limits.most_errors_per_bit)).nonzero()[0].tolist():
        port = int(ports[at])
        ends, sample = [wiring.names[end] for end in wiring.ends(port)], fabric.sample(port, "corrected")
        how = f"{rates[at] / usual[at]:,.0f} times its usual rate" if risen[at] else "close to the most that it can"
        yield Finding(
            kind="degrading_link",
            layer="fabric",
            severity="warn",
            **on_link(wiring, port),
            sample=sample,
            summary=f"FEC on {wiring.label(port)} corrects {rates[at]:,.0f} errors a second, {how}.",
            action="Before it loses frames, drain the link, and clean or replace its optics and cable.",
            evidence=measured(wiring, port, ("errors corrected", rates[at], "per s", usual[at])),
            query=port_query("port_rates", "interval_ns, corrected, uncorrected, errors", ends),
            weight=0.1,
            drain=ends[0] if wiring.cabled[port] else None,
            effects=(),
            **lasting(sample, _LONGER_THAN_A_BURST_NS),
        )


# Whatever loses packets makes hosts send them again, so it comes after all of those.
_KINDS = (FaultKind("degrading_link", 155, ("fabric", "cable"), remedy="drain_link"),)
DETECTOR = Detector("rising_fec", Limits, ("ports.fec_corrected",), detect, _KINDS)
