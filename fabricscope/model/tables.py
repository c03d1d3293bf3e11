"""The tables that a capture or a stream can hold. Columns are only ever added."""

from collections.abc import Iterable
from importlib.metadata import entry_points

from fabricscope.model.schema import BOOLEAN, FLOAT, INTEGER, TEXT, Column, Table
from fabricscope.model.signals import BUILT_IN, Signal

EPOCH = "ns since the epoch"
ROLES = ("host", "leaf", "spine", "core")
COMPUTE = "compute"
DUMP = "dump"
"""No collective: the moment at which a rank of a hung job wrote its Flight Recorder dump."""
WAITING = "waiting"
"""No collective: a moment at which a rank was still inside one. Without it, no time would pass while a job hangs."""
NO_TRANSFERS = (COMPUTE, DUMP, WAITING)
ALL_TO_ALL = "all_to_all"
# Ranks leave these together, so an instance's shortest duration is its transfer time and the rest is waiting.
SYNCHRONISING_OPS = ("all_reduce", "all_gather", "reduce_scatter", ALL_TO_ALL)
OPS = (*SYNCHRONISING_OPS, "broadcast", "reduce", "send", "recv", *NO_TRANSFERS)

_TS = Column("ts_ns", INTEGER, "When the sample was taken", "key", EPOCH)
_DEVICE = Column("device", TEXT, "Switch or host", "key")
_PORT = Column("port", TEXT, "Port of that device", "key")
_JOB = Column("job", TEXT, "Training job", "key")
_RANK = Column("rank", INTEGER, "Rank within the job", "key")


def _by_table(signals: Iterable[Signal]) -> dict[str, list[Signal]]:
    found: dict[str, list[Signal]] = {}
    for signal in signals:
        found.setdefault(signal.table, []).append(signal)
    return found


SIGNALS = _by_table([*BUILT_IN, *(point.load() for point in entry_points(group="fabricscope.signals"))])
"""By table. An installed package adds one through an entry point."""


def _samples(name: str, description: str, *keys: Column) -> Table:
    """A table of devices' samples, whose other columns are its signals."""
    measured = [signal.column for signal in SIGNALS[name] if signal.column]
    return Table(name, description, (_TS, *keys, *measured), shape="samples", partition_key="device")


LINKS = Table(
    "links",
    "One row a full-duplex link.",
    (
        Column("a_device", TEXT, "Device at one end", "key"),
        Column("a_port", TEXT, "Port at that end", "key"),
        Column("b_device", TEXT, "Device at the other end", "key"),
        Column("b_port", TEXT, "Port at the other end", "key"),
        Column("valid_from_ns", INTEGER, "When it was cabled; empty for always", "optional_key", EPOCH),
        Column("valid_to_ns", INTEGER, "When it was removed; empty while it is there", unit=EPOCH),
        Column("speed_gbps", FLOAT, "Nominal speed of each direction", unit="Gb/s"),
        Column("delay_ns", INTEGER, "One-way delay", unit="ns"),
        Column("length_m", FLOAT, "Cable length", unit="m"),
    ),
)

DEVICES = Table(
    "devices",
    "What each device is. Without it, roles come from names and then from the graph.",
    (
        _DEVICE,
        Column("role", TEXT, "host (an end point that does not forward), leaf, spine or core"),
        Column("node", TEXT, "The server that a NIC belongs to"),
        Column("plane", TEXT, "Plane of a multi-plane fabric"),
        Column("rail", TEXT, "Rail of a rail-optimised fabric"),
        Column("site", TEXT, "Building or region"),
        Column("parent", TEXT, "The switch above it in the scheduler's topology, for where no links are known"),
    ),
)

QUEUES = _samples(
    "queues",
    "One sample of one egress queue, with counters as received.",
    _DEVICE,
    _PORT,
    Column("queue", INTEGER, "Queue, or priority", "key"),
)

PORTS = _samples("ports", "One sample of one port, with counters as received.", _DEVICE, _PORT)

PRIORITIES = _samples(
    "priorities",
    "One sample of one priority's ingress buffer and PFC watchdog, on switches that report them.",
    _DEVICE,
    _PORT,
    Column("queue", INTEGER, "Priority, or priority group", "key"),
)

GPUS = _samples(
    "gpus",
    "One sample of one GPU's health, with counters as received.",
    Column("device", TEXT, "Host", "key"),
    Column("gpu", INTEGER, "Its number on that host", "key"),
)

COLLECTIVES = Table(
    "collectives",
    "One rank's part in one collective, or its compute time in one step.",
    (
        _JOB,
        Column("attempt", INTEGER, "Which start of the job", "optional_key"),
        Column("communicator", TEXT, "Process group; empty for compute", "optional_key"),
        Column("op", TEXT, ", ".join(OPS), "key"),
        Column("seq", INTEGER, "Number of the instance within its communicator and op", "key"),
        _RANK,
        Column("start_ns", INTEGER, "When the rank entered", unit=EPOCH),
        Column("duration_ns", INTEGER, "Waiting plus transfer; empty while the rank has not left", unit="ns"),
        Column("bytes", INTEGER, "Size of the whole array", unit="B"),
        Column("n_ranks", INTEGER, "Ranks in the communicator"),
        Column("step", INTEGER, "Training step"),
        Column("host", TEXT, "Where the rank ran"),
    ),
    shape="intervals",
    partition_key="job",
)

EVENTS = Table(
    "events",
    "Something that a log said. Rows that agree in every column are one event.",
    (
        Column("ts_ns", INTEGER, "When it was logged", "key", EPOCH),
        Column("device", TEXT, "Switch or host that it is from"),
        Column("source", TEXT, "The program that said it, such as kernel, sonic, nccl, ras or pytorch"),
        Column("kind", TEXT, "What happened, such as xid, link_down or timeout", "key"),
        Column("port", TEXT, "Port of that device"),
        Column("gpu", INTEGER, "Index of the GPU on that device"),
        Column("job", TEXT, "Training job"),
        Column("attempt", INTEGER, "Which start of the job"),
        Column("rank", INTEGER, "Rank within the job"),
        Column("peer", TEXT, "The other end: an address, a host or a rank"),
        Column("code", INTEGER, "Xid, completion status, exit status or queue, by kind"),
        Column("message", TEXT, "The part of the line that matched"),
        Column("pci", TEXT, "PCI address without its function, such as 0000:3b:00"),
        Column("pid", INTEGER, "Process"),
        Column("communicator", TEXT, "Process group"),
        Column("group_rank", INTEGER, "Rank within that group"),
        Column("n_ranks", INTEGER, "Ranks in that group"),
        Column("op", TEXT, "Collective"),
        Column("seq", INTEGER, "Number of the collective that it is about, or of the last that was enqueued"),
        Column("completed", INTEGER, "Number of the last collective that was completed"),
        Column("elements", INTEGER, "Size of the collective's input"),
        Column("step", INTEGER, "Training step"),
        Column("duration_ns", INTEGER, "How long a wait or a step had taken by then", unit="ns"),
        Column("repeat", INTEGER, "How many lines just like it the log had before it in that instant"),
    ),
    shape="events",
    partition_key="device",
)

# It is for whoever repairs a link, and no detector reads it. As events, its slow polls set no pace and leave no gap.
TRANSCEIVERS = Table(
    "transceivers",
    "What an optic or cable said of itself. One reading may take several rows.",
    (
        _TS,
        _DEVICE,
        Column("port", TEXT, "Port that it sits in, if that was said"),
        Column("component", TEXT, "The switch's own name for it"),
        Column("lane", INTEGER, "Optical lane; empty for the whole of it, or its weakest lane"),
        Column("rx_power_dbm", FLOAT, "Light received", unit="dBm"),
        Column("tx_power_dbm", FLOAT, "Light sent", unit="dBm"),
        Column("temperature_c", FLOAT, "Its temperature", unit="C"),
        Column("serial", TEXT, "Its serial number"),
    ),
    shape="events",
    partition_key="device",
)

PLACEMENT = Table(
    "placement",
    "Which host and port each rank uses.",
    (
        _JOB,
        _RANK,
        Column("start_ns", INTEGER, "When the rank was placed; empty for always", "optional_key", EPOCH),
        Column("end_ns", INTEGER, "When it left; empty while it runs", unit=EPOCH),
        Column("host", TEXT, "A device whose role is host"),
        Column("port", TEXT, "Its port; empty for all of them"),
        Column("assumed", BOOLEAN, "A scheduler gave only the hosts, so ranks were counted off, one for each GPU"),
    ),
)

# Like `placement`, it has no event time: a job that began weeks ago still describes the present.
JOBS = Table(
    "jobs",
    "One start of a job, as its scheduler has it.",
    (
        _JOB,
        Column("attempt", INTEGER, "Which start of the job, from 0", "optional_key"),
        Column("name", TEXT, "What its user called it"),
        Column("user", TEXT, "Who submitted it; on Kubernetes, the namespace"),
        Column("state", TEXT, "In Slurm's words, such as RUNNING, COMPLETED, REQUEUED or NODE_FAIL"),
        Column("start_ns", INTEGER, "When it started", unit=EPOCH),
        Column("end_ns", INTEGER, "When it ended; empty while it runs", unit=EPOCH),
        Column("gpus", INTEGER, "GPUs that it was given"),
    ),
)

PROBES = Table(
    "probes",
    "Measured latency, within or between sites.",
    (
        _TS,
        Column("src", TEXT, "Sender", "key"),
        Column("dst", TEXT, "Receiver", "key"),
        Column("rtt_ns", INTEGER, "Round-trip time; empty if the probe was lost", unit="ns"),
    ),
    shape="samples",
    partition_key="src",
)

DEMAND = Table(
    "demand",
    "Offered traffic between end points.",
    (
        Column("src", TEXT, "Sender", "key"),
        Column("dst", TEXT, "Receiver", "key"),
        Column("gbps", FLOAT, "Offered load", unit="Gb/s"),
    ),
)

SWITCH_SETTINGS = Table(
    "switch_settings",
    "ECN, PFC and buffer configuration. A row without a port or queue applies to all; the most specific value wins.",
    (
        _DEVICE,
        Column("port", TEXT, "Port; empty for every port", "optional_key"),
        Column("queue", INTEGER, "Queue, or priority; empty for every queue", "optional_key"),
        Column("traffic", TEXT, "What the class carries, such as training or storage"),
        Column("ecn", BOOLEAN, "Whether the queue marks ECN"),
        Column("kmin_bytes", INTEGER, "Depth at which marking starts", unit="B"),
        Column("kmax_bytes", INTEGER, "Depth above which every packet is marked", unit="B"),
        Column("pmax", FLOAT, "Marking probability at kmax_bytes", unit="fraction"),
        Column("pfc", BOOLEAN, "Whether the class is lossless"),
        Column("watchdog", BOOLEAN, "Whether a PFC watchdog guards it"),
        Column("headroom_bytes", INTEGER, "Room for what arrives after a pause is sent", unit="B"),
        Column("pool", TEXT, "Name of the shared buffer that the class draws on"),
        Column("buffer_bytes", INTEGER, "Size of that buffer", unit="B"),
        Column("alpha", FLOAT, "Share of the free buffer that one ingress may take before it pauses"),
        Column("mtu_bytes", INTEGER, "Largest frame", unit="B"),
        Column("cable_m", FLOAT, "Cable length that the switch is configured for", unit="m"),
    ),
)

BANDWIDTH_TESTS = Table(
    "bandwidth_tests",
    "Results of collective benchmarks such as nccl-tests: one row a run, operation and size.",
    (
        Column("run", TEXT, "Identifies the run", "key"),
        Column("op", TEXT, "Collective measured", "optional_key"),
        Column("bytes", INTEGER, "Size of the whole array; empty if the run gave no result", "optional_key", "B"),
        Column("hosts", TEXT, "Hosts that took part, sorted and separated by commas"),
        Column("n_ranks", INTEGER, "Ranks that took part"),
        Column("duration_ns", INTEGER, "Mean time of one iteration", unit="ns"),
        Column("bus_gbps", FLOAT, "Bus bandwidth", unit="Gb/s"),
        Column("error", TEXT, "Why the run failed; empty if it did not"),
    ),
)

REJECTS = Table(
    "rejects",
    "Rows and messages that could not be used, and why.",
    (
        Column("received_ns", INTEGER, "When it arrived, by the wall clock", unit=EPOCH),
        Column("source", TEXT, "File, or topic and partition", "key"),
        Column("position", TEXT, "Line, row or offset within the source", "key"),
        Column("reason", TEXT, "What was wrong with it", "key"),
        Column("payload", TEXT, "What was received", "optional_key"),
    ),
)

TABLES = {
    table.name: table
    for table in (
        *(LINKS, DEVICES, PLACEMENT, JOBS, DEMAND, SWITCH_SETTINGS, BANDWIDTH_TESTS),
        *(QUEUES, PORTS, PRIORITIES, COLLECTIVES, PROBES, EVENTS, GPUS, TRANSCEIVERS),
    )
}
