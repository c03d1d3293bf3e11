"""Continuous validation for the running service: N+1 headroom, and drift since ECN was tuned."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from analytics.capacity.burstiness import TUNING_STATE, Tuning, drift, measure_burstiness
from analytics.capacity.paths import Routing
from analytics.capacity.ranking import Ranking
from analytics.capacity.study import Study
from analytics.capacity.telemetry import DEFAULT_WINDOW_NS, time_window
from fabricmodel.errors import InputError
from fabricmodel.settings import Duration, Settings
from fabricmodel.tables import DEVICES, LINKS, PORTS, QUEUES
from fabricmodel.units import SECOND
from ingest.store import Store

log = logging.getLogger(__name__)

N1_HEADROOM, ECN_DRIFT = "n1_headroom", "ecn_drift"
# An advisory stands until its measure is this far back inside the limit, so that noise does not make it flap.
_CLEARS_AT = 0.95
# The watch rests this many times as long as it worked, so that a large fabric does not starve the pipeline.
_REST = 9
# The first result may have had to compile, which says nothing about how long the next will take.
_COMPILING_S = 60


class CapacitySettings(Settings):
    enabled: bool = True
    """Whether the service works out N+1 headroom and ECN drift."""
    interval: Duration = 5 * SECOND
    """Least time between two checks. A large fabric is checked less often, to use at most a tenth of a core."""
    window: Annotated[Duration, Field(gt=0)] = DEFAULT_WINDOW_NS
    """How much recent telemetry demand and burstiness are taken from."""
    max_utilization: Annotated[float, Field(gt=0)] = 1.0
    """Headroom is gone when one failure would take a link between switches above this."""
    routing: Routing = Routing()
    """How the fabric spreads traffic."""
    drift_factor: Annotated[float, Field(ge=1.1)] = 2.0
    """Advise tuning again when bursts build queues this many times deeper or shallower than at the last tuning."""


@dataclass(frozen=True)
class Outlook:
    n1_utilization: float | None = None
    n1_worst_failure: str | None = None
    advisories: dict[str, str] = field(default_factory=dict)


class CapacityWatch:
    def __init__(self, store: Store, settings: CapacitySettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._settings, self._clock = store, settings, clock
        self._outlook = Outlook()
        self._due = clock()
        self._versions: list[int | None] = []
        self._problem = ""

    def check(self) -> Outlook:
        """Cheap to call often: it works only when it is due and the store has changed. Unknown stays None."""
        started = self._clock()
        if not self._settings.enabled or started < self._due:
            return self._outlook
        versions = [self._store.version(table.name) for table in (LINKS, DEVICES, PORTS, QUEUES)]
        if versions != self._versions:
            # If the work fails for some other reason, the last figure must not stand as if it were fresh.
            before, self._outlook = self._outlook, Outlook()
            self._outlook, self._versions = self._look(before), versions
            rest = _REST * (self._clock() - started - (_COMPILING_S if before.n1_utilization is None else 0))
            self._due = self._clock() + max(self._settings.interval / SECOND, rest)
        return self._outlook

    def _look(self, before: Outlook) -> Outlook:
        advisories: dict[str, str | None] = {}
        utilization, worst = None, None
        try:
            window = time_window(self._store, None, None, self._settings.window)
            topology = self._store.topology()
            if (tuning := self._tuning()) and (bursts := measure_burstiness(self._store, topology, *window)):
                factor = self._settings.drift_factor * (_CLEARS_AT if ECN_DRIFT in before.advisories else 1)
                advisories[ECN_DRIFT] = drift(tuning, bursts, factor)
            ranking = Study.from_store(self._store, *window, self._settings.routing, topology).rank()
            utilization, worst = ranking.n1_utilization, ranking.worst_failure
            advisories[N1_HEADROOM] = self._headroom(ranking, N1_HEADROOM in before.advisories)
        except InputError as error:
            if str(error) != self._problem:
                log.info("N+1 headroom is unknown: %s", error)
            self._problem = str(error)
        return Outlook(utilization, worst, {name: text for name, text in advisories.items() if text})

    def _tuning(self) -> Tuning | None:
        try:
            return self._store.load(TUNING_STATE, Tuning)
        except InputError as error:
            log.warning("ECN drift is unknown: %s", error)
            return None

    def _headroom(self, ranking: Ranking, standing: bool) -> str | None:
        limit = self._settings.max_utilization
        if ranking.severing_failure or ranking.now.severed_gbps:
            return ranking.verdict
        # Whole percents, as a link that is exactly full measures a little above or below.
        if round(ranking.n1_utilization, 2) <= limit * (_CLEARS_AT if standing else 1):
            return None
        return (
            f"N+1 headroom is {'gone' if ranking.n1_utilization > limit else 'barely back'}: after losing "
            f"{ranking.worst_failure} a link would be at {ranking.n1_utilization:.0%}, and the limit is {limit:.0%}. "
            "`fabricscope whatif` ranks every failure."
        )
