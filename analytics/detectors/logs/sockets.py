"""`slow_link`: NCCL found no RDMA device on a host, and sends its traffic through TCP sockets."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fabricscope.analytics.detectors.finding import Detector, Finding, Snapshot
from fabricscope.analytics.detectors.jobs.parts import events_query
from fabricscope.analytics.state.logs.event import events_in
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Root
from fabricscope.model.settings import Settings
from fabricscope.model.text import plural
from fabricscope.model.topology import natural_key
from fabricscope.model.units import SECOND

_KEPT_JOBS = 2000


class Limits(Settings):
    always_warn: bool = False
    """Warn too if no host of the job has RDMA, which otherwise is taken to be by design."""


@dataclass
class _Hosts:
    on_sockets: set[str] = field(default_factory=set)
    with_rdma: set[str] = field(default_factory=set)


class _Jobs(dict[str, _Hosts]):
    pass


def detect(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    jobs, changed = snapshot.state(_Jobs), dict[str, int]()
    for event in events_in(snapshot.rows, "socket_fallback", "address"):
        if event.job and event.device and (event.kind == "socket_fallback" or event.port):
            hosts = jobs.setdefault(event.job, _Hosts())
            (hosts.with_rdma if event.kind == "address" else hosts.on_sockets).add(event.device)
            changed.setdefault(event.job, event.ts_ns)
    for job, since_ns in changed.items():
        # A host that has RDMA follows its peer onto sockets.
        lacking = sorted(jobs[job].on_sockets - jobs[job].with_rdma, key=natural_key)
        if lacking and len(lacking) + len(jobs[job].with_rdma) > 1:
            yield _finding(snapshot, job, lacking, since_ns, limits.always_warn or bool(jobs[job].with_rdma))
    while len(jobs) > _KEPT_JOBS:
        del jobs[next(iter(jobs))]


def _finding(snapshot: Snapshot, job: str, hosts: list[str], since_ns: int, is_odd: bool) -> Finding:
    where = hosts[0] + (f" and {plural(len(hosts) - 1, 'other host')}" if hosts[1:] else "")
    return Finding(
        kind="slow_link",
        layer="host",
        severity="warn" if is_odd else "info",
        root=Root(job=job, device=None if hosts[1:] else hosts[0]),
        key=("sockets", job),
        sample=Sample(snapshot.fabric.now_ns, SECOND),
        summary=f"Job {job} sends through TCP sockets, which is far slower: NCCL found no RDMA device on {where}.",
        action=f"On {hosts[0]}, check that ibv_devinfo lists an active port in the job's container, and NCCL_IB_HCA.",
        query=events_query(job, "kind IN ('socket_fallback', 'address')"),
        samples_to_open=1,
        onset_ns=since_ns,
    )


DETECTOR = Detector("socket_fallback", Limits, ("events.job",), detect)
