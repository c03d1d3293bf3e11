"""Runs scenarios, and reads their telemetry as a user would."""

import polars as pl

from fabricscope.model.units import SECOND
from fabricscope.synth.scenario import build_scenario, load_scenario
from fabricscope.synth.simulation import Simulation


def run(source, seed=0, preset=None, duration_ns=None, **overrides):
    if isinstance(source, str):
        scenario = load_scenario(source, preset=preset, overrides=overrides)
    else:
        scenario = build_scenario(source, overrides=overrides)
    simulation = Simulation(scenario, seed, duration_ns=duration_ns)
    return simulation, simulation.advance(simulation.duration_ns)


def growth(simulation, batch, table, start_s=0, end_s=10**6):
    """How much each series' columns changed between two times."""
    since = pl.col("ts_ns") - simulation.epoch_ns
    rows = batch[table].filter(since.is_between(start_s * SECOND, end_s * SECOND)).drop("up", "stormed", strict=False)
    keys = [key for key in ("device", "port", "queue") if key in rows]
    return rows.group_by(keys).agg(pl.exclude(keys).last() - pl.exclude(keys).first())


def facing(simulation, rows):
    """Each row beside that of the port at the far end, whose columns end in `_peer`."""
    links = simulation.static["links"]
    ends = pl.concat(
        links.select(device=f"{a}_device", port=f"{a}_port", far_device=f"{b}_device", far_port=f"{b}_port")
        for a, b in ("ab", "ba")
    )
    same = [key for key in ("ts_ns", "queue") if key in rows]
    return rows.join(ends, on=["device", "port"]).join(
        rows, left_on=["far_device", "far_port", *same], right_on=["device", "port", *same], suffix="_peer"
    )


def incast(senders=12, burst="300us", **keys):
    """One burst into one host."""
    traffic = [{"kind": "incast", "senders": senders, "burst": burst, "every": "1us", "end": "10us"}]
    return {"topology": "leaf-spine", "duration": "20ms", "sample_interval": "1ms", "traffic": traffic, **keys}
