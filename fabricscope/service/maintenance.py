"""Slow work beside the service's loop: N+1 headroom, and the store's maintenance."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from fabricscope.analytics.capacity.watch import CapacityWatch
from fabricscope.analytics.lossless import record_lossless_queues
from fabricscope.background import give_way
from fabricscope.config import Config
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import StoreMaintenance
from fabricscope.model.units import HOUR

log = logging.getLogger(__name__)

_LOOK_EVERY_S, _TIDY_EVERY_S = 1, 60
# A store that is not packed is only larger. One that outgrows its retention fills the disk.
_RETAINING_NICENESS, _PACKING_NICENESS = 5, 12


class Maintenance(threading.Thread):
    def __init__(self, store: Store, config: Config) -> None:
        super().__init__(name="maintenance", daemon=True)
        room = threading.Semaphore()
        self._retain = StoreMaintenance(store, config.pipeline, room=room).retain
        self._pack = StoreMaintenance(store, config.pipeline, room=room).pack
        record_lossless_queues(store, config.diagnosis.lossless_queues)
        self._watch = CapacityWatch(store, config.capacity, room=room)
        self._closing = threading.Event()
        self._failing: set[str] = set()
        self.outlook: dict[str, Any] = {}
        """The capacity fields of the service's status."""
        self.broken_links: pl.DataFrame | None = None
        """As the correlator last saw them, unless it is catching up."""
        self.diagnosed_ns = 0

    def run(self) -> None:
        # Each can take minutes, during which the others go on.
        tasks = (
            ("retention", self._retain, _RETAINING_NICENESS, 0),
            ("compaction", self._pack, _PACKING_NICENESS, _TIDY_EVERY_S),
        )
        threads = [threading.Thread(target=self._keep_up, args=one, name=one[0], daemon=True) for one in tasks]
        for thread in threads:
            thread.start()
        while not self._closing.wait(_LOOK_EVERY_S):
            self._attempt("N+1 headroom", self._check_headroom)
        for thread in threads:
            thread.join()

    def close(self) -> None:
        self._closing.set()
        self.join()
        self._watch.close()

    def _keep_up(self, name: str, work: Callable[[threading.Event], None], niceness: int, can_wait_s: int) -> None:
        """After a minute's rest, or as soon as an hour of a backlog has gone by.

        It waits `can_wait_s` more for an urgent N+1 check, which on a large fabric gets only the cores that are left.
        """
        give_way(niceness)
        ended_s, through_ns = time.monotonic(), 0
        while not self._closing.wait(_LOOK_EVERY_S):
            through_ns = through_ns or self.diagnosed_ns
            rest_s = _TIDY_EVERY_S + can_wait_s * self._watch.urgent
            if time.monotonic() - ended_s >= rest_s or self.diagnosed_ns - through_ns >= HOUR:
                through_ns = self.diagnosed_ns
                self._attempt(f"the store's {name}", partial(work, self._closing))
                ended_s = time.monotonic()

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
