"""Gives stored rows the names that they would have taken from a topology, had it come with them."""

import polars as pl

from fabricscope.batch.recordings import Recording
from fabricscope.batch.replay import stored_rows
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.settings import Aliases
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import Analysed, analyses, record_analysis
from fabricscope.ingest.store.delta.table import Change, WriterState
from fabricscope.ingest.store.late_rows import merge_late_rows
from fabricscope.model.schema import Table
from fabricscope.model.tables import COLLECTIVES, PLACEMENT, TABLES
from fabricscope.model.topology import Topology
from fabricscope.model.units import MINUTE


def match_stored_names(store: Store, links: pl.DataFrame, but: Analysed) -> None:
    """`links` have just been added. Every step is safe to repeat."""
    if not (earlier := [one for one in analyses(store) if one.from_text and one.id != but.id]):
        return
    names, topology = Names(Aliases()), store.topology()
    names.know(topology.links)
    cabled = {*links["a_device"], *links["b_device"]}
    for one in earlier:
        matched = {name: names.device(name) for name in one.devices | one.hosts | one.probers | one.loggers}
        if cabled.isdisjoint(matched.values()):
            continue
        for table in (table for table in TABLES.values() if table.time):
            for rows in stored_rows(store, Recording([one], set()), table):
                own = rows.filter(pl.col(str(table.partition_key)).is_in(list(one.senders)))
                _rename(store, table, own, names, topology)
        _rename(
            store, PLACEMENT, store.read(PLACEMENT.name).filter(pl.col("job").is_in(list(one.jobs))), names, topology
        )
        one.devices, one.hosts, one.probers, one.loggers = (
            {matched[n] for n in old} for old in (one.devices, one.hosts, one.probers, one.loggers)
        )
        one.clocks = [clock.model_copy(update={"device": names.device(clock.device)}) for clock in one.clocks]
        record_analysis(store, one)


def _rename(store: Store, table: Table, rows: pl.DataFrame, names: Names, topology: Topology) -> None:
    renamed, folder = names.apply({table.name: rows})[table.name], store.tables[table.name]
    texts = [name for name, dtype in table.schema.items() if dtype == pl.String]
    changed = pl.DataFrame([rows[name].ne_missing(renamed[name]) for name in texts]).max_horizontal()
    if not changed.any():
        return
    if table is PLACEMENT:
        store.upsert(table.name, renamed.filter(changed))
        return
    merge_late_rows(folder, table, renamed.filter(changed), topology, MINUTE, WriterState())
    if table is not COLLECTIVES:  # whose host is no part of its key
        folder.commit(lambda _: Change(table.empty(), supersedes=rows.filter(changed).select(table.keys)))
