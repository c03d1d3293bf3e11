"""Where `simulate` sends its telemetry: a capture or Kafka, as our own tables or as gnmic would send it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fabricscope.model.schema import Batch
from fabricscope.model.tables import LINKS
from fabricscope.synth.capture import EVENTS, CaptureWriter
from fabricscope.synth.simulation import Simulation

Sink = Callable[[Batch], None]

GNMIC_TOPIC = "telemetry"  # gnmic's own default
GNMIC_PARTITIONS = 4


def open_sinks(
    stack: ExitStack, simulation: Simulation, out: Path | None, kafka: str | None, config: Path | None, gnmic: bool
) -> list[Sink]:
    """They stay open until `stack` closes."""
    sinks = [] if kafka is None else [_to_kafka(stack, kafka, config, gnmic)]
    return sinks if out is None else [*sinks, _to_capture(stack, simulation, out, gnmic)]


def _as_gnmic(native: Sink, send: Callable[[str, bytes], object]) -> Sink:
    """What gNMI has no path for, such as links and collectives, still goes out as tables."""
    from fabricscope.ingest.collectors.gnmic_events import encode_events

    def publish(batch: Batch) -> None:
        messages, rest = encode_events(batch)
        for device, message in messages:
            send(device, message)
        native(rest)

    return publish


def _to_capture(stack: ExitStack, simulation: Simulation, folder: Path, gnmic: bool) -> Sink:
    native = stack.enter_context(closing(CaptureWriter(folder, simulation))).publish
    if not gnmic:
        return native
    events = stack.enter_context((folder / EVENTS).open("wb"))
    return _as_gnmic(native, lambda _, message: events.write(message + b"\n"))


def _to_kafka(stack: ExitStack, address: str, config: Path | None, gnmic: bool) -> Sink:
    from fabricscope.config import load_config
    from fabricscope.ingest.kafka.base import Partition
    from fabricscope.ingest.kafka.connect import connect
    from fabricscope.ingest.validation.recabling import published_links, refuse_second_peers
    from fabricscope.ingest.wire import Publisher, Topics
    from fabricscope.ingest.wire.publisher import partition_of

    settings = load_config(config)
    transport = stack.enter_context(closing(connect(address, settings.kafka)))
    publisher = stack.enter_context(closing(Publisher(transport, settings.kafka)))

    def native(batch: Batch) -> None:
        if LINKS.name in batch:
            refuse_second_peers(published_links(transport, Topics(settings.kafka)), batch[LINKS.name])
        publisher.publish(batch)
        publisher.flush()

    if not gnmic:
        return native
    topic = next(iter(settings.readers.topics), GNMIC_TOPIC)
    partitions = transport.ensure_topics({topic: GNMIC_PARTITIONS})[topic]
    producer = stack.enter_context(closing(transport.producer()))

    def send(device: str, message: bytes) -> None:
        producer.send(Partition(topic, partition_of(device, partitions)), message, device.encode())

    def after_events(batch: Batch) -> None:
        producer.flush()
        native(batch)

    return _as_gnmic(after_events, send)
