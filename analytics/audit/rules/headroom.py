"""Headroom must hold what still arrives after a pause is sent, which grows with the cable's length and speed."""

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict, place_of
from fabricscope.analytics.audit.rules.lossless import lossless_queues, unchecked
from fabricscope.analytics.audit.subject import Subject

SIGNAL_M_PER_NS = 0.198
ASSUMED_MTU_BYTES = 4200
_QUANTUM_BYTES = 64
# How long a peer may take to obey a pause, in quanta, up to each speed. Faster ports reuse the last, as in SONiC.
_RESPONSE_QUANTA = {10: 67, 25: 80, 40: 118, 50: 147, 100: 394, 200: 453, 400: 905}


def floor_bytes(gbps: pl.Expr, length_m: pl.Expr, mtu_bytes: pl.Expr) -> pl.Expr:
    """SONiC's formula with a cell factor of 1 and no gearbox or MAC delay, so no chip can do with less."""
    steps = (pl.when(gbps <= speed).then(quanta) for speed, quanta in _RESPONSE_QUANTA.items())
    response = pl.coalesce(*steps, max(_RESPONSE_QUANTA.values())) * _QUANTUM_BYTES
    return (2 * mtu_bytes + 2 * length_m / SIGNAL_M_PER_NS * gbps / 8 + response).floor().cast(pl.Int64, strict=False)


def check(subject: Subject) -> Verdict:
    queues, verdict = lossless_queues(subject)
    if verdict:
        return verdict
    length = pl.coalesce("length_m", pl.col("delay_ns") * SIGNAL_M_PER_NS, "cable_m")
    mtu = pl.col("mtu_bytes").fill_null(ASSUMED_MTU_BYTES)
    queues = queues.with_columns(length=length, needed=floor_bytes(pl.col("gbps"), length, mtu))
    short = queues.filter(pl.col("headroom_bytes") < pl.col("needed"))
    keys = ("device", "queue", "gbps", "length", "needed", "headroom_bytes")
    faults = [
        Fault(
            "warning",
            place_of(device, ports, queue),
            f"at least {needed:,} B for {metres:,.0f} m at {gbps:g} Gb/s",
            f"{found:,} B",
            "Raise the headroom, or set the true cable length: lossless packets drop when this port pauses.",
        )
        for device, queue, gbps, metres, needed, found, ports in short.group_by(keys, maintain_order=True)
        .agg("port")
        .iter_rows()
    ]
    # A switch that works headroom out for itself is right as long as it is told the true length.
    derived = pl.col("headroom_bytes").is_null() & pl.col("cable_m").is_not_null()
    understated = queues.filter(derived & (pl.col("cable_m") < pl.col("length").round()))
    faults += [
        Fault(
            "warning",
            place_of(device, ports, queue),
            f"a configured cable length of at least {metres:,.0f} m",
            f"{configured:,g} m",
            "Set the true cable length: the switch sizes headroom by it.",
        )
        for device, queue, metres, configured, ports in understated.group_by(
            "device", "queue", "length", "cable_m", maintain_order=True
        )
        .agg("port")
        .iter_rows()
    ]
    measured = pl.col("length_m").is_not_null() | pl.col("delay_ns").is_not_null()
    checked = pl.col("needed").is_not_null() & (pl.col("headroom_bytes").is_not_null() | (derived & measured))
    return Verdict(faults, unchecked(subject, queues.filter(~checked), "headroom_bytes, a speed or a cable length"))
