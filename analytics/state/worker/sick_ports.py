"""The past of the few ports whose trends are unusual, which is saved so that a restart does not make them normal."""

import numpy as np
import polars as pl
from pydantic import BaseModel

from fabricscope.analytics.state.worker.watcher import PortWatcher
from fabricscope.model.tables import PORTS

_REMEMBERED = ("corrected_baseline", "carried_gbps", "idle_s", "worked_s", "learnt")
_RISEN_BY, _MOST_PORTS = 3, 5000


class SickPort(BaseModel):
    device: str
    port: str
    form: int
    """Which signals the rows of its series have."""
    past: dict[str, float]


class SickPorts(BaseModel):
    """Of one shard."""

    ports: list[SickPort] = []


def sick_ports(watcher: PortWatcher) -> list[SickPort]:
    """Those that are stranded, and then those whose corrected errors have risen most."""
    series = watcher.series[PORTS.name]
    now = series.judge.by_name(series.latest)
    risen = np.where(now["stranded"] > 0, np.inf, now["corrected_level"] / now["corrected_baseline"])
    ids = np.flatnonzero(risen > _RISEN_BY)
    ids = np.sort(ids[np.argsort(-risen[ids], kind="stable")[:_MOST_PORTS]])
    found = []
    for one, (device, port) in zip(ids, watcher.roster.names[series.port[ids]].iter_rows(), strict=True):
        past = {name: float(now[name][one]) for name in _REMEMBERED if np.isfinite(now[name][one])}
        found.append(SickPort(device=device, port=port, form=int(series.form[one]), past=past))
    return found


def restore(watcher: PortWatcher, saved: list[SickPort]) -> None:
    """After their latest samples have been read again."""
    series, known = watcher.series[PORTS.name], {(one.device, one.port, one.form): one.past for one in saved}
    names, now = watcher.roster.names, series.judge.by_name(series.latest)
    wanted = names.select(pl.col("device").cast(pl.String).is_in([one.device for one in saved])).to_series()
    ids = np.flatnonzero(wanted.to_numpy()[series.port])
    for one, (device, port) in zip(ids, names[series.port[ids]].iter_rows(), strict=True):
        for row, value in known.get((device, port, int(series.form[one])), {}).items():
            now[row][one] = value
