"""The parts of a finding that detectors of jobs share."""

from fabricscope.analytics.detectors.finding import Query, Snapshot
from fabricscope.analytics.state.jobs.jobs import Job
from fabricscope.analytics.state.ports.fabric import Sample
from fabricscope.model.incident import Root
from fabricscope.model.text import sql_literal


def job_sample(snapshot: Snapshot, job: Job) -> Sample:
    """A job is sampled once a step, or once a beat if its steps are shorter."""
    return Sample(job.last_ns, int(max(job.step_ns or job.usual_silence_ns, snapshot.beat_ns)))


def root_of_ranks(job: Job, ranks: list[int]) -> Root:
    hosts = {job.hosts.get(rank) for rank in ranks}
    return Root(job=job.name, ranks=tuple(sorted(ranks)), device=hosts.pop() if len(hosts) == 1 else None)


def job_query(job: str, columns: str, where: str, tail: str) -> Query:
    return Query(f"SELECT {columns}\nFROM collectives", f"job = {sql_literal(job)} AND {where}", "start_ns", tail)
