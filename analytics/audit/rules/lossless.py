"""What the rules about lossless queues share."""

import polars as pl

from fabricscope.analytics.audit.finding import Verdict, place_of
from fabricscope.analytics.audit.subject import Subject
from fabricscope.model.text import plural


def lossless_queues(subject: Subject) -> tuple[pl.DataFrame, Verdict | None]:
    """The queues with PFC on, less those of spare ports; or the verdict if there are none."""
    in_use = pl.col("peer_device").is_not_null() | pl.col("peer_device").is_null().all().over("device")
    queues = subject.queues.filter(in_use & pl.col("pfc"))
    if queues.height:
        return queues, None
    if subject.queues["pfc"].null_count():
        return queues, Verdict(lacking="switch_settings does not say which queues use PFC")
    return queues, Verdict(exempt="no class uses PFC")


def unchecked(subject: Subject, queues: pl.DataFrame, what: str) -> str:
    """What to say of these lossless queues, which lack `what`, and of switches that do not say which are lossless."""
    if queues.height:
        device, port, queue = queues.select("device", "port", "queue").row(0)
        return f"{plural(queues.height, 'lossless queue', 'lack')} {what}, such as {place_of(device, [port], queue)}"
    silent = subject.queues.filter(pl.col("pfc").is_null().all().over("device"))["device"]
    who = plural(silent.n_unique(), "switch", "do")
    return f"{who} not say which queues use PFC, such as {silent[0]}" if len(silent) else ""
