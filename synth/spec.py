"""What a scenario file may say. Whatever it leaves out comes from its preset, and then from the defaults here."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fabricscope.model.settings import Duration, Settings
from fabricscope.model.units import HOUR, MINUTE, MS, SECOND, US

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Period = Annotated[Duration, Field(gt=0)]
Placement = Literal["packed", "scattered", "striped"]


class Shape(Settings):
    """A preset and its parameters, or a file of links."""

    preset: str | None = None
    size: Literal["small", "full"] = "small"
    links: str | None = None
    devices: str | None = None
    hosts: Annotated[int, Field(ge=2, le=2**20)] | None = None
    host_gbps: Positive | None = None
    """Over all of a host's ports."""
    hosts_per_leaf: Count | None = None
    spines: Count | None = None
    oversubscription: Positive | None = None
    rails: Count | None = None
    planes: Annotated[int, Field(gt=0, le=64)] | None = None
    leaves_per_pod: Annotated[int, Field(ge=2)] | None = None
    cores: Count | None = None
    cross_links: Count | None = None
    dimensions: Annotated[int, Field(gt=0, le=6)] | None = None
    sites: Annotated[int, Field(ge=2)] | None = None
    distance_km: Annotated[float, Field(gt=0, le=2000)] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.preset is None) == (self.links is None):
            raise ValueError("give either a preset or a file of links")
        return self


class Dcqcn(Settings):
    g: Share = 1 / 256
    alpha_timer_us: Annotated[float, Field(ge=0.1)] = 1
    rate_decrease_interval_us: Positive = 4
    rate_increase_timer_us: Positive = 300
    fast_recovery_steps: Annotated[int, Field(ge=0)] = 1
    rate_ai_mbps: Annotated[float, Field(ge=0)] | None = None
    """By default 20 for each 100 Gb/s of a host."""
    rate_hai_mbps: Annotated[float, Field(ge=0)] | None = None
    """By default 200 for each 100 Gb/s of a host."""
    min_rate_mbps: Positive = 1000


class Transport(Settings):
    congestion_control: Literal["dcqcn", "queue_depth", "none"] = "dcqcn"
    flow_control: Literal["pfc", "credits", "none"] = "pfc"
    mtu_bytes: Annotated[int, Field(ge=64, le=65536)] = 4096
    header_bytes: Annotated[int, Field(ge=0)] = 82
    ack_bytes: Annotated[int, Field(ge=0, le=100)] = 60
    retransmit_after: Period = 100 * US
    dcqcn: Dcqcn = Dcqcn()


class Routing(Settings):
    balance: Literal["hash", "pinned", "spray", "adaptive", "valiant"] = "hash"
    """How a switch chooses among its next hops."""
    bond: Literal["hash", "spray", "adaptive"] = "spray"
    """How a host with several ports chooses among them."""
    queue_pairs: Annotated[int, Field(gt=0, le=64)] = 1
    """Flows that each connection of a job is split into."""
    failover: Literal["host", "fabric"] = "host"
    convergence: Duration = 50 * MS


class Switch(Settings):
    buffer_bytes: Count | None = None
    alpha: Positive = 0.125
    ecn: bool = True
    kmin_bytes: Annotated[int, Field(ge=0)] | None = None
    kmax_bytes: Count | None = None
    pmax: Share = 0.2
    headroom_bytes: Annotated[int, Field(ge=0)] | None = None
    cable_m: Positive | None = None
    """The length that headroom is sized for; by default each cable's own, and at least 100 m."""
    watchdog: bool = False
    watchdog_interval: Period = 200 * MS


class TrafficClass(Settings):
    queue: Annotated[int, Field(ge=0, le=7)]
    lossless: bool = True
    weight: Positive = 1
    pool: str | None = None
    """Classes that name the same pool share it. By default each has its own, and the pools split the buffer evenly."""


class Collective(Settings):
    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"] = "all_reduce"
    algorithm: Literal["ring", "tree", "hierarchical"] = "ring"
    bytes: Count | None = None
    at_line_rate: Period | None = None
    """In place of `bytes`: the array that one host sends in this long, so that one file suits every preset."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.bytes is None) == (self.at_line_rate is None):
            raise ValueError("give either bytes or at_line_rate")
        if self.algorithm != "ring" and self.op != "all_reduce":
            raise ValueError(f"only all_reduce has a {self.algorithm} algorithm")
        return self


class Timed(Settings):
    start: Duration = 0
    end: Duration | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError("end must be after start")
        return self


class Training(Timed):
    name: str
    compute: Period = 300 * MS
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.01
    efficiency: Share = 0.95
    """The share of its line rate that a rank can drive."""
    window_bytes: Annotated[int, Field(ge=2**20)] = 64 * 2**20
    """How far a rank may run ahead of the slowest."""


class Job(Training):
    ranks: Annotated[int, Field(ge=2)] | None = None
    share: Share = 1
    """Of all hosts, if `ranks` is not given."""
    placement: Placement | None = None
    collectives: Annotated[list[Collective], Field(min_length=1)]


CauseName = Literal["gpu", "heat", "gpu_bus", "cable", "nic_speed", "nic_bus", "server", "unknown", "check"]


class Cluster(Settings):
    """A scheduler that keeps the nodes busy, and nodes that fail. It takes the place of `jobs`."""

    step: Annotated[Duration, Field(ge=MS)] = 10 * SECOND
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.01
    job_length: Period = 8 * HOUR
    """Like `repair`, the median."""
    time_limit: Period = 24 * HOUR
    largest_job: Share = 0.25
    spare_nodes: Annotated[int, Field(ge=0)] = 2
    """Only requeued jobs may take them."""
    fault_rate: Annotated[float, Field(ge=0, le=10**6)] = 1
    """Times that of a real cluster."""
    causes: list[CauseName] = Field(default_factory=list)
    """Empty for all."""
    timeout: Period = 10 * MINUTE
    noticed_after: Period = 30 * MINUTE
    repair: Period = 20 * HOUR
    first_job: Count = 1001
    end: Period | None = None
    """When every job is cancelled, and no more come."""


class Traffic(Timed):
    """What shares the fabric with the jobs. Each kind has its own defaults."""

    kind: Literal["inference", "replication", "rebuild", "checkpoint", "data_loading", "heartbeat", "incast"]
    traffic_class: str | None = None
    senders: Count | None = None
    load: Share | None = None
    """Of each sender's line rate."""
    burst: Period | None = None
    """How long each burst would take on an idle fabric."""
    every: Period | None = None


class Probes(Settings):
    pairs: Annotated[int, Field(ge=0)] = 0
    interval: Period = 250 * MS
    timeout: Period = 100 * MS


FaultName = Literal[
    "pause_storm", "pause_deadlock", "slow_receiver", "incast", "ecmp_collision", "overload", "slow_link", "link_down",
    "link_flap", "switch_down", "plane_down", "plane_imbalance", "corruption", "lossless_drop", "class_interference",
    "straggler", "hang", "tail_latency", "telemetry_gap", "gpu_fault", "degrading_link",
    "drain", "counter_reset", "late_batch",
]  # fmt: skip

_ONLY_FOR = {
    "gbps": ("slow_link", "slow_receiver"),
    "reported": ("slow_link",),
    "rank": ("straggler", "hang", "gpu_fault"),
    "plane": ("plane_down", "plane_imbalance"),
}


class Fault(Timed):
    """The seed chooses whatever is left out, among the places where the fault has an effect."""

    kind: FaultName
    spread: Duration = 0
    """The seed delays start and end by up to this long."""
    device: str | None = None
    port: str | None = None
    tier: Literal["host", "leaf", "spine", "core"] | None = None
    """Narrows the seed's choice to devices of this role, or to the links that lead up from them."""
    plane: str | None = None
    job: str | None = None
    rank: Annotated[int, Field(ge=0)] | None = None
    gbps: Positive | None = None
    reported: bool | None = None
    """Whether the ports of a slow link report its true speed."""
    strength: Annotated[float, Field(ge=0, le=1)] | None = None
    """From the mildest case of its kind to the worst."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, kinds in _ONLY_FOR.items():
            if getattr(self, key) is not None and self.kind not in kinds:
                raise ValueError(f"{self.kind} takes no {key}; that is for {' and '.join(kinds)}")
        if self.port is not None and self.device is None:
            raise ValueError("a port needs its device")
        return self


Chance = Annotated[float, Field(ge=0, lt=1)]


class Telemetry(Settings):
    """Intervals default to `sample_interval`."""

    profile: str = "ideal"
    port_interval: Period | None = None
    pfc_interval: Period | None = None
    queue_interval: Period | None = None
    watermark_interval: Period | None = None
    gpu_interval: Period | None = None
    """By default, a second at least."""
    pause_duration: bool = True
    hosts: bool = True
    """Whether hosts report their ports too."""
    clock_skew: Duration = 0
    loss: Chance = 0
    duplicates: Chance = 0
    reordering: Chance = 0
    resets: Chance = 0
    """Like the three before it, a chance for each device and sample."""


TELEMETRY_PROFILES: dict[str, dict[str, Any]] = {
    "ideal": {},
    "sonic": {
        "port_interval": "1s",
        "pfc_interval": "1s",
        "queue_interval": "10s",
        "watermark_interval": "60s",
        "pause_duration": False,
    },
    "messy": {"clock_skew": "50ms", "loss": 0.01, "duplicates": 0.02, "reordering": 0.02, "resets": 0.0005},
}


Parts = Annotated[int, Field(ge=0, le=1000)]
Steps = Annotated[int, Field(ge=0, le=10**9)]


class Wear(Settings):
    """What is always a little wrong. Zero turns a kind off, and the seed chooses the places."""

    profile: str = "none"
    dead_hosts: Parts = 0
    dead_uplinks: Parts = 0
    flapping_hosts: Parts = 0
    flapping_uplinks: Parts = 0
    flap_every: Period = 20 * SECOND
    stray_errors: Parts = 0
    """A number of ports, as is `steady_fec`."""
    stray_every: Period = 30 * SECOND
    steady_fec: Parts = 0
    old_xids: Parts = 0
    """GPUs that work, and whose exporters still show an error from before their repair."""
    evaluate_every: Steps = 0
    checkpoint_every: Steps = 0
    restart_every: Steps = 0
    doubled_polls: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of devices that a second collector polls too."""
    late_polls: Annotated[float, Field(ge=0, le=1)] = 0
    cached_polls: Chance = 0
    missed_polls: Chance = 0
    """Like the two before it, a chance for each device and poll."""


WEAR_PROFILES: dict[str, dict[str, Any]] = {
    "none": {},
    "everyday": {
        "dead_hosts": 1,
        "dead_uplinks": 1,
        "flapping_hosts": 1,
        "flapping_uplinks": 1,
        "stray_errors": 3,
        "steady_fec": 8,
        "old_xids": 2,
        "evaluate_every": 60,
        "checkpoint_every": 50,
        "restart_every": 150,
        "doubled_polls": 0.25,
        "late_polls": 0.2,
        "cached_polls": 0.03,
        "missed_polls": 0.01,
    },
}


class Engine(Settings):
    tick: Annotated[Duration, Field(ge=100, le=10 * US)] = US
    fast_forward: bool = True


class Spec(Settings):
    description: str = ""
    presets: list[str] = Field(default_factory=list)
    """The presets that the scenario is meant for; empty for any."""
    topology: Shape
    epoch_ns: Annotated[int, Field(ge=0, lt=2**62)] = 1_767_225_600 * SECOND
    duration: Period = 60 * SECOND
    sample_interval: Period = SECOND
    time_scale: Annotated[float, Field(gt=0, le=10**6)] = 1
    """Multiplies the times of the workload, the faults and the polls."""
    transport: Transport = Transport()
    routing: Routing = Routing()
    switch: Switch = Switch()
    classes: dict[str, TrafficClass] = Field({"training": TrafficClass(queue=3)}, min_length=1)
    """Jobs and flows use the first."""
    placement: Placement = "packed"
    stripe: Count = 2
    """Consecutive ranks under each leaf, in a striped placement."""
    flows: str | None = None
    jobs: list[Job] = Field(default_factory=list)
    cluster: Cluster | None = None
    traffic: list[Traffic] = Field(default_factory=list)
    probes: Probes = Probes()
    faults: list[Fault] = Field(default_factory=list)
    telemetry: Telemetry = Telemetry()
    wear: Wear = Wear()
    engine: Engine = Engine()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({job.name for job in self.jobs}) < len(self.jobs):
            raise ValueError("jobs: two have the same name")
        if self.jobs and self.cluster:
            raise ValueError("cluster: its scheduler makes the jobs, so leave `jobs` out")
        if len({kind.queue for kind in self.classes.values()}) < len(self.classes):
            raise ValueError("classes: two use the same queue")
        for index, traffic in enumerate(self.traffic):
            if traffic.traffic_class not in (None, *self.classes):
                raise ValueError(f"traffic[{index}].traffic_class: expected one of {', '.join(self.classes)}")
        if self.flows is not None and self.time_scale != 1:
            raise ValueError("time_scale: a file of flows has its own times, which cannot be scaled")
        if self.duration * self.time_scale >= 2**61:
            raise ValueError("duration: must be under 70 years, with time_scale")
        if self.sample_interval * self.time_scale < self.engine.tick:
            raise ValueError("sample_interval: must be at least engine.tick")
        return self
