"""Before anything is stored: refuses an input that contradicts the store about a device."""

import polars as pl

from fabricscope.ingest.event_time.times import AHEAD
from fabricscope.ingest.readers import Inputs
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.delta.table import among, field
from fabricscope.ingest.validation.conflicts import COUNTED, SOURCE, CounterCheck, cabling_conflict
from fabricscope.model.errors import InputError
from fabricscope.model.tables import LINKS, TABLES
from fabricscope.model.units import MINUTE

_NAMES = ["the store", "the input"]
_POLLS_AROUND, _LONGEST_POLL_NS = 3, 2 * MINUTE


def check_against_store(inputs: Inputs, store: Store) -> list[str]:
    """Returns notes. The input's samples are read only if the store has counters."""
    links = store.read(LINKS.name), inputs.static.get(LINKS.name, LINKS.empty())
    if links[1].height and (conflict := cabling_conflict(dict(zip(_NAMES, links, strict=True)))):
        raise InputError(
            f"{conflict}, so nothing was stored. Give another fabric a store of its own. "
            "If the cable was moved, list the old link too, with its valid_to_ns"
        )
    check = CounterCheck("Nothing was stored; give each capture a store of its own")
    filled = {name for name in COUNTED if store.time_range(name)}
    for batch in inputs.batches() if filled else ():
        for name in sorted(filled & batch.keys()):
            # A wrong clock can give two samples one time.
            rows = batch[name].filter(pl.col(AHEAD).is_null()) if AHEAD in batch[name].columns else batch[name]
            if rows.height and (stored := _stored_around(store, name, rows)).height:
                sides = (one.with_columns(pl.lit(number).alias(SOURCE)) for number, one in enumerate((stored, rows)))
                check.between(TABLES[name], next(sides), next(sides), _NAMES)
    return check.notes


def _stored_around(store: Store, name: str, rows: pl.DataFrame) -> pl.DataFrame:
    first_ns, last_ns = rows.select(first=pl.min("ts_ns"), last=pl.max("ts_ns")).row(0)
    if (files := store.tables[name].listing().near(first_ns, last_ns)).is_empty():
        return TABLES[name].empty()
    poll_ns = max(files.get_column("max.interval_ns", default=pl.Series()).drop_nulls(), default=_LONGEST_POLL_NS)
    margin_ns, time = _POLLS_AROUND * min(poll_ns, _LONGEST_POLL_NS), field("ts_ns")
    where = (time >= first_ns - margin_ns) & (time <= last_ns + margin_ns) & among(rows["device"])
    return store.read(name, where, TABLES[name].schema.names())
