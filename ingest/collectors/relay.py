"""Other tools' topics and exporters, normalised and published again to the native topics.

Delivery is at least once: offsets are saved after Kafka has confirmed the rows, and the pipeline merges repeats.
The relays of one store share the partitions, and a partition that moves is taken up at its saved offset.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from fabricscope.ingest.collectors.relay_peers import SAVE_EVERY_S, Cursor, Foreign, Peers, cursor_name
from fabricscope.ingest.collectors.scrape import Page, Scraper
from fabricscope.ingest.event_time.times import AFTER_ALL, BEFORE_ALL
from fabricscope.ingest.event_time.watermark import batch_of
from fabricscope.ingest.kafka.base import Consumer, Message, Partition, ReplacedError, Transport
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.readers import registry
from fabricscope.ingest.readers.formats import prometheus
from fabricscope.ingest.readers.names import Names
from fabricscope.ingest.readers.reading import InputReading, Session
from fabricscope.ingest.readers.settings import ReaderSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.validation.rows import rejects_frame
from fabricscope.ingest.wire import Publisher, Topics
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError
from fabricscope.model.schema import Batch, concat
from fabricscope.model.tables import DEVICES, LINKS, REJECTS

_POLL_S = 0.1
# While rows wait for another relay, whose cursor comes through the store and so does not end a poll.
_HOLDING_POLL_S = 0.03
# Each publish has a fixed cost, here and in the workers.
_GATHER_S = 0.25
# A value takes 250 bytes of gnmic's JSON, so this is only a few thousand rows.
_POLL_BYTES = 2**21
# Several polls, as Kafka's client drops what it has fetched of a partition that is paused.
_MOST_WAITING_ROWS = 100_000
_RETRY_S = 2.0
_SPLIT_DEVICES = (
    "readers.unchanged_after fills in a counter only while this worker hears its device, and other workers read part "
    "of the topic. Give the topic one partition, or keep each device to one."
)

log = logging.getLogger(__name__)


class Relay:
    """With `relay_topics=False` it only scrapes, and joins no group."""

    def __init__(
        self,
        transport: Transport,
        kafka: KafkaSettings,
        readers: ReaderSettings,
        store: Store,
        member: str,
        relay_topics: bool = True,
    ) -> None:
        if own := set(readers.topics) & {*Topics(kafka).telemetry, Topics(kafka).incidents}:
            raise InputError(f"readers.topics: {min(own)} is fabricscope's own topic; list only those of other tools")
        self._transport, self._kafka, self._readers = transport, kafka, readers
        self._store, self._member, self._topics = store, member, readers.topics if relay_topics else ()
        self._scraper = Scraper(readers)
        self._names, self._versions = Names(readers.aliases), list[int | None]()
        self._sources: dict[Partition, Foreign] = {}
        self._partitions: set[Partition] = set()
        self._peers = Peers(store)
        self._emitted: list[Batch] = []
        self._released: list[Batch] = []
        self._session = self._new_session()
        self._said: set[str] = set()
        self._saved_at = self._published_at = self._followed_at = float("-inf")
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self.through_ns = BEFORE_ALL if self._topics else AFTER_ALL
        """In a backlog, the event time up to which all relays have published."""
        self.idle = not self._topics
        """Every foreign message so far has been published and confirmed."""

    def start(self) -> None:
        self._scraper.start()
        self._thread.start()

    def scrape(self, on: bool) -> None:
        """On at first. Of the relays of one store, only one should have it on."""
        self._scraper.active = on

    def check(self) -> None:
        """Raises what stopped the relay, if anything has. It rides out a broker that is down."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._stop.set()
        self._scraper.close()
        if self._thread.is_alive():
            self._thread.join()

    def _new_session(self) -> Session:
        return Session(self._readers, self._emitted.append, streaming=True)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._serve()
            except Exception as error:
                self.idle = False
                if isinstance(error, ReplacedError) or not isinstance(error, UnavailableError):
                    self._failure = error
                    log.error("the relay stopped: %s", error, exc_info=not isinstance(error, FabricscopeError))
                    return
                self._say(f"the relay is waiting: {error}")
                # Whatever was not confirmed is read again.
                self._emitted.clear()
                self._released.clear()
                self._sources, self._session = {}, self._new_session()
                self._stop.wait(_RETRY_S)

    def _serve(self) -> None:
        with ExitStack() as stack:
            publisher, consumer = stack.enter_context(closing(Publisher(self._transport, self._kafka))), None
            if topics := self._topics:
                counts = self._transport.ensure_topics(dict.fromkeys(topics, 1))
                self._partitions = {Partition(topic, number) for topic in topics for number in range(counts[topic])}
                # Offsets are the store's, so services on two stores must each read every partition.
                group = f"{self._kafka.consumer_group}-relay-{self._store.tables[INCIDENT_LOG.name].identity()}"
                consumer = self._transport.consumer(topics, group, self._member, _POLL_BYTES)
                stack.callback(consumer.close)
            while not self._stop.is_set():
                self._follow_topology()
                if pages := [self._read_page(page) for page in self._scraper.pages()]:
                    publisher.publish(self._names.apply(concat(pages)))
                    publisher.flush()
                if consumer:
                    self._step(consumer, publisher)
                else:
                    self.idle = True
                    self._stop.wait(_POLL_S)
            self._save(publisher, shared=False)

    def _step(self, consumer: Consumer, publisher: Publisher) -> None:
        generation, assigned = consumer.assignment()
        for gone in self._sources.keys() - assigned:
            self._session.samples.forget(self._sources.pop(gone).reading)
        for new in sorted(assigned - self._sources.keys()):
            self._sources[new] = self._open_source(consumer, new)
        holding = any(source.waiting for source in self._sources.values())
        polled = consumer.poll(_HOLDING_POLL_S if holding else _POLL_S)
        for partition, messages in polled.items():
            if partition in self._sources and messages:
                self.idle = False
                self._read_poll(consumer, partition, messages)
        ends, busy = consumer.end_offsets() if self._sources else {}, bool(polled)
        for partition, source in self._sources.items():
            busy |= consumer.position(partition) < ends.get(partition, AFTER_ALL)
            source.follow(consumer.position(partition), ends.get(partition, 0))
        others = self._partitions - assigned if assigned else set()
        if others and self._readers.unchanged_after:
            self._say(_SPLIT_DEVICES)
        sources = self._sources.values()
        behind = any(source.behind for source in sources)
        through_ns = self._peers.advance(sources, others, urgent=holding or behind)
        self._released.append(batch_of(due for source in sources for due in source.release(through_ns)))
        if not busy or time.monotonic() - self._published_at > (SAVE_EVERY_S if behind else _GATHER_S):
            self._publish(publisher)
        full = (each for each, source in self._sources.items() if source.should_pause(through_ns, _MOST_WAITING_ROWS))
        consumer.hold(frozenset(full))
        # In a backlog the other relays wait to hear of each step.
        news = bool(others) and any(source.has_news for source in sources)
        due = news or time.monotonic() - self._saved_at > SAVE_EVERY_S
        if due or not busy:
            self._saved_at = time.monotonic() if due else self._saved_at
            self._save(publisher, shared=due and bool(others))
            self.through_ns = self._peers.published_ns if generation else BEFORE_ALL
        self.idle = generation > 0 and not busy and not any(source.waiting for source in sources)

    def _open_source(self, consumer: Consumer, partition: Partition) -> Foreign:
        topic_id, cursor = self._transport.topic_id(partition.topic), self._store.load(cursor_name(partition), Cursor)
        cursor = cursor if cursor and cursor.topic_id == topic_id else None
        offset = consumer.seek(partition, cursor.offset if cursor else 0)
        start = min(cursor.offset, offset) if cursor else offset
        source = Foreign(
            reading=InputReading(self._session, str(partition)),
            position=start,
            saved=Cursor(topic_id=topic_id, offset=start),
        )
        self._report_gap(source, offset)
        return source

    def _read_poll(self, consumer: Consumer, partition: Partition, messages: Sequence[Message]) -> None:
        source, first = self._sources[partition], messages[0].offset
        if first > source.position:
            # Transaction markers and compaction skip offsets too. Only retention takes away the way back.
            position, oldest = consumer.position(partition), consumer.seek(partition, source.position)
            self._report_gap(source, min(oldest, first))
            consumer.seek(partition, position)
        for source.reading.position, value, _ in messages:
            registry.read_message(value, source.reading)
        source.add(self._take(source.reading), messages[-1].offset + 1)

    def _report_gap(self, source: Foreign, oldest: int) -> None:
        """It is published like any rows, so the cursor passes the gap only once its report is in Kafka."""
        if (lost := oldest - source.position) > 0:
            name, reason = source.reading.report.source, f"{lost:,} messages expired before they were read"
            log.warning("%s: %s", name, reason)
            gap = rejects_frame(name, f"offsets {source.position} to {oldest - 1}", reason)
            source.add({REJECTS.name: gap}, oldest)

    def _read_page(self, page: Page) -> Batch:
        reading = InputReading(self._session, page.source, given={"device": page.device, "time": str(page.ts_ns)})
        try:
            prometheus.read_lines(enumerate(page.text.split("\n"), 1), reading)
        except InputError as error:
            reading.reject(str(error))
        rows = self._take(reading)
        if not reading.report.rows.total():
            self._say(f"{page.source} has no counters that fabricscope maps; save it and run fabricscope inspect")
        return rows

    def _take(self, reading: InputReading) -> Batch:
        reading.flush()
        self._session.finish()
        for note in reading.report.notes:
            self._say(f"{reading.report.source}: {note}")
        if reading.report.unmapped.total() > 1000 and not reading.report.rows.total():
            self._say(f"{reading.report.source}: no path is mapped; save some messages and run fabricscope inspect")
        rows = concat(self._emitted)
        self._emitted.clear()
        return rows

    def _follow_topology(self) -> None:
        if time.monotonic() - self._followed_at < SAVE_EVERY_S / 4:
            return
        self._followed_at = time.monotonic()
        if (versions := [self._store.version(table.name) for table in (LINKS, DEVICES)]) != self._versions:
            self._versions = versions
            self._names.know(self._store.read(LINKS.name), self._store.read(DEVICES.name))

    def _publish(self, publisher: Publisher) -> None:
        if rows := concat(self._released):
            publisher.publish(self._names.apply(rows))
            self._published_at = time.monotonic()
        self._released = []

    def _save(self, publisher: Publisher, shared: bool) -> None:
        """Relays that share a topic also save what has not moved, as a sign of life."""
        self._publish(publisher)
        moved = {
            each: source for each, source in self._sources.items() if shared or source.checkpoint != source.saved.offset
        }
        if moved:
            publisher.flush()
        for partition, source in moved.items():
            source.saved = source.cursor()
            self._store.save(cursor_name(partition), source.saved)

    def _say(self, text: str) -> None:
        """Once."""
        if text not in self._said and len(self._said) < 1000:
            self._said.add(text)
            log.warning("%s", text)
