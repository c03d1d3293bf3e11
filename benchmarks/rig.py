"""What the benchmarks of the service share: a broker, filled topics, `fabricscope run`, and checks of its store."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from benchmarks.processes import FABRICSCOPE, Progress, machine
from benchmarks.tiles import TIMED, Tiles, misdiagnoses
from fabricscope.ingest.kafka.base import Transport
from fabricscope.ingest.kafka.broker import LocalBroker
from fabricscope.ingest.kafka.connect import connect
from fabricscope.ingest.kafka.settings import KafkaSettings
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire import Publisher
from fabricscope.model.schema import Batch
from fabricscope.model.tables import REJECTS, TABLES


def arguments(description: str | None, ports: int, polls: int, roles: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ports", type=int, default=ports, help="default: %(default)s")
    parser.add_argument("--polls", type=int, default=polls, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=1, help="`run` processes on the one store")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a process is given up")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the topics, store and logs")
    if roles:
        parser.add_argument("--correlator-apart", action="store_true", help="in a further process, by --role")
    return parser


@dataclass
class Ledger:
    """The count of each table's rows and a checksum of their keys, to compare what was sent with what is stored."""

    rows: Counter[str] = field(default_factory=Counter)
    checksums: Counter[str] = field(default_factory=Counter)

    def add(self, batch: Batch) -> Batch:
        for name, frame in batch.items():
            self.rows[name] += frame.height
            self.checksums[name] += (frame.select(TABLES[name].keys).hash_rows() // 2**32).sum()
        return batch

    def __str__(self) -> str:
        timed = {table.name: self.rows[table.name] for table in TIMED if self.rows[table.name]}
        return ", ".join(f"{rows:,} {name} ({rows / sum(timed.values()):.1%})" for name, rows in timed.items())


@dataclass
class Rig:
    folder: Path
    broker: LocalBroker
    transport: Transport

    def fill(self, batches: Iterable[Batch], settings: KafkaSettings | None = None) -> Ledger:
        sent = Ledger()
        with closing(Publisher(self.transport, settings)) as publisher:
            for batch in batches:
                publisher.publish(sent.add(batch))
            publisher.flush()
        return sent

    def service(
        self,
        store: Path,
        workers: int,
        config: Mapping[str, object] | None = None,
        until_idle: str | None = "100ms",
        apart: bool = False,
    ) -> list[list[object]]:
        """The command lines."""
        settings = store.with_suffix(".yaml")
        settings.write_text(json.dumps(config or {}))
        command = [*FABRICSCOPE, "run", "--kafka", self.broker.address, "--store", store, "--config", settings]
        command += ["--metrics", "off", *(["--until-idle", until_idle] if until_idle else [])]
        roles = ["worker"] * workers + ["correlator"] if apart else ["all"] * workers
        return [[*command, "--worker-id", f"{store.name}-{n}", "--role", role] for n, role in enumerate(roles)]

    def topic_bytes(self, topic: str) -> int:
        return sum(log.stat().st_size for log in (self.broker.data_dir / "topics").glob(f"{topic}-*/*.log"))


@contextmanager
def scratch(keep: Path | None) -> Iterator[Path]:
    print(machine(), flush=True)
    if keep:
        keep.mkdir(parents=True)
        yield keep.resolve()
    else:
        with tempfile.TemporaryDirectory(prefix="fabricscope-benchmark-") as folder:
            yield Path(folder)


@contextmanager
def rig(keep: Path | None) -> Iterator[Rig]:
    with (
        scratch(keep) as folder,
        LocalBroker(0, folder / "kafka") as broker,
        closing(connect(broker.address, KafkaSettings())) as transport,
    ):
        yield Rig(folder, broker, transport)


def commits(store: Path, table: str) -> Progress:
    """When each commit to a table was made, and how many rows it added. Read afterwards, so that it costs no CPU."""
    progress, rows_of = [], {}
    for commit in sorted((store / table / "_delta_log").glob("[0-9]*.json")):
        actions, gained = [json.loads(line) for line in commit.read_text().splitlines()], 0
        for added in (action["add"] for action in actions if "add" in action):
            rows_of[added["path"]] = json.loads(added["stats"])["numRecords"]
            gained += rows_of[added["path"]]
        gained -= sum(rows_of[action["remove"]["path"]] for action in actions if "remove" in action)
        progress += [(commit.stat().st_mtime, gained)] if gained else []
    return progress


def store_problems(path: Path, sent: Ledger, tiles: Tiles) -> list[str]:
    """Empty if every row is stored once, none was rejected, and the incidents are the injected faults."""
    store, stored = Store.open(path), Ledger()
    for name in sent.rows:
        for rows in (
            store.tables[name].dataset().to_batches(columns=TABLES[name].keys, batch_readahead=1, fragment_readahead=1)
        ):
            stored.add({name: pl.DataFrame(rows)})
    problems = [
        f"{name}: {rows:,} rows were sent, and the {stored.rows[name]:,} stored are not the same ones"
        for name, rows in sent.rows.items()
        if (rows, sent.checksums[name]) != (stored.rows[name], stored.checksums[name])
    ]
    problems += [f"rejected: {reason}" for reason in store.read(REJECTS.name)["reason"].unique()]
    return problems + misdiagnoses(store.incidents(), tiles.truth)


def conclude(problems: Sequence[str], checked: str) -> None:
    if problems:
        sys.exit(f"WRONG, in {len(problems)} ways:\n  " + "\n  ".join(problems[:20]))
    print(f"Checked: {checked}.")


def against(what: str, value: float, target: float, spec: str, most: bool = False) -> str:
    met = value < target if most else value >= target
    return f"{what}: {value:{spec}}; target {'under ' * most}{target:{spec}}: {'met' if met else 'MISSED'}"
