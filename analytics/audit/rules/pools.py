"""Other traffic in the buffer of training traffic: a storage rebuild then fills it, and the job's tail suffers."""

import polars as pl

from fabricscope.analytics.audit.finding import Fault, Verdict
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.text import listed, plural

_TRAINING = "(?i)train|gradient|collective"
# Congestion notifications are part of the training traffic's own control loop, and tiny.
_HARMLESS = "(?i)^cnp$"
_LISTED = r"\s*[,+;]\s*"


def check(subject: Subject) -> Verdict:
    classes = subject.queues.select("device", "queue", "traffic", "pfc", "pool").unique(maintain_order=True)
    labelled = pl.col("traffic").str.contains(_TRAINING).fill_null(False)
    # A switch that names no class as training is taken to keep its unnamed lossless queues for it.
    guessed = pl.col("traffic").is_null() & pl.col("pfc").fill_null(False) & ~labelled.any().over("device")
    classes = classes.with_columns(training=labelled | guessed)
    if not classes["training"].any():
        return Verdict(lacking="switch_settings marks no class as training traffic, and none as lossless")
    training = classes.filter("training")
    others = classes.filter(~pl.col("training") & ~pl.col("traffic").str.contains(_HARMLESS).fill_null(False))
    sharing = others.join(training.select("device", "pool").unique(), on=["device", "pool"], maintain_order="left")
    name = pl.concat_str(pl.format("queue {}", "queue"), pl.format("({})", "traffic"), separator=" ", ignore_nulls=True)
    pools = sharing.group_by("device", "pool", maintain_order=True).agg(
        name.unique(maintain_order=True), (pl.col("pfc").fill_null(False) | pl.col("traffic").is_not_null()).any()
    )
    faults = [
        Fault(
            "warning" if in_use else "degraded",
            f"{device}, pool {pool}",
            "training traffic alone",
            f"also {listed(names)}",
            "Give the other classes a pool of their own.",
        )
        for device, pool, names, in_use in pools.iter_rows()
    ]
    named = pl.col("traffic").str.replace_all(_LISTED, ",").str.split(",")
    mixed = training.filter(named.list.eval(~pl.element().str.contains(f"{_TRAINING}|{_HARMLESS}")).list.any())
    faults += [
        Fault(
            "warning",
            f"{device}, queue {queue}",
            "training traffic alone",
            traffic,
            "Give each its own queue and pool.",
        )
        for device, queue, traffic in mixed.select("device", "queue", "traffic").unique(maintain_order=True).iter_rows()
    ]
    contested = pl.col("queue").n_unique().over("device") > 1
    unknown = classes.filter(pl.col("pool").is_null() & (contested | pl.col("queue").is_null()))["device"]
    who = plural(unknown.n_unique(), "switch", "have")
    return Verdict(faults, f"{who} classes with no pool, such as {unknown[0]}" if len(unknown) else "")
