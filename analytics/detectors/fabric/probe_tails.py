"""`tail_latency` of probes: round trips that are slow or lost, one incident for each pair of sites.

A queue at its ECN threshold multiplies a short round trip in a healthy fabric, so the excess must be real time too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from fabricscope.analytics.detectors.finding import Detector, Finding, Key, Query, Snapshot
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.analytics.state.probes import KEPT, LOST
from fabricscope.analytics.tails import status_of
from fabricscope.model.incident import Evidence, Root
from fabricscope.model.settings import Duration, Settings
from fabricscope.model.text import plural, sql_literal
from fabricscope.model.units import US, format_duration


class Limits(Settings):
    slower_by: float = Field(2, gt=1)
    """A probe is slow when it takes this many times its pair's normal."""
    excess: Duration = 500 * US
    """It must also take this much longer than that normal."""
    outliers: int = Field(3, ge=1)
    """A pair needs this many slow or lost probes among its recent ones."""


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    probes = snapshot.probes
    limit = np.maximum(limits.slower_by * probes.normal_ns, probes.normal_ns + limits.excess)
    limit[np.isnan(limit)] = np.finfo(float).max  # a lost probe needs no baseline
    suspects = np.flatnonzero(probes.worst_new_ns > limit)
    bad = suspects[(probes.rtt_ns[suspects] > limit[suspects, None]).sum(axis=1) >= limits.outliers]
    groups: dict[Key, list[int]] = defaultdict(list)
    working = _working_ends(snapshot) if np.isnan(probes.normal_ns[bad]).any() else set()
    # By name, as a pair's id follows the order in which rows came.
    for pair in sorted(bad.tolist(), key=probes.pairs.row):
        src, dst = probes.pairs.row(pair)
        if np.isnan(probes.normal_ns[pair]):
            # A path that has never worked stands by itself, and must not hide what happens to the others.
            groups["dead probes", src if dst in working and src not in working else dst].append(pair)
        else:
            groups["probes", *sorted(snapshot.wiring.site(end) or "" for end in (src, dst))].append(pair)
    for key, pairs in groups.items():
        yield _finding(snapshot, key, pairs)


def _working_ends(snapshot: Snapshot) -> set[str]:
    answered = snapshot.probes.pairs.filter(np.asarray(np.isfinite(snapshot.probes.rtt_ns).any(axis=1)))
    return {*answered["src"].unique(), *answered["dst"].unique()}


def _finding(snapshot: Snapshot, key: Key, pairs: list[int]) -> Finding:
    probes, dead = snapshot.probes, key[0] != "probes"
    worst = max(pairs, key=lambda pair: probes.worst_new_ns[pair] / probes.normal_ns[pair])
    (src, dst), normal = probes.pairs.row(worst), probes.normal_ns[worst]
    sent = np.roll(probes.rtt_ns[worst], -int(probes.count[worst] % KEPT))
    sent = sent[~np.isnan(sent)]
    answered, loss = sent[sent != LOST], float((sent == LOST).mean())
    evidence = [Evidence(what=f"probes lost from {src} to {dst}", value=loss, unit="fraction", normal=0)]
    summary, serious = f"{loss:.0%} of probes from {src} to {dst} are lost", loss > 0
    if len(answered) > 1 and not dead:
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
    common = [key[1]] if dead else [end for end, count in ends.items() if count == len(pairs)]
    others = f", and {plural(len(pairs) - 1, 'other pair')} suffer too" if len(pairs) > 1 else ""
    return Finding(
        kind="tail_latency",
        layer="fabric",
        severity="warn" if serious else "info",
        root=Root(device=common[0] if len(common) == 1 else None),
        key=key,
        sample=Sample(snapshot.fabric.now_ns, max(probes.interval_ns, snapshot.beat_ns)),
        summary=f"{summary}{others}.",
        action="No port explains it. Look at the parts of the path that send no telemetry, and at the probing hosts.",
        evidence=tuple(evidence),
        query=Query("SELECT ts_ns, rtt_ns\nFROM probes", f"src = {sql_literal(src)} AND dst = {sql_literal(dst)}"),
        devices=frozenset(ends),
        weight=0.1 * len(pairs),
        samples_to_open=1,
        onset_ns=snapshot.fabric.now_ns - (int(probes.count[worst]) - 1) * probes.interval_ns if dead else None,
        least_clear_ns=KEPT * probes.interval_ns,
    )


DETECTOR = Detector("probe_tails", Limits, ("probes.ts_ns",), detect)
