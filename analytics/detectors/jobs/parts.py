"""The parts of a finding that detectors of jobs share."""

from collections.abc import Iterable

from fabricscope.analytics.detectors.finding import Query, Snapshot
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import JobImpact, Root
from fabricscope.model.text import sql_literal
from fabricscope.model.units import HOUR


def job_sample(snapshot: Snapshot, job: Job) -> Sample:
    """A job is sampled once a step, or once a beat if its steps are shorter."""
    return Sample(job.last_ns, int(max(job.step_ns or job.usual_silence_ns, snapshot.beat_ns)))


def root_of_ranks(job: Job, ranks: list[int]) -> Root:
    hosts = {job.hosts.get(rank) for rank in ranks}
    return Root(job=job.name, ranks=tuple(sorted(ranks)), device=hosts.pop() if len(hosts) == 1 else None)


def job_query(job: str, columns: str, where: str, tail: str) -> Query:
    return Query(f"SELECT {columns}\nFROM collectives", f"job = {sql_literal(job)} AND {where}", "start_ns", tail)


def events_query(job: str, where: str) -> Query:
    columns = "ts_ns, rank, device, kind, communicator, message"
    return Query(f"SELECT {columns}\nFROM events", f"job = {sql_literal(job)} AND {where}")


def cost(job: str, ranks: int, lost_ns: float) -> JobImpact:
    """Of a job whose size or loss may not be known. It then has at least one rank, and no hours."""
    return JobImpact(job=job, gpus=max(1, ranks), gpu_hours_lost=ranks * lost_ns / HOUR or None)


def hosts_and_nics(snapshot: Snapshot, hosts: Iterable[str]) -> frozenset[str]:
    names = frozenset(hosts)
    return names.union(snapshot.wiring.devices[nic] for nic in snapshot.wiring.nics_of(names).tolist())
