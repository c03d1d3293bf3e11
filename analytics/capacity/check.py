"""One check of N+1 headroom and ECN drift.

Run as a module with a store and a file, it waits for its input to end, reads a `Request` from the file and prints the
`Answer`.
"""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import polars as pl

from fabricscope.analytics.capacity.outlook import Answer, LinkNews, Outlook, Request
from fabricscope.analytics.capacity.ranking import Ranking
from fabricscope.analytics.capacity.settings import CapacitySettings
from fabricscope.analytics.capacity.study import Study
from fabricscope.analytics.capacity.workload.burstiness import TUNING_STATE, Tuning, drift, measure_burstiness
from fabricscope.analytics.capacity.workload.counters import Window
from fabricscope.analytics.capacity.workload.steadiness import FEWEST_POLLS
from fabricscope.analytics.capacity.workload.telemetry import time_window
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.polls import usual_poll_ns
from fabricscope.model.errors import InputError
from fabricscope.model.tables import DEVICES, LINKS, PORTS, QUEUES
from fabricscope.model.topology import Topology
from fabricscope.model.units import SECOND

N1_HEADROOM, N1_UNKNOWN, ECN_DRIFT = "n1_headroom", "n1_unknown", "ecn_drift"
# An advisory stands until its measure is this far back inside the limit, so that noise does not make it flap.
_CLEARS_AT = 0.95
# A window that is cut to two polls finds as many steady ones within this many of its lengths.
_LOOK_BACK = 5


def check(store: Store, settings: CapacitySettings, before: Outlook, news: Sequence[LinkNews] = ()) -> Answer:
    advisories: dict[str, str | None] = {}
    utilization, worst, problems = None, None, []
    try:
        tuning = store.load(TUNING_STATE, Tuning)
    except InputError as error:
        tuning, problems = None, [f"ECN drift is unknown: {error}"]
    try:
        window, topology = affordable_window(store, settings), _topology(store)
        if tuning and (bursts := measure_burstiness(store, topology, *window)):
            factor = settings.drift_factor * (_CLEARS_AT if ECN_DRIFT in before.advisories else 1)
            advisories[ECN_DRIFT] = drift(tuning, bursts, factor)
        ranking = _study(store, topology, window, settings, news).rank(limit := settings.max_utilization)
        utilization, worst = ranking.bounds.figure(limit), ranking.worst_failure
        advisories[N1_HEADROOM] = _headroom(ranking, utilization, limit, N1_HEADROOM in before.advisories)
        if utilization is None:
            advisories[N1_UNKNOWN] = (
                f"N+1 headroom is unknown: after one failure a link would be at {ranking.bounds.explained}"
            )
    except InputError as error:
        problems.append(f"N+1 headroom is unknown: {error}")
    outlook = Outlook(utilization, worst, {name: text for name, text in advisories.items() if text})
    return Answer(outlook=outlook, problems=problems)


def _topology(store: Store) -> Topology:
    return _built(store, store.version(LINKS.name), store.version(DEVICES.name))


@lru_cache(1)
def _built(store: Store, *_versions: int | None) -> Topology:
    return store.topology()


def _study(
    store: Store, topology: Topology, window: Window, settings: CapacitySettings, news: Sequence[LinkNews]
) -> Study:
    """Without the ranks on the fabric, as headroom does not ask which jobs a failure stops."""
    start, end = window
    earliest, _ = time_window(store, None, end, min(settings.window, _LOOK_BACK * (end - start)))
    return Study.estimated(store, topology, (earliest, end), end - start, settings.routing, news)[0]


def affordable_window(store: Store, settings: CapacitySettings) -> Window:
    """As much of `window` as holds about `max_rows`, going by the files' statistics."""
    start, end = time_window(store, None, None, settings.window)
    first, last = pl.col("min.ts_ns"), pl.col("max.ts_ns")
    inside = (pl.min_horizontal(last, end) - pl.max_horizontal(first, start) + 1) / (last - first + 1)
    folders = [store.tables[table.name] for table in (PORTS, QUEUES)]
    rows = sum(one.listing().near(start, end).select((pl.col("num_records") * inside).sum()).item() for one in folders)
    if rows <= settings.max_rows:
        return start, end
    poll_ns = max(usual_poll_ns(one, start, end) for one in folders)
    return max(start, end - int(max((end - start) * settings.max_rows / rows, FEWEST_POLLS * poll_ns))), end


def _headroom(ranking: Ranking, utilization: float | None, limit: float, standing: bool) -> str | None:
    if ranking.severing_failure or ranking.now.severed_gbps:
        return ranking.verdict
    # Whole percents, as a link that is exactly full measures a little above or below.
    if utilization is None or round(utilization, 2) <= limit * (_CLEARS_AT if standing else 1):
        return None
    return (
        f"N+1 headroom is {'gone' if utilization > limit else 'barely back'}: after losing "
        f"{ranking.worst_failure} a link would be at {ranking.bounds.span}, and the limit is {limit:.0%}. "
        "`fabricscope whatif` ranks every failure."
    )


def main(location: str, question: str) -> None:
    os.nice(10)
    gc.freeze()  # so that the libraries' objects are not walked again and again
    store = Store.open(location)
    with suppress(InputError):
        _topology(store)
    sys.stdin.read()
    request = Request.model_validate_json(Path(question).read_bytes())
    # Without a handler the signal ends the process, even inside a compiled loop.
    signal.setitimer(signal.ITIMER_PROF, request.settings.max_cpu / SECOND)
    print(check(store, request.settings, request.before, request.news).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
