"""Which queues are lossless: one rule for the detectors, the pages and SQL."""

from collections.abc import Sequence

import polars as pl
from pydantic import BaseModel

from fabricscope.ingest.store import Store
from fabricscope.model.topology import Mask

USUAL_LOSSLESS_QUEUES = (3, 4)
SEEN_PFC = "(pfc_rx_frames > 0 OR pfc_tx_frames > 0 OR pfc_rx_pause_ns > 0 OR pfc_tx_pause_ns > 0)"
"""In SQL over `queues`: the queue is lossless, however it is configured."""
_STATE = "lossless-queues"


class _Setting(BaseModel):
    queues: tuple[int, ...] = USUAL_LOSSLESS_QUEUES


def configured_lossless(queues: pl.DataFrame, switch_settings: pl.DataFrame, lossless_queues: Sequence[int]) -> Mask:
    """For each device, port and queue. The most specific row of `switch_settings` that says decides."""
    said, usual = (
        switch_settings.select("device", "port", "queue", "pfc").drop_nulls("pfc"),
        queues["queue"].is_in(lossless_queues),
    )
    # Usually the settings only confirm what is usual, and the joins are slow.
    if (said["pfc"] == said["queue"].is_in(lossless_queues).fill_null(True)).all():
        return usual.to_numpy()
    answers = []
    for keys in (["device", "port", "queue"], ["device", "queue"], ["device", "port"], ["device"]):
        wider = [pl.col(key).is_null() for key in ("port", "queue") if key not in keys]
        rows = said.filter(*wider, *(pl.col(key).is_not_null() for key in keys)).unique(keys, keep="last")
        if rows.is_empty():
            answers.append(rows["pfc"].clear(queues.height))
        else:
            answers.append(queues.join(rows.select(*keys, "pfc"), on=keys, how="left", maintain_order="left")["pfc"])
    # PFC that is on for a whole port or switch is on for its lossless classes, not for every queue.
    by_queue, by_port = answers[0].fill_null(answers[1]), answers[2].fill_null(answers[3])
    return by_queue.fill_null(usual & by_port.fill_null(True)).to_numpy()


def record_lossless_queues(store: Store, queues: tuple[int, ...]) -> None:
    """Leaves `diagnosis.lossless_queues` in the store, for readers that have no configuration file."""
    if queues != recorded_lossless_queues(store):
        store.save(_STATE, _Setting(queues=queues))


def recorded_lossless_queues(store: Store) -> tuple[int, ...]:
    return (store.load(_STATE, _Setting) or _Setting()).queues
