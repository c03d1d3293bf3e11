"""ECN should slow senders before PFC stops them, even when the whole switch is congested."""

from typing import TypeVar

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Severity, Verdict, place_of
from fabricscope.analytics.audit.rules.lossless import lossless_queues, unchecked
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.units import format_bytes

Number = TypeVar("Number", float, pl.Expr)
_NEEDS = ("kmin_bytes", "kmax_bytes", "alpha", "buffer_bytes")


def pause_bytes(alpha: Number, buffer_bytes: Number, congested: Number) -> Number:
    """Where each of `congested` ingress ports pauses, when each may take `alpha` of what is still free."""
    return alpha * buffer_bytes / (1 + congested * alpha)


def check(subject: Subject) -> Verdict:
    queues, verdict = lossless_queues(subject)
    if verdict:
        return verdict
    if queues["ecn"].eq_missing(False).all():
        return Verdict(exempt="no lossless queue marks ECN, so the fabric runs on PFC alone")
    marks = pl.col("ecn").fill_null(True)
    unmarked = queues.filter(~marks & marks.any().over("queue")).group_by("device", "queue", maintain_order=True)
    faults = [
        Fault("warning", place_of(device, ports, queue), "ECN on", "off", "Turn ECN on: here PFC is the only brake.")
        for device, queue, ports in unmarked.agg("port").iter_rows()
    ]
    alpha, size, ports = pl.col("alpha"), pl.col("buffer_bytes"), pl.col("port").n_unique().over("device", "pool")
    queues = queues.with_columns(
        ports=ports, alone=pause_bytes(alpha, size, pl.lit(1)), crowded=pause_bytes(alpha, size, ports)
    ).filter(marks)
    late = queues.filter(pl.max_horizontal("kmin_bytes", "kmax_bytes") > pl.min_horizontal("crowded", "kmax_bytes"))
    keys = ("device", "queue", "kmin_bytes", "kmax_bytes", "ports", "alone", "crowded")
    for device, queue, kmin, kmax, count, alone, crowded, names in (
        late.drop_nulls(_NEEDS).group_by(keys, maintain_order=True).agg("port").iter_rows()
    ):
        severity: Severity = "warning" if kmax > alone or kmin > min(crowded, kmax) else "degraded"
        expected = f"Kmin below Kmax, and Kmax below {format_bytes(crowded)}, where {count} congested ports pause"
        found = f"Kmin {format_bytes(kmin)}, Kmax {format_bytes(kmax)}; one port alone pauses at {format_bytes(alone)}"
        advice = "Lower the ECN thresholds (`fabricscope tune`), or raise alpha."
        faults.append(Fault(severity, place_of(device, names, queue), expected, found, advice))
    unknown = queues.filter(pl.any_horizontal(pl.col(*_NEEDS, "port").is_null()))
    missing = " or ".join(name for name in _NEEDS if unknown[name].has_nulls())
    return Verdict(faults, unchecked(subject, unknown, missing or "a list of their switch's ports"))
