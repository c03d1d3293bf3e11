"""Puts a little simulated telemetry through the service, so that Numba compiles each loop for the types in real use."""

import threading
from contextlib import closing
from pathlib import Path

from fabricscope.analytics.capacity.check import check
from fabricscope.analytics.capacity.outlook import Outlook
from fabricscope.config import Config
from fabricscope.ingest.collectors.gnmic_events import encode_events
from fabricscope.ingest.kafka.base import Partition, Transport
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.readers import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.store.maintenance.schedule import Upkeep
from fabricscope.ingest.wire import Publisher
from fabricscope.model.schema import Batch
from fabricscope.model.units import MS, SECOND
from fabricscope.service import Service
from fabricscope.synth.scenario import load_scenario
from fabricscope.synth.simulation import Simulation

_EVENTS = "events"
_NATIVE_S, _EVENTS_S = 30, 5


def warm_up(scratch: Path) -> None:
    config, store = Config(readers=ReaderSettings(topics=[_EVENTS])), Store.create(scratch / "store")
    simulation = Simulation(load_scenario("demo"))
    native = simulation.advance(_NATIVE_S * SECOND)
    with closing(connect(f"file:{scratch / 'log'}", config.kafka)) as transport:
        with closing(Publisher(transport, config.kafka)) as publisher:
            publisher.publish(simulation.static)
            publisher.publish(native)
            publisher.flush()
        _send_events(transport, simulation.advance(_EVENTS_S * SECOND))
        Service(config, store, transport).run(threading.Event(), lambda: 100 * MS)
    check(store, config.capacity, Outlook())
    Upkeep(store, config.pipeline, thorough=True).round()


def _send_events(transport: Transport, batch: Batch) -> None:
    transport.ensure_topics({_EVENTS: 1})
    with closing(transport.producer()) as producer:
        for _, message in encode_events(batch)[0]:
            producer.send(Partition(_EVENTS, 0), message)
        producer.flush()
