"""What workers tell the correlator about ports. It all follows from the signals that are declared."""

from dataclasses import replace

import polars as pl

from fabricscope.model.derived_tables import STORED
from fabricscope.model.keys import NAME
from fabricscope.model.schema import BOOLEAN, INTEGER, Column, Table
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.tables import SIGNALS, TABLES

PORT_TABLES = [name for name in SIGNALS if "port" in TABLES[name].keys]
PORT_SIGNALS = [one for table in PORT_TABLES for one in SIGNALS[table] if one.over_time and one.name not in LINK_STATE]
BIT_OF = {name: 1 << bit for bit, name in enumerate((*LINK_STATE, *(one.name for one in PORT_SIGNALS)))}
LOADS = [one.name for one in PORT_SIGNALS if one.unit == "Gb/s"]
SIDES = ("upward", "downward")
# A value stands for this many of its own intervals: enough for one lost sample and some jitter.
FRESH_INTERVALS = 2.5
NORMAL_OVER_SAMPLES = 60

WITH_PREVIOUS = ("depth_bytes", "peak_bytes")
PREVIOUS = [f"{name}_previous" for name in WITH_PREVIOUS]
NORMALS = [*(f"{one.name}_normal" for one in PORT_SIGNALS if one.has_baseline), "learnt"]
"""Running means from before the sample. The last is how many were learnt."""
SEEN_PFC = "seen_pfc"
TRENDS = ("corrected_per_s", "corrected_baseline", "carried_gbps", "idle_s", "stranded")
"""What a worker knows from a port's long past."""
AMONG_FEW, ALONE = 1, 2
"""Values of `stranded`: an uplink is idle while others work, and it is plainly the odd one or they took its load."""

_TIME, _DEVICE, _PORT = (
    Column(name, dtype, "", "key") for name, dtype in (("ts_ns", INTEGER), ("device", NAME), ("port", NAME))
)
_INTERVAL = Column("interval_ns", INTEGER, "The usual time between samples; 0 until there have been two")


def _singles(*names: str) -> list[Column]:
    return [Column(name, pl.Float32(), "") for name in names]


PORT_SAMPLES = Table(
    "port_samples",
    "The samples of ports that are abnormal or beside one. `ts_ns` is when one came to matter.",
    (
        *(_TIME, _DEVICE, _PORT, Column("queue", INTEGER, "Empty for the port as a whole", "optional_key")),
        *(Column("sampled_ns", INTEGER, "When it was taken"), _INTERVAL),
        Column("level", pl.Float32(), "0 for a calm sample, which was sent only for the sake of another"),
        *_singles(*(one.name for one in PORT_SIGNALS), *PREVIOUS, *TRENDS, SEEN_PFC, *NORMALS),
    ),
    "samples",
)
LINK_STATES = Table(
    "link_states",
    "A row when a state is first heard or changes, and at every poll while down or slow. Also each uncabled port.",
    (_TIME, _DEVICE, _PORT, *_singles(*LINK_STATE), Column("was_up", BOOLEAN, "It has been seen up")),
    "samples",
)
DEVICE_SUMMARIES = Table(
    "device_summaries",
    "A row for each poll of a device. For each load and side: the sum over its cabled ports, and how many share it.",
    (
        *(_TIME, _DEVICE, _INTERVAL, Column("settled", BOOLEAN, "The interval can be relied on")),
        Column("signals", INTEGER, "Those that the poll had, as in BIT_OF. A state counts only if it has not changed"),
        *_singles(*(f"{side}_{name}{part}" for name in LOADS for side in SIDES for part in ("", "_ports"))),
    ),
    "samples",
)


def _every_sample(name: str) -> Table:
    """As the digests of wire format 1 had them at first, which an upgraded service may still find in its topic."""
    keys = (_TIME, _DEVICE, _PORT, *(one for one in TABLES[name].columns if one.name == "queue"))
    return Table(
        name, "", (*keys, _INTERVAL, *_singles(*(one.name for one in SIGNALS[name] if one.over_time))), "samples"
    )


FOR_RULES = "whole_"
"""Before the name of a table of ports that a user's rule reads, and that is therefore sent whole as well."""
DIGEST_TABLES = {
    **{name: _every_sample(name) if name in PORT_TABLES else STORED[name] for name, one in TABLES.items() if one.time},
    **{FOR_RULES + name: replace(STORED[name], name=FOR_RULES + name) for name in PORT_TABLES},
    **{table.name: table for table in (PORT_SAMPLES, LINK_STATES, DEVICE_SUMMARIES)},
}
