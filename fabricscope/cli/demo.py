"""The demo's simulator: plays a scenario into the log, and injects the faults that the dashboard asks for."""

import threading
import time
from contextlib import closing
from itertools import chain

import polars as pl

from fabricscope.batch.analysis import analyze_batches
from fabricscope.cli.output import note
from fabricscope.config import Config
from fabricscope.dashboards.demo_control import DemoControl
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.kafka.connect import KafkaSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.errors import InputError
from fabricscope.model.tables import JOBS, LINKS, QUEUES
from fabricscope.model.units import DAY, SECOND
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import FOREVER, Simulation
from fabricscope.synth.spec import Cluster


def write_history(store: Store, config: Config, seed: int, length_ns: int) -> None:
    """The cluster's past, up to a poll ago, as `analyze` would have stored it."""
    poll_ns = load_scenario("demo_history").spec.sample_interval
    length_ns = max(2, length_ns // poll_ns) * poll_ns
    scenario = load_scenario("demo_history", overrides={"cluster.end": f"{length_ns - poll_ns}ns"})
    simulation = Simulation(scenario, seed, time.time_ns() // SECOND * SECOND - length_ns - poll_ns, length_ns)
    days = (simulation.advance(DAY) for _ in range(0, length_ns, DAY))
    # Once a poll is as often as there is anything new.
    unhurried = config.diagnosis.model_copy(update={"evaluate_every": poll_ns})
    analyze_batches(chain([simulation.static], days), config.model_copy(update={"diagnosis": unhurried}), store)


def _next_job(store: Store) -> int:
    numbers = store.read(JOBS.name)["job"].cast(pl.Int64, strict=False).drop_nulls()
    return max([Cluster().first_job - 1, *numbers]) + 1


class Player(threading.Thread):
    """Follows the wall clock if `paced`; otherwise runs flat out through a stretch of time that ends about now."""

    def __init__(
        self,
        transport: Transport,
        kafka: KafkaSettings,
        store: Store,
        *,
        seed: int,
        duration_ns: int | None,
        paced: bool,
        control: DemoControl | None,
        stop: threading.Event,
    ) -> None:
        super().__init__(name="simulator", daemon=True)
        self._transport, self._kafka, self._store = transport, kafka, store
        self._seed, self._duration_ns, self._paced = seed, duration_ns, paced
        self._control, self._stopping = control, stop
        self.error: Exception | None = None
        self.finished = False

    def run(self) -> None:
        try:
            self._play()
            self.finished = True
        except Exception as error:  # noqa: BLE001  raised again by the thread that waits for this one
            self.error = error
            self._stopping.set()

    def _play(self) -> None:
        scenario = load_scenario("demo_cluster", overrides={"cluster.first_job": _next_job(self._store)})
        # Compiling takes seconds on a first start, and must not leave the stream behind the clock.
        warm_up = Simulation(scenario, self._seed)
        warm_up.advance(SECOND)
        stored = self._store.read(LINKS.name)
        if stored.height and not stored.equals(warm_up.static[LINKS.name]):
            raise InputError(f"{self._store.location} holds another fabric; give the demo a store of its own")
        simulation = Simulation(scenario, self._seed, self._epoch_ns(), self._duration_ns or FOREVER)
        if self._control:
            self._control.offer(simulation.injectable)
        with closing(Publisher(self._transport, self._kafka)) as publisher:
            publisher.publish(simulation.static)
            while not simulation.done and not self._stopping.wait(self._wait_s(simulation)):
                self._inject(simulation)
                publisher.publish(simulation.advance(SECOND))
                publisher.flush()

    def _epoch_ns(self) -> int:
        """On a whole second, and after whatever an earlier demo left in the store."""
        start_ns = time.time_ns() - (0 if self._paced else self._duration_ns or 0)
        _, last_ns = self._store.time_range(QUEUES.name) or (0, 0)
        return max(start_ns, last_ns + SECOND) // SECOND * SECOND

    def _wait_s(self, simulation: Simulation) -> float:
        return max(0, simulation.now_ns + SECOND - time.time_ns()) / SECOND if self._paced else 0

    def _inject(self, simulation: Simulation) -> None:
        for kind in self._control.take() if self._control else ():
            try:
                simulation.inject(kind)
                note(f"Injected {kind} into the simulator.")
            except InputError as error:
                note(f"Could not inject {kind}: {error}")
