"""What `analyze` says beside its incidents: what it lacked, and what it had to assume."""

import polars as pl

from fabricscope.batch.engines.base import Verdict
from fabricscope.ingest.counters.stream import Tally
from fabricscope.model.text import listed, plural
from fabricscope.model.topology import Topology, natural_key


def notes_on_analysis(
    topology: Topology, tally: Tally, verdict: Verdict, reported: set[str], job_names: set[str]
) -> list[str]:
    notes = list(topology.notes)
    counters = tally.rows["queues"] + tally.rows["ports"]
    if counters and not topology.n_ports:
        lack = "The topology lists no cables" if topology.devices.height else "No topology was given"
        notes.append(f"{lack}, so pauses cannot be traced over links, nor load judged. Pass --topology FILE.")
    elif counters and (loose := verdict.uncabled):
        notes.append(f"The topology lacks {plural(len(loose), 'reporting port')}, such as {':'.join(loose[0])}.")
    if reported and (silent := _never_reported(topology, reported)):
        notes.append(f"Of the topology, {silent} never reported in what was analysed. A fault there may go unseen.")
    jobs = pl.DataFrame({"job": sorted(job_names)}, {"job": pl.String})
    likeness = pl.col("job").str.normalize("NFKC").str.to_lowercase().str.strip_chars(" .")
    for names in jobs.group_by(alike=likeness, maintain_order=True).agg("job")["job"].to_list():
        if len(names) > 1:
            notes.append(
                f"The job names {', '.join(map(repr, names))} are nearly the same, but count as separate jobs."
            )
    if resets := tally.resets:
        notes.append(f"In {resets:,} samples a counter fell or leapt beyond line rate; they give no rate.")
    return notes


def _never_reported(topology: Topology, reported: set[str]) -> str:
    """A server that reports under its own name speaks for its NICs."""
    heard = pl.any_horizontal(pl.col("device", "node").is_in(list(reported)).fill_null(False))
    silent, parts = topology.devices.remove(heard), []
    for noun, rows in (("switch", silent.remove(role="host")), ("host", silent.filter(role="host"))):
        if names := sorted(rows["device"], key=natural_key):
            parts.append(f"{plural(len(names), noun)} ({listed(names)})")
    return " and ".join(parts)
