"""A partitioned log in one SQLite file, shared by the threads and processes of one machine. It needs no Java."""

import json
import sqlite3
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fabricscope.ingest.kafka.base import POLL_BYTES, SESSION_TIMEOUT_S, Message, Partition, ReplacedError, Transport
from fabricscope.model.errors import InputError, UnavailableError
from fabricscope.model.units import MINUTE

_VERSION = 1
_NAP_S = 0.02
_BUSY_S = 30
_TABLES = (
    "topics (name PRIMARY KEY, id, partitions, retention_ns)",
    "partitions (topic, number, oldest, next, PRIMARY KEY (topic, number))",
    "messages (topic, number, position, written_ns, key, value, PRIMARY KEY (topic, number, position))",
    "groups (name PRIMARY KEY, generation)",
    "members (grp, name, token, topics, seen_s, PRIMARY KEY (grp, name))",
)


class _Database:
    """One connection. Threads take turns at it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._guarded():
            self._connection = sqlite3.connect(path, _BUSY_S, isolation_level=None, check_same_thread=False)
            self._connection.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.DatabaseError as error:
                raise UnavailableError(f"the embedded log {self._path} cannot be used: {error}") from None

    def share(self) -> None:
        """Lets readers read while a writer writes. SQLite does not wait for the lock that this change needs."""
        deadline = time.monotonic() + _BUSY_S
        with self._guarded():
            while True:
                try:
                    self._connection.execute("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(_NAP_S)

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._guarded(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield self._connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()


class EmbeddedLog(Transport):
    def __init__(self, folder: Path, retention_ns: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._retention_ns = folder.absolute() / "log.sqlite", retention_ns
        self._database = _Database(self._path)
        self._database.share()
        with self._database.transaction(write=True) as sql:
            if sql.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise InputError(f"{self._path} was written by a newer fabricscope; upgrade, or use another folder")
            for table in _TABLES:
                sql.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            sql.execute(f"PRAGMA user_version = {_VERSION}")

    def ensure_topics(self, partitions: Mapping[str, int], permanent: Collection[str] = ()) -> dict[str, int]:
        with self._database.transaction(write=True) as sql:
            for topic, count in partitions.items():
                row = (topic, str(uuid.uuid4()), count, None if topic in permanent else self._retention_ns)
                if sql.execute("INSERT OR IGNORE INTO topics VALUES (?, ?, ?, ?)", row).rowcount:
                    sql.executemany("INSERT INTO partitions VALUES (?, ?, 0, 0)", [(topic, n) for n in range(count)])
            found = dict(sql.execute("SELECT name, partitions FROM topics"))
        return {topic: found[topic] for topic in partitions}

    def topic_id(self, topic: str) -> str:
        with self._database.transaction() as sql:
            row = sql.execute("SELECT id FROM topics WHERE name = ?", [topic]).fetchone()
        if row is None:
            raise UnavailableError(f"the embedded log {self._path} has no topic {topic}")
        return row[0]

    def producer(self) -> "EmbeddedProducer":
        return EmbeddedProducer(_Database(self._path))

    def reader(self, poll_bytes: int = POLL_BYTES) -> "EmbeddedReader":
        return EmbeddedReader(_Database(self._path), poll_bytes)

    def join(self, topics: Sequence[str], group: str, member: str) -> "EmbeddedMembership":
        return EmbeddedMembership(_Database(self._path), topics, group, member)

    def close(self) -> None:
        self._database.close()


def _bounds(sql: sqlite3.Connection, partition: Partition) -> tuple[int, int]:
    row = sql.execute("SELECT oldest, next FROM partitions WHERE topic = ? AND number = ?", partition).fetchone()
    if row is None:
        raise UnavailableError(f"the embedded log has no partition {partition}")
    return row


class EmbeddedProducer:
    def __init__(self, database: _Database) -> None:
        self._database, self._expired_ns = database, dict[str, int]()

    def send(self, partition: Partition, value: bytes, key: bytes | None = None) -> None:
        now = time.time_ns()
        with self._database.transaction(write=True) as sql:
            _, offset = _bounds(sql, partition)
            sql.execute("INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?)", (*partition, offset, now, key, value))
            sql.execute("UPDATE partitions SET next = next + 1 WHERE topic = ? AND number = ?", partition)
            if now - self._expired_ns.get(partition.topic, 0) > MINUTE:
                self._expired_ns[partition.topic] = now
                _expire(sql, partition.topic, now)

    def flush(self) -> None:
        """Each message was committed when it was sent."""

    def close(self) -> None:
        self._database.close()


def _expire(sql: sqlite3.Connection, topic: str, now_ns: int) -> None:
    """Only a topic that grows, or a service's first digest would delete the old backlog that it is reading."""
    expiring = "SELECT number, next, retention_ns FROM partitions JOIN topics ON name = topic WHERE topic = ?"
    for number, end, retention_ns in sql.execute(f"{expiring} AND retention_ns IS NOT NULL", (topic,)).fetchall():
        young = sql.execute(
            "SELECT position FROM messages WHERE topic = ? AND number = ? AND written_ns >= ? ORDER BY 1 LIMIT 1",
            (topic, number, now_ns - retention_ns),
        ).fetchone()
        oldest = young[0] if young else end
        sql.execute("DELETE FROM messages WHERE topic = ? AND number = ? AND position < ?", (topic, number, oldest))
        sql.execute("UPDATE partitions SET oldest = ? WHERE topic = ? AND number = ?", (oldest, topic, number))


class EmbeddedReader:
    def __init__(self, database: _Database, poll_bytes: int) -> None:
        self._database, self._poll_bytes = database, poll_bytes
        self._positions: dict[Partition, int] = {}
        self._held: frozenset[Partition] = frozenset()

    def poll(self, timeout_s: float) -> dict[Partition, Sequence[Message]]:
        deadline = time.monotonic() + timeout_s
        while True:
            with self._database.transaction() as sql:
                wanted = self._positions.keys() - self._held
                found = {each: messages for each in wanted if (messages := self._read(sql, each))}
            if found or (left := deadline - time.monotonic()) <= 0:
                return found
            time.sleep(min(_NAP_S, left))

    def seek(self, partition: Partition, offset: int) -> int:
        with self._database.transaction() as sql:
            oldest, end = _bounds(sql, partition)
        self._positions[partition] = offset if oldest <= offset <= end else oldest
        return self._positions[partition]

    def positions(self) -> dict[Partition, int]:
        return dict(self._positions)

    def oldest_offset(self, partition: Partition) -> int:
        with self._database.transaction() as sql:
            return _bounds(sql, partition)[0]

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with self._database.transaction() as sql:
            return {partition: _bounds(sql, partition)[1] for partition in partitions}

    def hold(self, partitions: frozenset[Partition]) -> None:
        self._held = partitions

    def close(self) -> None:
        self._database.close()

    def _read(self, sql: sqlite3.Connection, partition: Partition) -> Sequence[Message]:
        query = "SELECT position, value, written_ns FROM messages WHERE topic = ? AND number = ? AND position >= ?"
        messages, size = [], 0
        with closing(sql.execute(f"{query} ORDER BY 1", (*partition, self._positions[partition]))) as rows:
            for offset, value, written_ns in rows:
                messages.append(Message(offset, value, written_ns))
                self._positions[partition] = offset + 1
                if (size := size + len(value)) >= 2 * self._poll_bytes:
                    break
        return messages


class EmbeddedMembership:
    def __init__(self, database: _Database, topics: Sequence[str], group: str, member: str) -> None:
        self._database, self._group, self._member, self._token = database, group, member, uuid.uuid4().hex
        self._topics = json.dumps(sorted(topics))
        self._assigned: tuple[int, frozenset[Partition]] = (0, frozenset())
        self._closing = threading.Event()
        with database.transaction(write=True) as sql:
            self._join(sql)
        self._heart = threading.Thread(target=self._beat, name="embedded-heartbeat", daemon=True)
        self._heart.start()

    def assignment(self) -> tuple[int, frozenset[Partition]]:
        with self._database.transaction() as sql:
            return self._share(sql)

    def report(self, positions: Mapping[Partition, int]) -> None:
        """The embedded log has no lag tools."""

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._heart.join()
        with closing(self._database), suppress(UnavailableError), self._database.transaction(write=True) as sql:
            if sql.execute("DELETE FROM members WHERE token = ?", [self._token]).rowcount:
                self._rebalance(sql)

    def _share(self, sql: sqlite3.Connection) -> tuple[int, frozenset[Partition]]:
        (generation,) = sql.execute("SELECT generation FROM groups WHERE name = ?", [self._group]).fetchone()
        if generation != self._assigned[0]:
            rows = sql.execute("SELECT name, token, topics FROM members WHERE grp = ? ORDER BY 1", [self._group])
            members = [(name, token, json.loads(topics)) for name, token, topics in rows]
            if any(name == self._member and token != self._token for name, token, _ in members):
                raise ReplacedError(self._group, self._member)
            mine = set()
            for topic, number in sql.execute("SELECT topic, number FROM partitions"):
                readers = [token for _, token, topics in members if topic in topics]
                if readers and readers[number % len(readers)] == self._token:
                    mine.add(Partition(topic, number))
            self._assigned = generation, frozenset(mine)
        return self._assigned

    def _join(self, sql: sqlite3.Connection) -> None:
        row = (self._group, self._member, self._token, self._topics, time.time())
        sql.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?, ?)", row)
        self._rebalance(sql)

    def _rebalance(self, sql: sqlite3.Connection) -> None:
        sql.execute(
            "INSERT INTO groups VALUES (?, 1) ON CONFLICT DO UPDATE SET generation = generation + 1", [self._group]
        )

    def _beat(self) -> None:
        while not self._closing.wait(1):
            with suppress(UnavailableError), self._database.transaction(write=True) as sql:
                now, me = time.time(), (self._group, self._member)
                holder = sql.execute("SELECT token FROM members WHERE grp = ? AND name = ?", me).fetchone()
                if holder is None:
                    self._join(sql)  # It was frozen for so long that the others gave it up.
                elif holder[0] != self._token:
                    return
                sql.execute("UPDATE members SET seen_s = ? WHERE token = ?", (now, self._token))
                dead = "DELETE FROM members WHERE grp = ? AND seen_s < ?"
                if sql.execute(dead, (self._group, now - SESSION_TIMEOUT_S)).rowcount:
                    self._rebalance(sql)
