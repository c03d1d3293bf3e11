"""Follows Prometheus servers. Each has its own place in the store, so one that is down loses nothing."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import BaseModel

from fabricscope.ingest.collectors.polled import Polled
from fabricscope.ingest.readers.prometheus.assembly import assembler_of
from fabricscope.ingest.readers.prometheus.client import Server
from fabricscope.ingest.readers.prometheus.matrix import Matrix
from fabricscope.ingest.readers.prometheus.windows import Windows
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.readers.time_range import within
from fabricscope.ingest.store import Store
from fabricscope.model.errors import FabricscopeError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES
from fabricscope.model.units import MINUTE, SECOND

# Read after a start and not published, so that the same replica is chosen as before.
_CONTEXT_NS = 5 * MINUTE
_LONGEST_WAIT_NS = 30 * SECOND
_DISCOVER_EVERY_S = _REST_S = 60
_SPARE_SERIES = 50_000
_NOTHING = "It has no metric that fabricscope knows; run fabricscope inspect on it."


class Cursor(BaseModel):
    through_ns: int


class PrometheusPoll:
    def __init__(self, settings: ReaderSettings, store: Store) -> None:
        self._settings, self._store = settings.prometheus, store
        self.interval_ns = self._settings.poll_interval
        # The next poll is the retry.
        once = self._settings.model_copy(
            update={"retries": 0, "timeout": min(self._settings.timeout, _LONGEST_WAIT_NS)}
        )
        servers = [Server(url, once) for url in dict.fromkeys(self._settings.urls)]
        first = Cursor(through_ns=time.time_ns() - self._settings.warm_up)
        self._through_ns = {server: (store.load(_cursor(server), Cursor) or first).through_ns for server in servers}
        self._polled = Polled(settings, " and ".join(server.name for server in servers))
        self._windows, self._assembler = Windows(self._polled.reading), assembler_of(self._polled.reading.session)
        self._assembler.expects_replicas = len(servers) > 1
        self._newest_ns: dict[bytes, int] = {}
        """By a series' labels, whichever server it came from."""
        self._resumed: set[Server] = set()
        self._discover_s = dict.fromkeys(servers, 0.0)
        self._rest_s = dict.fromkeys(servers, 0.0)

    def new_rows(self) -> Iterator[Batch]:
        high_ns = time.time_ns() - self._settings.delay
        ready = [server for server, until_s in self._rest_s.items() if time.monotonic() >= until_s] or list(
            self._rest_s
        )
        # Servers at one place are read together, so that one fills the other's gaps. Any that is behind comes later.
        places = {server: self._through_ns[server] for server in ready}
        for through_ns in sorted(set(places.values()), reverse=True):
            yield from self._read([server for server in ready if places[server] == through_ns], high_ns)
        oldest_ns = high_ns - self._settings.overlap - _CONTEXT_NS
        self._newest_ns = {labels: ts_ns for labels, ts_ns in self._newest_ns.items() if ts_ns > oldest_ns}
        if len(self._assembler.catalog) > 4 * len(self._newest_ns) + _SPARE_SERIES:
            self._assembler.forget_series()

    def _read(self, servers: Sequence[Server], high_ns: int) -> Iterator[Batch]:
        from_ns = self._through_ns[servers[0]] - self._settings.overlap
        low_ns = from_ns if self._resumed.issuperset(servers) else from_ns - _CONTEXT_NS
        try:
            for server in servers:
                self._discover(server, low_ns, high_ns)
            for end_ns, matrices in self._windows.read(servers, low_ns, high_ns):
                self._assembler.add(self._unseen(matrices), self._polled.reading)
                rows = self._polled.take()
                timed = {name: rows.pop(name) for name, table in TABLES.items() if table.time and name in rows}
                yield rows | within(timed, from_ns + 1, None)
                self._reached(servers, end_ns)
        except FabricscopeError as error:
            if len(servers) == 1:
                self._polled.failed(servers[0].name, error)
                self._rest_s[servers[0]] = time.monotonic() + _REST_S
            for server in servers if len(servers) > 1 else ():
                yield from self._read([server], high_ns)
        else:
            self._resumed.update(servers)

    def _discover(self, server: Server, low_ns: int, high_ns: int) -> None:
        if time.monotonic() >= self._discover_s[server] and low_ns < high_ns:
            self._windows.discover(server, low_ns, high_ns)
            if self._windows.metrics[server]:
                # Sooner than the overlap is over, or a new metric's first samples would be missed.
                self._discover_s[server] = time.monotonic() + min(
                    _DISCOVER_EVERY_S, self._settings.overlap / SECOND / 2
                )
            else:
                self._polled.reading.note(_NOTHING)

    def _unseen(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        newest = self._newest_ns
        floors = (np.array([newest.get(labels, 0) for labels in each.labels], np.int64) for each in matrices)
        unseen = [each.where(each.ts_ns > floor[each.series]) for each, floor in zip(matrices, floors, strict=True)]
        for matrix in unseen:
            present, _, last = matrix.spans()
            for series, ts_ns in zip(present.tolist(), matrix.ts_ns[last].tolist(), strict=True):
                newest[matrix.labels[series]] = max(ts_ns, newest.get(matrix.labels[series], 0))
        return unseen

    def _reached(self, servers: Sequence[Server], end_ns: int) -> None:
        for server in servers:
            self._polled.answered(server.name)
            self._rest_s[server] = 0
            if end_ns > self._through_ns[server]:
                self._through_ns[server] = end_ns
                self._store.save(_cursor(server), Cursor(through_ns=end_ns))


def _cursor(server: Server) -> str:
    return f"prometheus-{server.name}"
