"""A small store whose every value is known: a minute at 1 Hz, in which host3 storms from second 21 to 40."""

import polars as pl

from fabricscope.ingest.store import Store
from fabricscope.model.derived_tables import STORED
from fabricscope.model.incident import Evidence, Incident, JobImpact, Root, Victim
from fabricscope.model.units import MS, SECOND

EPOCH = 1_767_225_600 * SECOND
# Markup of every kind that a name passes through.
ODD = "=1+1<img src=x onerror=alert(1)>**b**:red[x]$y$'; --"
STORM = range(21, 41)
HELD = {("leaf1", "p2"): 1.0, ("spine0", "p2"): 0.8, ("leaf0", "p3"): 0.5}
HOLDING = {("host3", "p1"): 1.0, ("leaf1", "p3"): 0.8, ("spine0", "p1"): 0.5}
LINKS = [
    *((f"host{host}", "p1", f"leaf{host // 2}", f"p{host % 2 + 1}") for host in range(4)),
    *((f"leaf{leaf}", f"p{spine + 3}", f"spine{spine}", f"p{leaf + 1}") for leaf in range(2) for spine in range(2)),
]


def at(second):
    return EPOCH + second * SECOND


def append(store, name, rows):
    store.tables[name].append(STORED[name].complete(pl.DataFrame(rows, infer_schema_length=None)))


def record(store, incident):
    row = incident.model_dump(include={"id", "kind", "severity", "layer", "state", "start_ns", "end_ns", "summary"})
    row |= {"root_device": incident.root.device, "root_port": incident.root.port, "action": incident.action}
    row |= {"revision": store.read("incident_log").height + 1, "victims": len(incident.victims)}
    append(store, "incident_log", [row | {"document": incident.model_dump_json()}])


def storm(**changes):
    incident = Incident(
        id="storm-1",
        kind="pause_storm",
        severity="page",
        layer="host",
        root=Root(device="host3", port="p1"),
        start_ns=at(20),
        detected_ns=at(23),
        last_seen_ns=at(40),
        summary="host3:p1 sends pause and takes nothing.",
        action="Isolate host3.",
        victims=(
            Victim(device="leaf1", port="p2", paused_fraction=1.0, hops=1, paused_by="host3"),
            Victim(device="spine0", port="p2", paused_fraction=0.8, hops=2, paused_by="leaf1"),
            Victim(device="leaf0", port="p3", paused_fraction=0.5, hops=3, paused_by="spine0"),
        ),
        evidence=(Evidence(what="paused time", value=1.0, unit="fraction", normal=0.0, device="leaf1", port="p2"),),
        jobs=(JobImpact(job="train", gpus=4, slowdown=8.0, gpu_hours_lost=0.02),),
        sql="SELECT ts_ns, paused_fraction FROM queue_rates WHERE device = 'leaf1' AND port = 'p2'",
    )
    return incident.model_copy(update=changes)


def queue_row(second, device, port):
    row = {"ts_ns": at(second), "device": device, "port": port, "queue": 3, "tx_bytes": second * 10**9}
    held = HELD.get((device, port), 0.0) * (second in STORM)
    holding = HOLDING.get((device, port), 0.0) * (second in STORM)
    load = (0.9 if (device, port) == ("leaf0", "p4") else 0.3) * (1 - held)
    rates = {"interval_ns": SECOND, "gbps": 100 * load, "utilization": load, "reset": (device, second) == ("host0", 9)}
    rates |= {"paused_fraction": held, "pausing_fraction": holding, "ecn_fraction": held / 2}
    rates |= {"pfc_rx_per_s": held * 3000, "pfc_tx_per_s": holding * 3000, "drops": 7 * (held == 1 and second == 30)}
    return (
        row
        | {"peak_bytes": int(20_000 + held * 4e6), "depth_bytes": int(10_000 * (device != "host0") + held * 4e6)}
        | (rates if second else {})
    )


def port_row(second, device, port):
    row = {"ts_ns": at(second), "device": device, "port": port}
    row |= {"up": not ((device, port) in (("leaf1", "p4"), ("spine1", "p2")) and second > 55)}
    corrected = second if (device, port) == ("spine1", "p1") else 0
    return row | ({"interval_ns": SECOND, "errors": 0, "corrected": corrected, "cnp_sent_per_s": 5.0} if second else {})


def collective_rows(job, step):
    """Rank 2 computes 30 ms longer than the others, who wait for it. The transfer is slow during the storm."""
    transfer = (800 if step in STORM else 100) * MS
    for rank in range(4):
        late = 30 * MS * (rank == 2)
        row = {"job": job, "seq": step, "step": step, "rank": rank, "host": f"host{rank}", "n_ranks": 4}
        yield row | {"op": "compute", "start_ns": at(step), "duration_ns": 100 * MS + late}
        entered = at(step) + 100 * MS + late
        yield row | {
            "op": "all_reduce",
            "communicator": "dp",
            "bytes": 10**9,
            "start_ns": entered,
            "duration_ns": transfer + 30 * MS - late,
        }


def build(path, job="train"):
    store = Store.create(path)
    columns = ["a_device", "a_port", "b_device", "b_port"]
    append(store, "links", [dict(zip(columns, link, strict=True), speed_gbps=100.0) for link in LINKS])
    ends = [end for link in LINKS for end in (link[:2], link[2:]) if end[0] != "host1"]
    append(store, "queues", [queue_row(second, *end) for second in range(61) for end in ends])
    append(store, "ports", [port_row(second, *end) for second in range(61) for end in ends])
    append(store, "collectives", [row for step in range(60) for row in collective_rows(job, step)])
    append(store, "placement", [{"job": job, "rank": rank, "host": f"host{rank}"} for rank in range(4)])
    probes = [
        {"ts_ns": at(s), "src": "host0", "dst": "host3", "rtt_ns": None if s in STORM else 9000} for s in range(60)
    ]
    append(store, "probes", probes)
    alphas = {"leaf0": 0.125, "leaf1": 1 / 64, "spine0": 0.125, "spine1": 0.125}
    append(store, "switch_settings", [{"device": name, "alpha": alpha, "ecn": True} for name, alpha in alphas.items()])
    append(
        store, "rejects", [{"received_ns": at(5), "source": "a.csv", "position": "7", "reason": "no", "payload": ODD}]
    )
    record(store, storm())
    return store
