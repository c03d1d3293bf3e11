"""The tables that fabricscope works out, and how everything is laid out in a store."""

from dataclasses import dataclass, replace

import polars as pl

from fabricscope.model.schema import BOOLEAN, FLOAT, INTEGER, TEXT, Column, Table
from fabricscope.model.signals import LINK_STATE
from fabricscope.model.tables import EPOCH, PORTS, QUEUES, REJECTS, SIGNALS, TABLES
from fabricscope.model.text import singular

_INTERVAL = Column("interval_ns", INTEGER, "Measured time since the previous sample", unit="ns")
_RESET = Column("reset", BOOLEAN, "A counter fell or leapt beyond line rate, so it gives no rate in this row")


# Released columns keep their places, since `SELECT *` shows them.
_FIRST = (
    *("gbps", "utilization", "paused_fraction", "pausing_fraction", "ecn_fraction", "drops"),
    *("pfc_rx_per_s", "pfc_tx_per_s"),
)


def _rates(of: Table) -> Table:
    keys, rates = [one for one in of.columns if one.role == "key"], [one.rate for one in SIGNALS[of.name] if one.rate]
    rates.sort(key=lambda column: _FIRST.index(column.name) if column.name in _FIRST else len(_FIRST))
    thing = singular(of.name)
    description = f"What each {thing} did since its previous sample. Empty means unknown."
    return replace(of, name=f"{thing}_rates", description=description, columns=(*keys, _INTERVAL, *rates, _RESET))


TAILS = Table(
    "tails",
    "Exact linear quantiles of collective durations, for each window, job, communicator, op and size.",
    (
        Column("start_ns", INTEGER, "Start of the window", "optional_key", EPOCH),
        Column("end_ns", INTEGER, "End of the window", unit=EPOCH),
        Column("job", TEXT, "Training job", "key"),
        Column("communicator", TEXT, "Process group", "optional_key"),
        Column("op", TEXT, "Collective", "key"),
        Column("bytes", INTEGER, "Size of the whole array", "optional_key", "B"),
        Column("n", INTEGER, "Durations behind the quantiles, one for each rank and instance"),
        Column("p50_ns", FLOAT, "Median over all ranks", unit="ns"),
        Column("p99_ns", FLOAT, "99th percentile over all ranks", unit="ns"),
        Column("max_ns", INTEGER, "Longest duration", unit="ns"),
        Column("ratio", FLOAT, "P99 over P50"),
        Column("status", TEXT, "healthy below 2, warning above 5, degraded between; unknown with too few durations"),
        Column("transfer_p50_ns", FLOAT, "Median of each instance's shortest duration: no waiting", unit="ns"),
        Column("transfer_p99_ns", FLOAT, "99th percentile of the same", unit="ns"),
    ),
    shape="intervals",
)

INCIDENT_LOG = Table(
    "incident_log",
    "Every change to every incident, in order. Alerts are sent from it.",
    (
        Column("revision", INTEGER, "Position in the log, from 1", "key"),
        Column("recorded_ns", INTEGER, "When it was written, by the wall clock", unit=EPOCH),
        Column("id", TEXT, "Stays the same for the life of the incident"),
        Column("kind", TEXT, "What went wrong, such as pause_storm or straggler"),
        Column("severity", TEXT, "page, warn or info"),
        Column("layer", TEXT, "fabric, host, compute, telemetry or unknown"),
        Column("state", TEXT, "open or resolved"),
        Column("root_device", TEXT, "Device where it started"),
        Column("root_port", TEXT, "Port where it started"),
        Column("root_ranks", pl.List(INTEGER), "Ranks that started it"),
        Column("start_ns", INTEGER, "Onset", unit=EPOCH),
        Column("end_ns", INTEGER, "When it ended; empty while open", unit=EPOCH),
        Column("summary", TEXT, "What happened, in one sentence"),
        Column("action", TEXT, "What to do next"),
        Column("victims", INTEGER, "Ports and ranks that suffer from it"),
        Column("gpu_hours_lost", FLOAT, "Training time lost so far; empty without job data", unit="GPU-hours"),
        Column("document", TEXT, "The whole incident, as JSON"),
        Column("analysis", TEXT, "The run of `analyze` that found it; empty if the service did, and so alerted"),
    ),
)

INCIDENTS = replace(
    INCIDENT_LOG,
    name="incidents",
    description="One row an incident, as it now stands.",
    columns=INCIDENT_LOG.columns[2:],
)

INCIDENT_JOBS = Table(
    "incident_jobs",
    "One row for each job that an incident hit, or began in.",
    (
        Column("incident", TEXT, "Its `id` in `incidents`", "key"),
        Column("job", TEXT, "Training job", "key"),
        Column("gpus", INTEGER, "GPUs of the job"),
        Column("slowdown", FLOAT, "Step time over the job's baseline; empty if it was stalled, or not measured"),
        Column("gpu_hours_lost", FLOAT, "Training time that the job lost to it", unit="GPU-hours"),
    ),
)

INCIDENT_NOTES = Table(
    "incident_notes",
    "What people and programs have said of an incident, or done about it.",
    (
        Column("incident", TEXT, "Its `id` in `incidents`", "key"),
        Column("ts_ns", INTEGER, "When it was written, by the wall clock", "key", EPOCH),
        Column("author", TEXT, "Who wrote it", "key"),
        Column("action", TEXT, "ack, note, close or false_alarm", "key"),
        Column("text", TEXT, "What they said"),
        Column("severity", TEXT, "Of the incident then"),
        Column("kind", TEXT, "Of the incident then"),
        Column("seen_ns", INTEGER, "Event time up to which the incident was known then", unit=EPOCH),
    ),
)

SILENCES = Table(
    "silences",
    "Maintenance windows. Incidents inside one are recorded but alert nobody.",
    (
        Column("id", TEXT, "Identifies the silence", "key"),
        Column("scope", TEXT, "What it covers"),
        Column("start_ns", INTEGER, "When it begins", unit=EPOCH),
        Column("end_ns", INTEGER, "When it expires", unit=EPOCH),
        Column("reason", TEXT, "Why it was made"),
        Column("author", TEXT, "Who made it; empty if that was not recorded"),
    ),
)

# Not for SQL: it is up to some minutes behind `ports`, and a store that was never tidied lacks it.
PORT_STATES = Table(
    "port_states",
    "One row for each run of samples in which a port gave the same state, or the same speed.",
    (
        *(column for column in PORTS.columns if column.name in PORTS.series_keys),
        Column("first_ns", INTEGER, "Time of the first", "key", EPOCH),
        Column("last_ns", INTEGER, "Time of the last", unit=EPOCH),
        *(column for column in PORTS.columns if column.name in LINK_STATE),
    ),
)

# A sample's rates live in its own stored row, so that a filter on time prunes files for both.
RATES_OF = {name: _rates(TABLES[name]) for name, signals in SIGNALS.items() if any(one.rate for one in signals)}


def _with_rates(table: Table) -> Table:
    rates = RATES_OF[table.name].columns if table.name in RATES_OF else ()
    return replace(table, columns=(*table.columns, *(column for column in rates if column.role != "key")))


@dataclass(frozen=True)
class Rollup:
    """How the samples of a stored table become one row a series and period."""

    name: str
    of: Table
    means: tuple[str, ...]
    maxima: tuple[str, ...]
    sums: tuple[str, ...]

    @property
    def table(self) -> Table:
        known = {column.name: column for column in (*_with_rates(self.of).columns, _DOWN)}

        def summed_up(names: tuple[str, ...], how: str, prefix: str = "") -> list[Column]:
            return [replace(known[n], name=prefix + n, description=f"{known[n].description}: {how}") for n in names]

        columns = (
            Column("start_ns", INTEGER, "Start of the period", "key", EPOCH),
            Column("end_ns", INTEGER, "End of the period, which lies outside it", unit=EPOCH),
            *(known[key] for key in self.of.series_keys),
            Column("samples", INTEGER, "Samples taken in the period"),
            Column("first_ns", INTEGER, "Time of the first", unit=EPOCH),
            Column("last_ns", INTEGER, "Time of the last", unit=EPOCH),
            Column("covered_ns", INTEGER, "Time that their rates cover. Weigh means by it to combine rows", unit="ns"),
            Column("resets", INTEGER, "Samples in which a counter fell or leapt"),
            *summed_up(self.means, "mean over time"),
            *summed_up(self.maxima, "highest sample", "max_"),
            *summed_up(self.sums, "total"),
        )
        description = f"`{RATES_OF[self.of.name].name}` summed up for each period, to be kept for longer than samples."
        return Table(self.name, description, columns, shape="intervals")

    @property
    def stored(self) -> Table:
        source = Column("source", INTEGER, "Fingerprint of the files that the period was worked out from")
        return replace(self.table, columns=(source, *self.table.columns))


_DOWN = Column("down_samples", INTEGER, "Samples in which the link was down")
_SHARES = ("utilization", "paused_fraction", "pausing_fraction", "ecn_fraction")
ROLLUPS = {
    QUEUES.name: Rollup(
        "queue_rollups",
        QUEUES,
        means=("gbps", *_SHARES, "pfc_rx_per_s", "pfc_tx_per_s", "ecn_marked_per_s"),
        maxima=("gbps", *_SHARES, "depth_bytes", "peak_bytes"),
        sums=("drops",),
    ),
    PORTS.name: Rollup(
        "port_rollups",
        PORTS,
        means=("rx_gbps", "tx_gbps", "cnp_sent_per_s", "cnp_handled_per_s", "retransmits_per_s", "xmit_wait_per_s"),
        maxima=("rx_gbps", "tx_gbps"),
        sums=("errors", "discards", "corrected", "uncorrected", "transitions", _DOWN.name),
    ),
}

STORED = {
    table.name: _with_rates(table)
    for table in (*TABLES.values(), REJECTS, TAILS, INCIDENT_LOG, INCIDENT_NOTES, SILENCES, PORT_STATES)
}
STORED |= {rollup.name: rollup.stored for rollup in ROLLUPS.values()}
