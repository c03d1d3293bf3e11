"""Small hand-built telemetry, independent of the simulator: three leaves of two hosts, under two spines."""

import polars as pl

from fabricscope.batch.analysis import analyze_batches
from fabricscope.config import Config
from fabricscope.model.tables import COLLECTIVES, LINKS, PORTS, QUEUES
from fabricscope.model.units import MS, SECOND

EPOCH = 1_767_225_600 * SECOND
CABLES = [(f"host{h}", "p1", f"leaf{h // 2}", f"p{h % 2 + 1}") for h in range(6)] + [
    (f"leaf{leaf}", f"p{spine + 3}", f"spine{spine}", f"p{leaf + 1}") for leaf in range(3) for spine in range(2)
]
PEERS = {f"{a}:{p}": f"{b}:{q}" for cable in CABLES for a, p, b, q in (cable, cable[2:] + cable[:2])}
STOPPED = {"load": 0, "paused": 1, "depth": 4e6}
FULL = {"load": 1, "marks": 0.3, "depth": 1.2e6}
# host0 storms, and the pause climbs over spine0 to host2.
STORM = dict.fromkeys(("leaf0:p1", "spine0:p1", "leaf1:p3", "host2:p1"), STOPPED)


def links():
    rows = [dict(zip(LINKS.keys, cable, strict=False), speed_gbps=100) for cable in CABLES]
    return LINKS.complete(pl.DataFrame(rows))


def queues(fault=None, during=range(10, 20), samples=40, every=SECOND, usual=None):
    """Every port is at 40% load, but for what `fault` says of it in the samples `during`."""
    totals, rows = {port: [0] * 5 for port in PEERS}, []
    for sample in range(samples):
        odd = (fault(sample) if callable(fault) else fault or {}) if sample in during else {}
        state = {port: {"load": 0.4, **(usual or {}), **odd.get(port, {})} for port in PEERS}
        for port, now in state.items():
            sent = now["load"] * 12.5 * every
            held, holding = now.get("paused", 0) * every, state[PEERS[port]].get("paused", 0) * every
            added = sent, sent / 1000 * now.get("marks", 0), now.get("drops", 0), held, holding
            totals[port] = total = [int(a + b) for a, b in zip(totals[port], added, strict=True)]
            depth = None if port.startswith("host") else int(now.get("depth", 0))
            counters = total[0], total[0] // 1000, total[1], total[2], total[3] // 300_000, total[4] // 300_000
            rows.append((EPOCH + sample * every, *port.split(":"), 3, *counters, total[3], total[4], depth, depth))
    return pl.DataFrame(rows, schema=QUEUES.schema, orient="row")


def ports(state, samples=40):
    """`state(sample, port)` gives the columns that differ from a quiet port that is up."""
    rows = [
        {"ts_ns": EPOCH + sample * SECOND, "up": True, "speed_gbps": 100, "rx_errors": 0, "link_transitions": 0}
        | dict(zip(("device", "port"), port.split(":"), strict=True))
        | (state(sample, port) or {})
        for sample in range(samples)
        for port in PEERS
    ]
    return PORTS.complete(pl.DataFrame(rows))


def job(compute_ms=lambda step, rank: 400, transfer_ms=lambda step: 100, steps=60, ranks=4, name="train"):
    """Rank r runs on host r. All leave the all-reduce together, one transfer after the last has come."""
    rows, now = [], EPOCH
    for step in range(steps):
        computed = [int(compute_ms(step, rank) * MS) for rank in range(ranks)]
        end = now + max(computed) + int(transfer_ms(step) * MS)
        for rank, took in enumerate(computed):
            common = {"job": name, "seq": step, "step": step, "rank": rank, "host": f"host{rank}"}
            rows.append(common | {"op": "compute", "start_ns": now, "duration_ns": took})
            reduce = {"op": "all_reduce", "communicator": "dp", "n_ranks": ranks}
            rows.append(common | reduce | {"start_ns": now + took, "duration_ns": end - now - took})
        now = end
    return COLLECTIVES.complete(pl.DataFrame(rows))


def analysis(config=None, store=None, cabled=True, **tables):
    found = analyze_batches([{"links": links()} if cabled else {}, tables], Config(**config or {}), store)
    assert "error" not in found.detectors.values()
    return found


def raised(**tables):
    return [(one.kind, str(one.root)) for one in analysis(**tables).incidents if one.severity != "info"]
