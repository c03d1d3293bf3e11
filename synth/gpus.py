"""The GPU of each host that runs a job, as its exporter and its kernel's log report it."""

from typing import Any

import numpy as np
import polars as pl

from fabricscope.model.schema import Batch
from fabricscope.model.tables import EVENTS, GPUS
from fabricscope.model.topology import Floats, Ints, Mask
from fabricscope.model.units import SECOND
from fabricscope.synth.wear.part import WornPart
from fabricscope.synth.workload.training import Training
from fabricscope.synth.world import World

FIRST_BUS, BUSES_APART = 0x1B, 0x10
BOOST_MHZ, IDLE_MHZ = 1980, 345
IDLE, POWER_CAP, THERMAL = 0x1, 0x4, 0x20


def _bus(index: Any) -> Any:
    return (FIRST_BUS + BUSES_APART * index) % 256


class Gpus:
    """Arrays are by device."""

    def __init__(self, world: World, jobs: list[Training]) -> None:
        self._world, self._jobs, self._rng = world, jobs, world.rng("gpus")
        self._hosts = np.unique(np.concatenate([np.empty(0, np.int64), *(job.hosts for job in jobs)]))
        self._hosts = world.hardware.hosts if world.spec.cluster else self._hosts
        self._interval_ns = world.spec.telemetry.gpu_interval or max(world.spec.sample_interval, SECOND)
        self._due_ns = 0
        self._samples: list[dict[str, Any]] = []
        self._events: list[dict[str, Any]] = []
        n_devices = world.topology.n_devices
        self.throttled_by: Floats = np.ones(n_devices)
        self._index: Ints = np.zeros(n_devices, np.int64)
        """Of each GPU within its node, in a cluster."""
        if world.spec.cluster:
            within = pl.int_range(pl.len()).over(pl.coalesce("node", "device"))
            self._index = world.topology.devices.select(within).to_series().to_numpy()
        self.off: Mask = np.zeros(n_devices, np.bool_)
        self.last_xid: Ints = np.zeros(n_devices, np.int64)
        self.uncorrected: Ints = np.zeros(n_devices, np.int64)
        repaired = world.rng("worn gpus").permutation(self._hosts)[: world.spec.wear.old_xids]
        self.last_xid[repaired], self.uncorrected[repaired] = 48, 1
        self.worn = [WornPart("old_xid", world.topology.names[host]) for host in repaired]

    def log_xid(self, host: int, code: int) -> None:
        self.last_xid[host], name = code, self._world.topology.names[host]
        pci = f"0000:{_bus(self._index[host]):02x}:00"
        line = {
            "source": "kernel",
            "kind": "xid",
            "code": code,
            "pci": pci,
            "message": f"NVRM: Xid (PCI:{pci}): {code}",
        }
        self._events.append({"ts_ns": self._world.now_ns, "device": name, **line})

    def sample(self) -> None:
        """Polls them, if that is due."""
        now_ns, hosts = self._world.now_ns, self._hosts
        if now_ns < self._due_ns or not len(hosts):
            return
        self._due_ns = now_ns - now_ns % self._interval_ns + self._interval_ns
        # A rank that waits in a collective spins, and so looks as busy as one that computes.
        busy = np.isin(hosts, np.concatenate([hosts[:0], *(job.hosts for job in self._jobs if job.running)]))
        hot, working_mhz = self.throttled_by[hosts] > 1, BOOST_MHZ * self._rng.uniform(0.94, 1, len(hosts))
        self._samples.append(
            {
                "ts_ns": np.full(len(hosts), now_ns),
                "on": ~self.off[hosts],
                "utilization": busy.astype(np.float64),
                "temperature_c": np.where(hot, 88, np.where(busy, 66, 34)) + self._rng.integers(4, size=len(hosts)),
                "clock_mhz": np.where(busy, working_mhz / self.throttled_by[hosts], IDLE_MHZ).round(),
                "clock_reasons": np.where(hot, THERMAL, np.where(busy, POWER_CAP, IDLE)),
                "ecc_uncorrected": self.uncorrected[hosts],
                "last_xid": self.last_xid[hosts],
            }
        )

    def take_rows(self, epoch_ns: int) -> Batch:
        """Those since the last call."""
        (samples, self._samples), (events, self._events) = (self._samples, []), (self._events, [])
        batch = {EVENTS.name: EVENTS.complete(pl.DataFrame(events))} if events else {}
        if samples:
            names = self._world.topology.devices["device"].gather(np.tile(self._hosts, len(samples)))
            rows = pl.DataFrame({name: np.concatenate([one[name] for one in samples]) for name in samples[0]})
            index = np.tile(self._index[self._hosts], len(samples))
            batch[GPUS.name] = GPUS.complete(
                rows.with_columns(device=names, gpu=index, pci_address=_bus(index) << 8).filter("on")
            )
        return {name: rows.with_columns(pl.col("ts_ns") + epoch_ns) for name, rows in batch.items()}
