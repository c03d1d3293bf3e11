"""Other tools' topics and exporters, normalised and published again to the native topics.

Delivery is at least once: offsets are saved after Kafka has confirmed the rows, and the pipeline merges repeats.
"""

import logging
import threading
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import polars as pl
from pydantic import BaseModel

from fabricmodel.errors import FabricscopeError, InputError, UnavailableError
from fabricmodel.schema import Batch, concat
from fabricmodel.tables import LINKS, TABLES
from ingest.event_time import AFTER_ALL, BEFORE_ALL, event_time
from ingest.readers import registry
from ingest.readers.formats import prometheus
from ingest.readers.names import Names
from ingest.readers.reading import Reading, Session
from ingest.readers.settings import ReaderSettings
from ingest.scrape import Page, Scraper
from ingest.store import Store
from ingest.transport.base import Consumer, Message, Partition, ReplacedError, Transport
from ingest.transport.settings import KafkaSettings
from ingest.wire import Publisher, Topics

_POLL_S = 0.1
_SAVE_EVERY_S = 1.0
_RETRY_S = 2.0

log = logging.getLogger(__name__)


class _Cursor(BaseModel):
    topic_id: str
    offset: int


@dataclass
class _Poll:
    rows: Batch
    next_offset: int
    time_ns: int
    """What most of its rows had reached, so that one absurd timestamp counts for nothing."""


@dataclass
class _Lane:
    """One partition's way through."""

    reading: Reading
    topic_id: str
    saved: int
    published: int
    waiting: deque[_Poll] = field(default_factory=deque)
    time_ns: int = BEFORE_ALL
    goal: int | None = None
    """Where the partition ended when the lane last caught up. Under steady traffic it never is at the very end."""


class Relay:
    def __init__(
        self, transport: Transport, kafka: KafkaSettings, readers: ReaderSettings, store: Store, member: str
    ) -> None:
        if own := set(readers.topics) & {*Topics(kafka).telemetry, Topics(kafka).incidents}:
            raise InputError(f"readers.topics: {min(own)} is fabricscope's own topic; list only those of other tools")
        self._transport, self._kafka, self._readers, self._store, self._member = (
            transport,
            kafka,
            readers,
            store,
            member,
        )
        self._scraper = Scraper(readers)
        self._names, self._links_version = Names(readers.aliases), None
        self._lanes: dict[Partition, _Lane] = {}
        self._emitted: list[Batch] = []
        self._session = self._new_session()
        self._said: set[str] = set()
        self._saved_at = 0.0
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self.idle = not readers.topics
        """Every foreign message so far has been published and confirmed."""

    def start(self) -> None:
        self._scraper.start()
        self._thread.start()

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
                self._lanes, self._session = {}, self._new_session()
                self._stop.wait(_RETRY_S)

    def _serve(self) -> None:
        with ExitStack() as stack:
            publisher, consumer = stack.enter_context(closing(Publisher(self._transport, self._kafka))), None
            if topics := self._readers.topics:
                self._transport.ensure_topics(dict.fromkeys(topics, 1))
                group = f"{self._kafka.consumer_group}-relay"
                consumer = stack.enter_context(closing(self._transport.consumer(topics, group, self._member)))
            while not self._stop.is_set():
                self._follow_topology()
                if pages := [self._read_page(page) for page in self._scraper.pages()]:
                    publisher.publish(concat(pages))
                    publisher.flush()
                if consumer:
                    self._step(consumer, publisher)
                else:
                    self.idle = True
                    self._stop.wait(_POLL_S)
            self._save(publisher)

    def _step(self, consumer: Consumer, publisher: Publisher) -> None:
        generation, assigned = consumer.assignment()
        self._lanes = {each: self._lanes.get(each) or self._open_lane(consumer, each) for each in sorted(assigned)}
        polled = consumer.poll(_POLL_S)
        for partition, messages in polled.items():
            if partition in self._lanes and messages:
                self.idle = False
                self._read_poll(self._lanes[partition], messages)
        ends = consumer.end_offsets() if self._lanes else {}
        horizon, busy = AFTER_ALL, bool(polled)
        for partition, lane in self._lanes.items():
            position, end = consumer.position(partition), ends.get(partition, 0)
            busy |= position < end or partition not in ends
            if lane.goal is None:
                lane.goal = end
            if position < min(lane.goal, end):
                # In a backlog one partition can be hours ahead of another, and each holds part of every series.
                horizon = min(horizon, lane.time_ns)
            else:
                lane.goal = end
        publisher.publish(concat([rows for lane in self._lanes.values() for rows in _release(lane, horizon)]))
        consumer.hold(frozenset(each for each, lane in self._lanes.items() if lane.waiting))
        if not busy or time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._save(publisher)
        self.idle = generation > 0 and not busy

    def _open_lane(self, consumer: Consumer, partition: Partition) -> _Lane:
        topic_id, cursor = self._transport.topic_id(partition.topic), self._store.load(_state(partition), _Cursor)
        wanted = cursor.offset if cursor and cursor.topic_id == topic_id else 0
        offset = consumer.seek(partition, wanted)
        if wanted and offset > wanted:
            log.warning("%s: %d messages expired before they were read", partition, offset - wanted)
        return _Lane(Reading(self._session, str(partition)), topic_id, offset, offset)

    def _read_poll(self, lane: _Lane, messages: list[Message]) -> None:
        for lane.reading.position, value in messages:
            registry.read_message(value or b"", lane.reading)
        rows = self._take(lane.reading)
        timed = [frame.select(event_time(TABLES[name])) for name, frame in rows.items() if _is_timed(name)]
        usual = pl.concat(timed).to_series().sort().drop_nulls() if timed else pl.Series()
        lane.time_ns = usual[(len(usual) - 1) * 9 // 10] if len(usual) else lane.time_ns
        lane.waiting.append(_Poll(rows, messages[-1].offset + 1, lane.time_ns))

    def _read_page(self, page: Page) -> Batch:
        reading = Reading(self._session, page.source, given={"device": page.device, "time": str(page.ts_ns)})
        try:
            prometheus.read_lines(enumerate(page.text.split("\n"), 1), reading)
        except InputError as error:
            reading.reject(str(error))
        rows = self._take(reading)
        if not reading.report.rows.total():
            self._say(f"{page.source} has no counters that fabricscope maps; save it and run fabricscope inspect")
        return rows

    def _take(self, reading: Reading) -> Batch:
        reading.flush()
        self._session.finish()
        for note in reading.report.notes:
            self._say(f"{reading.report.source}: {note}")
        if reading.report.unmapped.total() > 1000 and not reading.report.rows.total():
            self._say(f"{reading.report.source}: no path is mapped; save some messages and run fabricscope inspect")
        rows = concat(self._emitted)
        self._emitted.clear()
        return self._names.apply(rows)

    def _follow_topology(self) -> None:
        if (version := self._store.version(LINKS.name)) != self._links_version:
            self._links_version = version  # type: ignore[assignment]
            self._names.know(self._store.read(LINKS.name))

    def _save(self, publisher: Publisher) -> None:
        self._saved_at = time.monotonic()
        moved = {partition: lane for partition, lane in self._lanes.items() if lane.published != lane.saved}
        if moved:
            publisher.flush()
        for partition, lane in moved.items():
            self._store.save(_state(partition), _Cursor(topic_id=lane.topic_id, offset=lane.published))
            lane.saved = lane.published

    def _say(self, text: str) -> None:
        """Once."""
        if text not in self._said and len(self._said) < 1000:
            self._said.add(text)
            log.warning("%s", text)


def _release(lane: _Lane, horizon_ns: int) -> list[Batch]:
    """The rows that no partition is still behind. Of a poll that straddles the horizon, only its earlier rows."""
    ready = []
    while lane.waiting and min(lane.waiting[0].time_ns, lane.time_ns) <= horizon_ns:
        poll = lane.waiting.popleft()
        ready.append(poll.rows)
        lane.published = poll.next_offset
    for poll in lane.waiting:
        for name in filter(_is_timed, list(poll.rows)):
            early = (event_time(TABLES[name]) <= horizon_ns).fill_null(False)
            ready.append({name: poll.rows[name].filter(early)})
            poll.rows[name] = poll.rows[name].filter(~early)
    return ready


def _is_timed(name: str) -> bool:
    return name in TABLES and TABLES[name].time is not None


def _state(partition: Partition) -> str:
    return f"relay-{partition.topic}-{partition.number}"
