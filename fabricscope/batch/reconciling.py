"""After an input's rows are stored: gives each recording that it adds to the rates and incidents of the whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import polars as pl

from fabricscope.batch import replay
from fabricscope.batch.engines.base import Verdict
from fabricscope.batch.recordings import Recording, Recordings
from fabricscope.batch.renaming import match_stored_names
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.analyses import Analysed, analyses, record_analysis
from fabricscope.ingest.store.incident_log import Entry, cut_off, is_served, revise_incidents
from fabricscope.ingest.store.incident_notes import copy_notes
from fabricscope.model.incident import Incident
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS, PLACEMENT, SWITCH_SETTINGS
from fabricscope.model.topology import Topology
from fabricscope.recorder import STATIC

_NAMING = ("a_device", "b_device", "device", "host")


@dataclass(frozen=True)
class Rediagnosis:
    recording: Recording
    verdict: Verdict


def reconcile(
    store: Store, config: Config, own: Analysed, verdict: Verdict, news: Batch, stale_rates: bool
) -> list[Rediagnosis]:
    """Returns what had to be diagnosed again.

    `verdict` is of the input alone, and `news` its rows without a time. It has `stale_rates` if a clock was found to be
    wrong only after its rows had been stored.
    """
    if own.senders:
        record_analysis(store, own)
    if (links := news.get(LINKS.name, LINKS.empty())).height:
        match_stored_names(store, links, but=own)
    done: set[frozenset[str]] = set()
    again: list[Rediagnosis] = []
    # Another `analyze` may add to a recording meanwhile. Whichever writes its incidents last sees that here.
    while due := [one for one in _touched(store, own, news) if one.ids not in done]:
        recording, found, expired_ns = due[0], verdict, 0
        if recording.ids != {own.id} or stale_rates:
            cabling = store.read(LINKS.name), store.read(DEVICES.name)
            replay.rework_rates(store, recording, Topology.build(*cabling))
        if recording.ids != {own.id}:
            expired_ns = replay.expired_until(store, recording)
            found = replay.diagnose(store, recording, _static(store), config)
            again = [one for one in again if not one.recording.ids & recording.ids] + [Rediagnosis(recording, found)]
        revise = partial(_revised, store, recording, found.incidents, is_served(store), expired_ns)
        revise_incidents(store, recording.members[0].id, revise)
        done.add(recording.ids)
    return again


def _static(store: Store) -> Batch:
    return {name: store.read(name) for name in STATIC}


def _touched(store: Store, own: Analysed, news: Batch) -> Iterator[Recording]:
    known = analyses(store)
    if all(one.id == own.id for one in known):
        yield from (Recording([one], set()) for one in known)
        return
    recordings = Recordings(store, known, _static(store))
    if own.senders:
        yield recordings.around(own)
    # A capture's placement is of its own time, even if it does not say so.
    tables = (LINKS, DEVICES, SWITCH_SETTINGS, *(() if own.senders else (PLACEMENT,)))
    columns: list[pl.Series] = [column for table in tables for column in news.get(table.name, ())]
    devices = {name for column in columns if column.name in _NAMING for name in column.unique().drop_nulls()}
    yield from recordings.described_by(devices, {job for column in columns if column.name == "job" for job in column})


def _revised(
    store: Store, recording: Recording, found: list[Incident], served: bool, expired_ns: int, known: list[Entry]
) -> tuple[list[Incident], set[str]]:
    """The incidents to record, and the ids to withdraw. A service's own are never touched, nor told a second time."""
    ids, spans = recording.ids, recording.spans
    unowned = [entry.incident for entry in known if entry.analysis is None]
    ours = [entry.incident for entry in known if entry.analysis in ids]
    if served:
        found = [one for one in found if not any(is_same_fault(one, other) for other in unowned)]
    else:
        ours += [one for one in unowned if any(one.start_ns <= b and one.last_seen_ns >= a for a, b in spans)]
    # What began among rows that have expired cannot be found again as it was, only followed on.
    for old in [one for one in ours if one.start_ns < expired_ns]:
        twins = sorted((one for one in found if is_same_fault(one, old)), key=lambda one: one.start_ns)[:1]
        began = {"id": old.id, "start_ns": old.start_ns, "detected_ns": old.detected_ns}
        later = [one.model_copy(update=began) for one in twins if one.last_seen_ns > old.last_seen_ns]
        found = [one for one in found if one not in twins] + (later or [old if twins else cut_off(old)])
    withdrawn = {one.id for one in ours} - {one.id for one in found}
    copy_notes(store, {old.id: new.id for old in ours if old.id in withdrawn and (new := _successor(old, found))})
    return [cut_off(one) if served else one for one in found], withdrawn


def _successor(old: Incident, found: list[Incident]) -> Incident | None:
    """More data may show that it began earlier, which changes its id, or that another fault stopped its job."""
    same = (one for one in found if is_same_fault(one, old))
    causes = (one for one in found if _overlap(one, old) and any(hit.job == old.root.job for hit in one.jobs))
    return next(chain(same, causes), None)


def _overlap(one: Incident, other: Incident) -> bool:
    return max(one.start_ns, other.start_ns) <= min(one.end_ns or AFTER_ALL, other.end_ns or AFTER_ALL)


def is_same_fault(one: Incident, other: Incident) -> bool:
    return one.id == other.id or (
        _overlap(one, other) and (one.key == other.key or (one.kind, one.root) == (other.kind, other.root))
    )
