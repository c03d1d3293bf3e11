"""Whether a store is being fed, and how old its data is."""

from dataclasses import dataclass
from typing import Literal

from fabricscope.analytics.sql.window import TIMED, Window
from fabricscope.analytics.views.period import Period
from fabricscope.ingest.store import Store
from fabricscope.model.status import ServiceStatus
from fabricscope.model.text import plural
from fabricscope.model.units import MINUTE, SECOND, format_duration

DEAD_AFTER_NS = 30 * SECOND
STALE_AFTER_NS = MINUTE
STALE_AFTER_SAMPLES = 3
# A worker that has gone is listed until the others have worked on for this long.
_LISTED_FOR_NS = 10 * MINUTE

Mode = Literal["empty", "recording", "live", "stale", "stopped"]


@dataclass(frozen=True)
class Freshness:
    mode: Mode
    """A `recording` was analysed from files. Only `live` data says anything about the fabric as it is now."""
    age_ns: int | None = None
    why: str = ""
    """What is wrong, when it is stale or stopped."""
    services: tuple[ServiceStatus, ...] = ()

    @property
    def streaming(self) -> bool:
        return self.mode in ("live", "stale", "stopped")

    @property
    def current(self) -> list[ServiceStatus]:
        """Without the workers whose duties others have taken over."""
        newest_ns = max((one.updated_ns for one in self.services if one.running), default=0)
        running = [one for one in self.services if one.running and newest_ns - one.updated_ns <= DEAD_AFTER_NS]
        return running or list(self.services)


def service_state(status: ServiceStatus, now_ns: int) -> str:
    if not status.running:
        return "stopped"
    if now_ns - status.updated_ns > DEAD_AFTER_NS:
        return "not responding"
    return "catching up" if status.catching_up else "running"


def freshness(store: Store, now_ns: int) -> Freshness:
    statuses = store.statuses()
    heard_ns = max((one.updated_ns for one in statuses), default=0)
    services = tuple(one for one in statuses if heard_ns - one.updated_ns <= _LISTED_FOR_NS)
    newest = {table.name: found[1] for table in TIMED if (found := store.time_range(table.name))}
    if not newest:
        untimed = not store.tables["collectives"].files().is_empty()
        return Freshness("recording" if untimed else "empty", services=services)
    # Jobs come and go, but switches never stop reporting: fresh job timings must not hide stale counters.
    clock = next((name for name in ("queues", "ports") if name in newest), None)
    last_ns = newest[clock] if clock else max(newest.values())
    age_ns = now_ns - last_ns
    if not services:
        return Freshness("recording", age_ns)
    states = {service_state(status, now_ns) for status in services}
    if states == {"stopped"}:
        return Freshness("stopped", age_ns, "The service has been stopped", services)
    patience = max(STALE_AFTER_NS, STALE_AFTER_SAMPLES * Period(store, Window(last_ns, last_ns)).sample_ns)
    alive = [status for status in services if service_state(status, now_ns) in ("running", "catching up")]
    behind_ns = max((last_ns - one.watermark_ns for one in alive if one.watermark_ns is not None), default=0)
    what = "switch sample" if clock else "sample"
    unread = sum(part.lag or 0 for one in alive if one.catching_up for part in one.partitions)
    backlog = f"; the service is catching up, with {plural(unread, 'message')} to read" if unread else ""
    problems = (
        (
            not alive,
            f"The service has not answered for {format_duration(now_ns - max(one.updated_ns for one in services))}",
        ),
        (not any(one.correlator for one in alive), "No worker is the correlator, so nothing is being diagnosed"),
        (age_ns > patience, f"The newest {what} is {format_duration(age_ns)} old{backlog}"),
        (-age_ns > patience, f"The newest {what} is dated {format_duration(-age_ns)} ahead of this machine's clock"),
        (behind_ns > 2 * patience, f"Diagnosis is {format_duration(behind_ns)} behind the data{backlog}"),
    )
    why = next((text for found, text in problems if found), "")
    return Freshness("stale" if why else "live", age_ns, why, services)
