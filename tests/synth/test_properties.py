"""What must hold on any fabric, under any transport and fault, ticked or fast-forwarded."""

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricscope.synth.presets import PRESETS
from tests.synth.runs import facing, run

TRANSPORTS = [
    {"flow_control": "pfc", "congestion_control": "dcqcn"},
    {"flow_control": "pfc", "congestion_control": "none"},
    {"flow_control": "pfc", "congestion_control": "queue_depth"},
    {"flow_control": "none", "congestion_control": "queue_depth"},
    {"flow_control": "none", "congestion_control": "none"},
    {"flow_control": "credits", "congestion_control": "none"},
]
COLLECTIVES = [{"algorithm": "ring"}, {"algorithm": "tree"}, {"algorithm": "hierarchical"}, {"op": "all_to_all"}]
LOSES_PACKETS = ["link_down", "corruption"]


@st.composite
def scenarios(draw):
    transport = draw(st.sampled_from(TRANSPORTS))
    needs_pause = ["pause_storm", "slow_receiver"] if transport["flow_control"] != "none" else []
    fault = draw(st.sampled_from(["straggler", "incast", *LOSES_PACKETS, *needs_pause]))
    collective = {**draw(st.sampled_from(COLLECTIVES)), "at_line_rate": draw(st.sampled_from(["200us", "6ms"]))}
    return {
        "topology": draw(st.sampled_from(list(PRESETS))),
        "duration": "40ms",
        "sample_interval": "1ms",
        "transport": transport,
        "routing": {
            "balance": draw(st.sampled_from(["hash", "pinned", "spray", "adaptive", "valiant"])),
            "bond": draw(st.sampled_from(["hash", "spray", "adaptive"])),
            "convergence": "1ms",
        },
        "switch": {"alpha": draw(st.sampled_from([1 / 64, 1 / 8]))},
        "classes": {"training": {"queue": 3}, **draw(st.sampled_from([{}, {"storage": {"queue": 4}}]))},
        "placement": "scattered",
        "jobs": [{"name": "job", "ranks": 5, "compute": "1ms", "collectives": [collective]}],
        "traffic": [{"kind": "checkpoint", "senders": 2, "burst": "1ms", "every": "8ms"}],
        "faults": [{"kind": fault, "start": "3ms", "end": "25ms"}],
        "engine": {"tick": "4us", "fast_forward": draw(st.booleans())},
    }


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(scenarios(), st.integers(0, 1000))
def test_the_laws_of_the_fabric_hold(document, seed):
    simulation, batch = run(document, seed)
    queues, ports = batch["queues"], batch["ports"]
    assert ports["tx_bytes"].max() > 0
    bytes_are_conserved(simulation, queues, ports)
    no_port_exceeds_line_rate(ports)
    counters_never_fall(queues)
    pause_sent_is_pause_received(simulation, queues)
    if document["transport"]["flow_control"] != "none" and document["faults"][0]["kind"] not in LOSES_PACKETS:
        assert queues["dropped_packets"].max() == 0


def bytes_are_conserved(simulation, queues, ports):
    """At every sample, what a switch took in it has sent, dropped or still holds."""
    world = simulation.world
    packet, tick_bytes = world.hardware.packet, pl.col("speed_gbps") / 8 * world.network.tick_ns
    switches = ports.filter(~pl.col("device").str.starts_with("host"))
    kept = pl.col("rx_bytes") - pl.col("tx_bytes") - packet * (pl.col("rx_discards") + pl.col("tx_discards"))
    slack = (tick_bytes + 2 * packet).sum()  # a tick is on the wire, and drops are counted in whole packets
    totals = switches.group_by("ts_ns", "device").agg(kept=kept.sum(), slack=slack)
    assert totals["kept"].min() > -100
    held = world.network.queues["depth"].reshape(world.topology.n_ports, -1).sum(axis=1)
    stock = world.topology.ports.with_columns(held=held).group_by("device").agg(pl.col("held").sum())
    last = totals.filter(pl.col("ts_ns") == queues["ts_ns"].max()).join(stock, on="device")
    assert last.filter((pl.col("kept") - pl.col("held")).abs() > pl.col("slack")).is_empty()


def no_port_exceeds_line_rate(ports):
    sent, elapsed = (pl.col(name).diff().over("device", "port") for name in ("tx_bytes", "ts_ns"))
    assert ports.filter(sent > pl.col("speed_gbps") / 8 * elapsed * (1 + 1e-6) + 1).is_empty()


def counters_never_fall(queues):
    counters = pl.col("^(tx_|ecn_|dropped_|pfc_).*$")
    assert queues.filter(pl.any_horizontal(counters.diff().over("device", "port", "queue") < 0)).is_empty()


def pause_sent_is_pause_received(simulation, queues):
    both = facing(simulation, queues)
    assert both.height == queues.height
    for unit in ("frames", "pause_ns"):
        assert both[f"pfc_tx_{unit}"].to_list() == both[f"pfc_rx_{unit}_peer"].to_list()
