"""N+1 headroom and what-if studies for a range of a store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from fabricscope.analytics.sql.window import Window
from fabricscope.analytics.views.freshness import Freshness
from fabricscope.analytics.views.health import Indicator, Status, link_speeds
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.text import listed

if TYPE_CHECKING:
    from fabricscope.analytics.capacity.load import Load
    from fabricscope.analytics.capacity.ranking import Ranking
    from fabricscope.analytics.capacity.study import Study
    from fabricscope.analytics.capacity.workload.bounds import Bounds

_HEADROOM = "N+1 headroom"
_THIN_ABOVE = 0.9
_MOST_CANDIDATES = 2_000


@dataclass(frozen=True)
class Plan:
    study: "Study"
    ranking: "Ranking"
    measured: Window
    """Where the demand was taken from."""


def plan(period: Period) -> Plan:
    """With the demand of the range's last minutes. Raises InputError without links or counters."""
    versions = tuple(period.store.version(name) for name in ("links", "devices", "placement"))
    return _plan(period.store, period.window, versions)


@lru_cache(maxsize=2)
def _plan(store: Store, window: Window, _versions: tuple[int | None, ...]) -> Plan:
    # Imported here because it loads a compiler, which a live Overview never needs.
    from fabricscope.analytics.capacity.settings import DEFAULT_WINDOW_NS
    from fabricscope.analytics.capacity.study import Study

    study = Study.from_store(store, max(window.start_ns, window.end_ns - DEFAULT_WINDOW_NS), window.end_ns)
    assert study.measured_in is not None
    return Plan(study, study.rank(), Window(*study.measured_in))


forget_plans = _plan.cache_clear


def headroom_reading(period: Period, fresh: Freshness, current: bool) -> Indicator:
    """For a stream this is the service's own figure, the one that it alerts on."""
    if not period.topology.n_ports:
        return Indicator(_HEADROOM, "unknown", "no data", "No topology")
    if current:
        known = [(one.n1_utilization, one.updated_ns, one) for one in fresh.services if one.n1_utilization is not None]
        if not known:
            standing = {name for one in fresh.services for name in one.advisories}
            if "n1_headroom" in standing:
                return Indicator(_HEADROOM, "warning", "none", "One failure cuts the fabric; see below")
            if "n1_unknown" in standing:
                return Indicator(_HEADROOM, "unknown", "unknown", "The peak demand is not known; see below")
            return Indicator(_HEADROOM, "unknown", "no data", "The service has no figure yet")
        utilization, _, service = max(known, key=lambda one: one[1])
        reading = _judge(utilization, service.n1_worst_failure)
        if "n1_headroom" in service.advisories and reading.status != "warning":
            return Indicator(_HEADROOM, "degraded", reading.value, "Outside the configured limit; see below")
        return reading
    try:
        return headroom_of(plan(period).ranking)
    except InputError:
        if unknown := np.isnan(speeds := link_speeds(period)).sum():
            return Indicator(_HEADROOM, "unknown", "no data", f"No speed for {unknown:,} of {len(speeds):,} links")
        return Indicator(_HEADROOM, "unknown", "no data", "No traffic counters in this range")


def headroom_of(ranking: "Ranking") -> Indicator:
    if ranking.severing_failure:
        return Indicator(_HEADROOM, "warning", "none", f"Losing {ranking.severing_failure} cuts the fabric")
    if ranking.now.severed_gbps:
        return Indicator(_HEADROOM, "warning", "none", "The fabric is already cut in two")
    if (utilization := ranking.bounds.figure(1)) is None:
        return Indicator(_HEADROOM, "unknown", "unknown", f"Busiest link at {ranking.bounds.span}; see Capacity")
    return _judge(utilization, ranking.worst_failure, ranking.bounds.span)


def _judge(utilization: float, failure: str | None, span: str | None = None) -> Indicator:
    if not utilization:
        return Indicator(_HEADROOM, "unknown", "no load", "No traffic between switches")
    load = round(utilization, 2)
    detail = f"Busiest link {span or f'{load:.0%}'}" + (f" without {failure}" if failure else "")
    return Indicator(_HEADROOM, _status(load), "none" if load >= 1 else f"{1 - load:.0%}", detail)


def candidates(plan: Plan) -> list[str]:
    """Failures to offer: the worst of each outcome, as many more as a list can hold, and every switch."""
    worst = [*plan.ranking.most_harmful(25)["failure"], *plan.ranking.distinct(limit=25)["failure"]]
    return list(dict.fromkeys([*worst, *plan.ranking.each(limit=_MOST_CANDIDATES)["failure"], *_switches(plan)]))


def _switches(plan: Plan) -> list[str]:
    return plan.study.topology.devices.filter(pl.col("role") != "host")["device"].to_list()


def after(plan: Plan, failures: Sequence[str]) -> "Load":
    """Each is a device, `device:port` or `plane NAME`."""
    planes = {f"plane {name}": name for name in plan.study.planes}
    return plan.study.after(
        [one for one in failures if one not in planes], [planes[one] for one in failures if one in planes]
    )


def load_reading(load: "Load", bounds: "Bounds") -> Indicator:
    was = f"From {load.earlier.utilization:.0%}" if load.earlier else "As it is now"
    name = "Busiest link between switches" if load.fabric_utilization is not None else "Busiest link"
    was = f"At {bounds.span}: the peak demand is not known" if bounds.reason else was
    if load.newly_unreachable_gbps:
        return Indicator(name, "warning", f"{load.utilization:.0%}", f"{was}, but some traffic has no path")
    if (utilization := bounds.figure(1)) is None:
        return Indicator(name, "unknown", "unknown", was)
    return Indicator(name, _status(utilization), f"{utilization:.0%}", was)


def jobs_reading(load: "Load") -> Indicator:
    lost = f"{load.unreachable_gbps:,.0f} Gb/s has no path" if load.unreachable_gbps else "All traffic has a path"
    if stopped := load.stopped_jobs:
        return Indicator("Jobs stopped", "warning", f"{len(stopped):,}", f"Stops {listed(stopped, 3)}. {lost}")
    if load.slowdown is None:
        return Indicator("Jobs stopped", "warning", "some", f"{lost}, and no placement says whose")
    if load.may_stop:
        return Indicator("Jobs stopped", "unknown", "unknown", f"{lost}, but {load.may_stop}")
    if load.fabric.placed is None:
        return Indicator("Jobs stopped", "unknown", "no data", f"No placement. {lost}")
    status: Status = "degraded" if round(load.slowdown, 2) > 1 else "healthy"
    return Indicator("Jobs stopped", status, "0", f"Step time up to {load.slowdown:.2f}x. {lost}")


def _status(utilization: float) -> Status:
    """In whole percents, as a link that is exactly full measures a little above or below."""
    load = round(utilization, 2)
    return "warning" if load > 1 else "degraded" if load > _THIN_ABOVE else "healthy"
