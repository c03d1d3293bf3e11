"""`--from` and `--to`."""

import polars as pl

from fabricscope.ingest.event_time.times import AFTER_ALL, AHEAD
from fabricscope.ingest.readers import scalars
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.model.errors import InputError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES


def period_of(settings: ReaderSettings) -> tuple[int | None, int | None]:
    def instant(flag: str, text: str | None) -> int | None:
        try:
            return None if text is None else scalars.timestamp(text)
        except ValueError:
            raise InputError(f"{flag} {text!r} is not a time: write 2026-01-31T22:00:00Z, or an epoch") from None

    low, high = instant("--from", settings.from_time), instant("--to", settings.to_time)
    if low is not None and high is not None and low > high:
        raise InputError(f"--from {settings.from_time} is after --to {settings.to_time}")
    return low, high


def within(batch: Batch, low_ns: int | None, high_ns: int | None) -> Batch:
    """A collective belongs to the time at which it started, as in SQL."""
    if low_ns is None and high_ns is None:
        return batch
    kept = dict(batch)
    for name in batch.keys() & TABLES.keys():
        ahead_ns = pl.col(AHEAD).fill_null(0) if AHEAD in batch[name].columns else 0
        kept[name] = batch[name].filter(
            (pl.col(str(TABLES[name].time)) - ahead_ns).is_between(low_ns or 0, high_ns or AFTER_ALL)
        )
    return {name: frame for name, frame in kept.items() if frame.height}
