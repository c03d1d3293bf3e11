"""ECN tuning for a scenario or a store: what to search on, and what to tell the operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from fabricscope.analytics.audit import Subject
from fabricscope.analytics.capacity.settings import DEFAULT_WINDOW_NS
from fabricscope.analytics.capacity.workload.burstiness import (
    FEWEST_SAMPLES,
    TUNING_STATE,
    Burstiness,
    Tuning,
    measure_burstiness,
)
from fabricscope.analytics.capacity.workload.telemetry import time_window
from fabricscope.ingest.store import Store
from fabricscope.model.errors import InputError
from fabricscope.model.tables import QUEUES, SWITCH_SETTINGS
from fabricscope.model.units import US, format_bytes, format_duration
from fabricscope.studies.tune_search import Advice, search
from fabricscope.studies.tune_trials import ScenarioWorkload, Thresholds, pause_ceiling, replica_of
from fabricscope.synth.scenario import Scenario

# Where the buffer is unknown: about a port's share of a current chip's, in time at line rate.
_ASSUMED_CEILING_NS = 24 * US
_POOR_FIT = 1.5


@dataclass(frozen=True)
class Tuned:
    advice: Advice
    queue: int
    workload: str
    """What was simulated, in a sentence."""
    notes: list[str]
    burstiness: Burstiness | None = None

    @property
    def wred_profile(self) -> dict[str, dict[str, dict[str, str]]]:
        """The recommended thresholds as a fragment of SONiC's config_db.json."""
        thresholds, profile = self.advice.recommended, {"ecn": "ecn_all"}
        for colour in ("green", "yellow", "red"):
            profile |= {
                f"wred_{colour}_enable": "true",
                f"{colour}_min_threshold": str(thresholds.kmin_bytes),
                f"{colour}_max_threshold": str(thresholds.kmax_bytes),
                f"{colour}_drop_probability": str(max(1, round(100 * thresholds.pmax))),
            }
        return {"WRED_PROFILE": {f"FABRICSCOPE_Q{self.queue}": profile}}


def tune_scenario(scenario: Scenario, trials: int, seed: int, ran: Callable[[], None]) -> Tuned:
    workload = ScenarioWorkload(scenario)
    ceiling = workload.ceiling_bytes or 4 * workload.current.kmax_bytes
    advice = search(workload, workload.current, ceiling, trials, seed, ran)
    notes = _too_late(advice, workload.ceiling_bytes)
    if workload.several_speeds:
        notes.append("Ports of several speeds were all given the same thresholds; before is those of most ports.")
    return Tuned(advice, workload.queue, f"{scenario.name}, {format_duration(workload.duration_ns)} a run.", notes)


def tune_store(
    store: Store,
    period: tuple[int | None, int | None],
    current: Thresholds | None,
    trials: int,
    seed: int,
    ran: Callable[[], None],
) -> Tuned:
    """Records what it saw in the store, so that the service can tell when that has drifted."""
    if not store.time_range(QUEUES.name):
        raise InputError(f"{store.location}: no queue counters to take burstiness from")
    start_ns, end_ns = time_window(store, *period, DEFAULT_WINDOW_NS)
    topology = store.topology(period[1])
    seen = measure_burstiness(store, topology, start_ns, end_ns)
    if seen is None:
        raise InputError(
            f"{store.location}: burstiness needs {FEWEST_SAMPLES} samples with tx_bytes and peak_bytes from busy "
            "switch ports whose speed is in the links table; collect queue watermarks, "
            "or choose a longer time with --last"
        )
    queues = Subject(topology, store.read(SWITCH_SETTINGS.name)).queues
    queues = queues.filter((pl.col("queue") == seen.queue).fill_null(True))
    own = next(queues.filter(device=seen.device, port=seen.port).iter_rows(named=True), {})
    current = current or _configured(own, seen)
    switch = {name: own[name] for name in ("buffer_bytes", "alpha") if own.get(name)}
    known_ceiling = pause_ceiling(queues.filter(pl.col("gbps").eq(seen.speed_gbps).any().over("device")))

    replica, depth = replica_of(seen, switch, current, seed)
    advice = search(replica, current, known_ceiling or seen.speed_gbps / 8 * _ASSUMED_CEILING_NS, trials, seed, ran)
    notes = _too_late(advice, known_ceiling)
    if known_ceiling is None:
        notes.append("The store has no buffer_bytes and alpha of lossless queues, so a typical buffer was assumed.")
    if abs(math.log((depth + 1) / (seen.peak_bytes + 1))) > math.log(_POOR_FIT):
        notes.append("No replica builds a queue near the measured one, so treat this advice with care.")
    if seen.peak_bytes < min(current.kmin_bytes, advice.best.kmin_bytes):
        advice = replace(advice, change=False)
        notes.append("The measured queues stay below Kmin, so the thresholds hardly act on this traffic.")
    moved = advice.after.peak_bytes / max(advice.before.peak_bytes, 1) if advice.change else 1.0
    try:
        store.save(TUNING_STATE, Tuning(end_ns=end_ns, seen=seen, expected_peak_bytes=seen.peak_bytes * moved))
    except OSError as error:
        notes.append(f"The store cannot be written ({error.strerror}), so the service cannot watch for drift.")
    workload = (
        f"a replica of {seen.device}:{seen.port} at {seen.speed_gbps:g} Gb/s, whose queue builds to "
        f"{format_bytes(seen.peak_bytes)}. Bursts of {format_duration(replica.burst_ns)} from up to "
        f"{replica.senders} senders build {format_bytes(depth)}."
    )
    return Tuned(advice, seen.queue, workload, notes, seen)


def _configured(settings: dict[str, float | None], seen: Burstiness) -> Thresholds:
    kmin, kmax, pmax = (settings.get(name) for name in ("kmin_bytes", "kmax_bytes", "pmax"))
    if kmin is None or not kmax or not pmax or not (0 <= kmin <= kmax and 0 < pmax <= 1):
        raise InputError(
            f"the store has no usable ECN thresholds for {seen.device}:{seen.port}, queue {seen.queue}: "
            "load switch_settings into it, or give today's with --kmin, --kmax and --pmax"
        )
    return Thresholds(int(kmin), int(kmax), pmax)


def _too_late(advice: Advice, ceiling_bytes: float | None) -> list[str]:
    if ceiling_bytes is None or advice.recommended.kmax_bytes <= ceiling_bytes:
        return []
    return [
        f"Kmax is above {format_bytes(ceiling_bytes)}, where a switch with all ports congested pauses. "
        "This workload does not suffer from that, but `fabricscope audit` will report it."
    ]
