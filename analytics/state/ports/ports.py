"""Takes the workers' digests of ports, and keeps what lies behind `Fabric`: the wiring, samples, links and devices."""

from collections.abc import Iterable, Set

import numpy as np
import polars as pl

from fabricscope.analytics.lossless import configured_lossless
from fabricscope.analytics.state.ports.devices import Devices, Summaries, without_jitter
from fabricscope.analytics.state.ports.fabric import Fabric
from fabricscope.analytics.state.ports.latest import ROW, Arrived, Latest
from fabricscope.analytics.state.ports.link_history import observe
from fabricscope.analytics.state.ports.links import Links
from fabricscope.analytics.state.ports.signals import Sources
from fabricscope.analytics.state.topology.port_names import PortName
from fabricscope.analytics.state.topology.wiring import Wiring
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.wire.digest_tables import DEVICE_SUMMARIES, LINK_STATES, PORT_SAMPLES, SEEN_PFC
from fabricscope.model.schema import Batch
from fabricscope.model.tables import DEVICES, LINKS, SWITCH_SETTINGS
from fabricscope.model.topology import Ints, Mask, Topology
from fabricscope.model.units import SECOND

OF_PORTS = (PORT_SAMPLES.name, LINK_STATES.name, DEVICE_SUMMARIES.name)


class PortState:
    def __init__(self, lossless_queues: tuple[int, ...]) -> None:
        self._lossless_queues, self._training = lossless_queues, list[int]()
        self._cabling, self._roles, self._settings = LINKS.empty(), DEVICES.empty(), SWITCH_SETTINGS.empty()
        self._wired_ns = BEFORE_ALL, AFTER_ALL
        """From and until when `wiring` holds."""
        self.wiring = Wiring(Topology.build(self._cabling), pl.Series(dtype=pl.String))
        self._latest, self._links, self.devices = Latest(), Links(), Devices()
        self._port: Ints = np.empty(0, np.int64)
        self._classes: Mask = np.empty((2, 0), np.bool_)
        """By entry of `_latest`: its port, and whether it is configured as lossless and as carrying training."""
        self._batch: Batch = {}
        self._ids: dict[str, Ints] = {}
        self._paused: Ints = np.empty(0, np.int64)
        self._interval_ns = 0

    @property
    def interval_ns(self) -> int:
        """The usual time between a device's polls; a second until that is known."""
        return self._interval_ns or SECOND

    def describe(self, static: Batch) -> None:
        links, roles, settings = (static.get(one.name, one.empty()) for one in (LINKS, DEVICES, SWITCH_SETTINGS))
        if not (_same(links, self._cabling) and _same(roles, self._roles)):
            self._wired_ns = AFTER_ALL, BEFORE_ALL
        if not _same(settings, self._settings):
            named = settings.filter(pl.col("traffic").str.to_lowercase() == "training")["queue"]
            self._classes, self._training = self._classes[:, :0], named.drop_nulls().unique().to_list()
        self._cabling, self._roles, self._settings = links, roles, settings

    def expect(self, batch: Batch, now_ns: int) -> None:
        """Before a batch is added, a part at a time. Its rows are in order of time."""
        self._batch, self._ids = {name: batch[name] for name in OF_PORTS if name in batch}, {}
        if (kept := self._latest.forget(now_ns)) is not None:
            self._port = self._port[kept[: len(self._port)]]
            self._classes = self._classes[:, kept[: self._classes.shape[1]]]
        if PORT_SAMPLES.name in batch:
            self._arrived: Arrived = self._latest.admit(batch[PORT_SAMPLES.name])
        if DEVICE_SUMMARIES.name in batch:
            self._summaries = Summaries(batch[DEVICE_SUMMARIES.name])
            intervals = self._summaries.intervals
            if not self._interval_ns and intervals.any():
                self._interval_ns = without_jitter(float(np.median(intervals[intervals > 0])))

    def add(self, table: str, part: slice, now_ns: int, diagnosed_ns: int) -> None:
        self.follow_cabling(now_ns)
        if table == PORT_SAMPLES.name:
            self._latest.add(self._arrived, part, diagnosed_ns + 1, self.interval_ns)
            return
        if table not in self._ids:
            admit = self.wiring.admit if table == LINK_STATES.name else self.wiring.admit_devices
            self._ids[table] = admit(self._batch[table])
            self._grow()
        if table == LINK_STATES.name:
            self._links.add(self._batch[table][part], self._ids[table][part], self.wiring)
        else:
            self.devices.add(self._summaries, part, self._ids[table][part], diagnosed_ns + 1)

    def fabric(self, now_ns: int, since_ns: int, signals: Set[str]) -> Fabric:
        self.follow_cabling(now_ns)
        latest = self._latest
        if len(self._port) < len(latest):
            self._port = np.append(self._port, self.wiring.admit(latest.keys[len(self._port) :]))
            self._grow()
        if (known := self._classes.shape[1]) < len(latest):
            self._classes = np.hstack(
                [self._classes, self._classify(latest.keys[known:].cast({"device": pl.String, "port": pl.String}))]
            )
        # Jitter must not move the grid of ticks.
        if (
            usual := self.devices.usual_interval_ns()
        ) and not self._interval_ns / 1.3 < usual < self._interval_ns * 1.3:
            self._interval_ns = without_jitter(usual)
        self._links.renew(self.wiring, self.devices, self.interval_ns)
        lossless, training = self._classes[0] | (latest.values[ROW[SEEN_PFC]] > 0), self._classes[1]
        kept = self.wiring, self.devices, self._links, latest
        fabric = Fabric(
            Sources(*kept, now_ns, self.interval_ns, self._paused, self._port, lossless, training), since_ns, signals
        )
        observe(fabric)
        return fabric

    def remember(self, fabric: Fabric, faulty: Iterable[Set[PortName]]) -> None:
        """After detection, so that a fault never becomes the normal."""
        self._paused = fabric.where(lambda of: of.paused > 0)
        ports = [self.wiring.names.known_ids(ports) for ports in faulty]
        self._latest.in_a_fault = self.wiring.mask(np.concatenate([self._paused[:0], *ports]))[self._port]

    def uncabled(self) -> list[PortName]:
        """Ports that report and are in no link."""
        return self.wiring.names.of(np.arange(self.wiring.topology.n_ports, len(self.wiring)))

    def broken_links(self) -> pl.DataFrame:
        """The `device` and `port` of each link that is down or slow, and the `gbps` that it runs at."""
        links, down = self._links, self._links.down_ports
        down = down[(down % 2 == 0) & self.wiring.cabled[down]]
        gbps = np.append(np.zeros(len(down)), links.reported_gbps[links.slow_ports])
        return self.wiring.names.frame(np.append(down, links.slow_ports)).with_columns(gbps=gbps)

    def _grow(self) -> None:
        self._links.grow(len(self.wiring))
        self.devices.grow(len(self.wiring.devices))

    def follow_cabling(self, now_ns: int) -> None:
        if self._wired_ns[0] <= now_ns < self._wired_ns[1]:
            return
        links, before, loose = self._cabling, self.wiring.names, self.wiring.topology.n_ports
        changes = pl.concat([links["valid_from_ns"], links["valid_to_ns"]]).drop_nulls().unique()
        past, coming = changes.filter(changes <= now_ns), changes.filter(changes > now_ns)
        self._wired_ns = max(past, default=BEFORE_ALL), min(coming, default=AFTER_ALL)
        del self.wiring  # so that the old and the new are not in memory together
        topology = Topology.build(links, self._roles, now_ns)
        # A device whose links are all in place cannot be retired.
        gone = links if topology.links.height < links.height else links.clear()
        self.wiring = wiring = Wiring(topology, pl.concat([gone["a_device"], gone["b_device"]]).unique())
        old = before.frame(np.arange(len(before.device)))
        wiring.admit(old.filter((np.arange(old.height) >= loose) | (self._links.said_ns > 0)))
        heard = np.flatnonzero(self.devices.heard_ns >= 0)
        devices = np.full(len(before.devices), -1)
        devices[heard] = wiring.admit_devices(pl.DataFrame({"device": before.devices}, {"device": pl.String})[heard])
        self.devices.move(devices, len(wiring.devices))
        self._links.rewire(wiring.names.find(old), wiring)
        self._port, self._paused, self._ids = self._port[:0], self._paused[:0], {}
        wiring.prepare()

    def _classify(self, queues: pl.DataFrame) -> Mask:
        """Training is in the class that `switch_settings` says, or else in the first lossless one."""
        queues = queues.with_columns(pl.col("queue").fill_null(-1))
        training = queues["queue"].is_in(self._training or self._lossless_queues[:1]).to_numpy()
        return np.stack([configured_lossless(queues, self._settings, self._lossless_queues), training])


def _same(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    return one is other or one.equals(other)
