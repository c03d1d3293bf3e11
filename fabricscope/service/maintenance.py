"""Slow work beside the service's loop: N+1 headroom, and the store's maintenance."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import polars as pl

from fabricscope.analytics.capacity.watch import CapacityWatch
from fabricscope.analytics.lossless import record_lossless_queues
from fabricscope.background import give_way
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import StoreMaintenance

log = logging.getLogger(__name__)

_HEADROOM_EVERY_S, _TIDY_EVERY_S = 1, 60
_MAINTENANCE_NICENESS = 12


class Maintenance(threading.Thread):
    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(name="maintenance", daemon=True)
        room = threading.Semaphore()
        self._store_maintenance = StoreMaintenance(store, config.pipeline, room=room)
        record_lossless_queues(store, config.diagnosis.lossless_queues)
        self._watch = CapacityWatch(store, config.capacity, room=room)
        self._closing = threading.Event()
        self._failing: set[str] = set()
        self.outlook: dict[str, Any] = {}
        """The capacity fields of the service's status."""
        self.broken_links: pl.DataFrame | None = None
        """As the correlator last saw them, unless it is catching up."""

    def run(self) -> None:
        # Maintenance can take minutes, during which headroom is still checked.
        maintenance = threading.Thread(target=self._keep_up, name="maintenance", daemon=True)
        maintenance.start()
        while not self._closing.wait(_HEADROOM_EVERY_S):
            self._attempt("N+1 headroom", self._check_headroom)
        maintenance.join()

    def close(self) -> None:
        self._closing.set()
        self.join()
        self._watch.close()

    def _keep_up(self) -> None:
        give_way(_MAINTENANCE_NICENESS)
        while not self._closing.wait(_TIDY_EVERY_S):
            self._attempt("store maintenance", lambda: self._store_maintenance.round(self._closing))

    def _check_headroom(self) -> None:
        before, self.outlook = self.outlook.get("advisories", {}), self._outlook()
        for name in self.outlook["advisories"].keys() - before.keys():
            log.warning("%s", self.outlook["advisories"][name])

    def _outlook(self) -> dict[str, Any]:
        found = self._watch.check(self.broken_links)
        return {name: getattr(found, name) for name in ("n1_utilization", "n1_worst_failure", "advisories")}

    def _attempt(self, name: str, task: Callable[[], object]) -> None:
        try:
            task()
            self._failing.discard(name)
        except Exception as error:  # noqa: BLE001  a failed task must not stop the diagnosis
            if name not in self._failing:
                log.warning("%s failed, and will be tried again: %s", name, error)
            self._failing.add(name)
