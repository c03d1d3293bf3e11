"""Asks Prometheus and Slurm for what is new, and publishes it to the log.

Delivery is at least once: a source saves its place once the log has its rows, and the pipeline merges repeats.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Protocol

import polars as pl

from fabricscope.ingest.collectors.prometheus_poll import PrometheusPoll
from fabricscope.ingest.collectors.slurm_poll import SlurmPoll
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.recabling import published_links
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.model.errors import FabricscopeError, UnavailableError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS, TABLES
from fabricscope.model.units import SECOND

_NAP_S, _RETRY_S, _CLOSING_S = 0.1, 2.0, 5.0

log = logging.getLogger(__name__)


class Poll(Protocol):
    interval_ns: int

    def new_rows(self) -> Iterator[Batch]:
        """It takes each batch for published when it is asked for the next."""


def pollers(transport: Transport, kafka: KafkaSettings, readers: ReaderSettings, store: Store) -> list["Poller"]:
    wanted = ((PrometheusPoll, readers.prometheus.urls), (SlurmPoll, readers.slurm.source))
    return [Poller(partial(kind, readers, store), transport, kafka, readers, store) for kind, given in wanted if given]


class Poller:
    """Of the services of one store, only one should have its pollers `active`."""

    def __init__(
        self,
        make: Callable[[], Poll],
        transport: Transport,
        kafka: KafkaSettings,
        readers: ReaderSettings,
        store: Store,
    ) -> None:
        make()  # Wrong settings should stop the start.
        self._make, self._transport, self._kafka, self._store = make, transport, kafka, store
        self._names, self._links = Names(readers.aliases), LINKS.empty()
        self._versions: object = None
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="poller", daemon=True)
        self._found_rows = True
        self.active = False

    @property
    def idle(self) -> bool:
        """Its last poll found nothing new."""
        return not (self.active and self._found_rows)

    def start(self) -> None:
        self._thread.start()

    def check(self) -> None:
        """Raises what stopped it, if anything has. It rides out a server or a broker that is down."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """A poll that is under way is given up, and made again at the next start."""
        self._stop.set()
        self._thread.join(_CLOSING_S)

    def _run(self) -> None:
        while not self._stop.wait(_NAP_S):
            try:
                if self.active:
                    self._serve(self._make())
            except UnavailableError as error:
                log.warning("polling is waiting: %s", error)
                self._stop.wait(_RETRY_S)
            except Exception as error:
                log.error("polling stopped: %s", error, exc_info=not isinstance(error, FabricscopeError))
                self._failure = error
                return

    def _serve(self, poll: Poll) -> None:
        with closing(Publisher(self._transport, self._kafka)) as publisher:
            # The store may not have them yet, and a device whose name changed later would seem to fall silent.
            self._links, self._versions = published_links(self._transport, Topics(self._kafka)), None
            while self.active and not self._stop.is_set():
                due_s, found = time.monotonic() + poll.interval_ns / SECOND, False
                for batch in poll.new_rows():
                    if self._stop.is_set() or not self.active:
                        return
                    self._found_rows = found = found or not batch.keys().isdisjoint(TABLES)
                    publisher.publish(self._named(batch))
                    publisher.flush()
                self._found_rows = found
                self._stop.wait(max(0, due_s - time.monotonic()))

    def _named(self, batch: Batch) -> Batch:
        if LINKS.name in batch:
            self._links, self._versions = LINKS.merge_duplicates(pl.concat([self._links, batch[LINKS.name]])), None
        if (versions := [self._store.version(table.name) for table in (LINKS, DEVICES)]) != self._versions:
            self._versions = versions
            self._names.know(pl.concat([self._store.read(LINKS.name), self._links]), self._store.read(DEVICES.name))
        return self._names.apply(batch)
