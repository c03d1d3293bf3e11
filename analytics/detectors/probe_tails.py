"""`tail_latency` of probes: round trips that are slow or lost, one incident for each pair of sites.

A queue at its ECN threshold multiplies a short round trip in a healthy fabric, so the excess must be real time too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from analytics.diagnosis.fabric import Sample
from analytics.diagnosis.finding import Detector, Finding, Moment, Query
from analytics.diagnosis.probes import KEPT, LOST
from analytics.tails import status_of
from fabricmodel.incident import Evidence, Root
from fabricmodel.settings import Duration, Settings
from fabricmodel.text import plural, sql_literal
from fabricmodel.units import US, format_duration


class Limits(Settings):
    slower_by: float = Field(2, gt=1)
    """A probe is slow when it takes this many times its pair's normal."""
    excess: Duration = 500 * US
    """It must also take this much longer than that normal."""
    outliers: int = Field(3, ge=1)
    """A pair needs this many slow or lost probes among its recent ones."""


def detect(moment: Moment, limits: Limits) -> Iterator[Finding]:
    probes = moment.probes
    limit = np.maximum(limits.slower_by * probes.normal_ns, probes.normal_ns + limits.excess)
    suspects = np.flatnonzero(probes.worst_new_ns > limit)
    bad = suspects[(probes.rtt_ns[suspects] > limit[suspects, None]).sum(axis=1) >= limits.outliers]
    by_sites: dict[tuple[str, ...], list[int]] = defaultdict(list)
    # By name, as a pair's id follows the order in which rows came.
    for pair in sorted(bad.tolist(), key=probes.pairs.row):
        sites = sorted(moment.wiring.site(end) or "" for end in probes.pairs.row(pair))
        by_sites[tuple(sites)].append(pair)
    for between, pairs in by_sites.items():
        yield _finding(moment, between, pairs)


def _finding(moment: Moment, sites: tuple[str, ...], pairs: list[int]) -> Finding:
    probes = moment.probes
    worst = max(pairs, key=lambda pair: probes.worst_new_ns[pair] / probes.normal_ns[pair])
    (src, dst), normal = probes.pairs.row(worst), probes.normal_ns[worst]
    sent = np.roll(probes.rtt_ns[worst], -int(probes.count[worst] % KEPT))
    sent = sent[~np.isnan(sent)]
    answered, loss = sent[sent != LOST], float((sent == LOST).mean())
    evidence = [Evidence(what=f"probes lost from {src} to {dst}", value=loss, unit="fraction", normal=0)]
    summary, serious = f"{loss:.0%} of probes from {src} to {dst} are lost", loss > 0
    if len(answered) > 1:
        p50, p99 = np.quantile(answered, [0.5, 0.99])
        evidence += [
            Evidence(what="P99 round trip", value=p99, unit="ns", normal=normal),
            Evidence(what=f"P99/P50, n = {len(answered)}", value=p99 / max(p50, 1), unit="x", normal=1),
            Evidence(what="jitter", value=np.abs(np.diff(answered)).mean(), unit="ns"),
        ]
        serious |= status_of(p99 / normal) == "warning" or np.median(answered[-5:]) > 2 * normal
        if not loss:
            summary = (
                f"Probes from {src} to {dst} have a P99 of {format_duration(p99)}, {p99 / normal:.1f}x their normal"
            )
    ends = Counter(end for pair in pairs for end in probes.pairs.row(pair))
    common = [end for end, count in ends.items() if count == len(pairs)]
    others = f", and {plural(len(pairs) - 1, 'other pair')} suffer too" if len(pairs) > 1 else ""
    return Finding(
        kind="tail_latency",
        layer="fabric",
        severity="warn" if serious else "info",
        root=Root(device=common[0] if len(common) == 1 else None),
        key=("probes", *sites),
        sample=Sample(moment.fabric.now_ns, max(probes.interval_ns, moment.beat_ns)),
        summary=f"{summary}{others}.",
        action="No port explains it. Look at the parts of the path that send no telemetry, and at the probing hosts.",
        evidence=tuple(evidence),
        query=Query("SELECT ts_ns, rtt_ns\nFROM probes", f"src = {sql_literal(src)} AND dst = {sql_literal(dst)}"),
        devices=frozenset(ends),
        weight=0.1 * len(pairs),
        samples_to_open=1,
        least_clear_ns=KEPT * probes.interval_ns,
    )


DETECTOR = Detector("probe_tails", Limits, ("probes.ts_ns",), detect)
