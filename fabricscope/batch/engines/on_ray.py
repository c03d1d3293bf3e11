"""A Ray cluster: actors take the place of the service's workers and correlator, and this process only reads."""

import os
from collections import deque
from contextlib import ExitStack
from typing import Any

import polars as pl

from fabricscope.batch.engines.base import Diagnosis, Verdict
from fabricscope.batch.engines.ray_cluster import ray_cluster
from fabricscope.config import Config
from fabricscope.ingest.counters.stream import Tally
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.digest import SHARD, Digest
from fabricscope.ingest.wire.intake import TOPOLOGY
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import FabricscopeError, InputError, UnavailableError
from fabricscope.model.schema import Batch
from fabricscope.model.tables import TABLES
from fabricscope.recorder import STATIC, Recorder

_BATCHES_UNDER_WAY = 4
_MOST_WORKERS_BY_DEFAULT = 16


class _Worker:
    def start(self, config: Config, location: str | None, identity: str | None, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        try:
            store = Store.open(location) if location else None
        except InputError:
            store = None
        if location and not (store and store.tables[INCIDENT_LOG.name].identity() == identity):
            raise InputError(
                f"{location}: a Ray worker cannot see this store. Use S3, or a folder that all nodes share"
            )
        self._recorder = Recorder(config, store, followed=STATIC)

    def take(self, batch: Batch) -> Digest:
        digest = self._recorder.take(batch)
        if self._recorder.full:
            self._recorder.write()
        return digest

    def finish(self) -> Tally:
        self._recorder.write(last=True)
        self._recorder.sum_up()
        self._recorder.wait()
        return self._recorder.tally


class RayEngine:
    def __init__(self, config: Config, recorder: Recorder, store: Store | None, workers: int | None) -> None:
        """`recorder` keeps the topology and the rejects. The workers each get the rows of some devices and jobs."""
        self._recorder = recorder
        self._under_way: deque[Any] = deque()
        with ExitStack() as stack:
            self._ray, environment = stack.enter_context(ray_cluster())
            count = workers or min(_MOST_WORKERS_BY_DEFAULT, max(1, int(self._ray.cluster_resources().get("CPU", 1))))
            # They ask for no CPU of their own, so that a small or busy cluster is slow and not stuck.
            actor = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
            worker, place = actor(_Worker), store and (store.location, store.tables[INCIDENT_LOG.name].identity())
            self._workers, self._diagnosis = [worker.remote() for _ in range(count)], actor(Diagnosis).remote(config)
            # Each must have seen where the store ends before any adds to it.
            self._get([one.start.remote(config, *(place or (None, None)), environment) for one in self._workers])
            self._stack = stack.pop_all()

    def push(self, batch: Batch) -> None:
        timed = {name: rows for name, rows in batch.items() if name in self._recorder.streams and rows.height}
        self._recorder.take({name: rows for name, rows in batch.items() if name not in timed})
        parts: list[Batch] = [{name: batch[name] for name in TOPOLOGY if name in batch} for _ in self._workers]
        for name, rows in timed.items():
            sharded = rows.with_columns((pl.col(str(TABLES[name].partition_key)).hash() % len(parts)).alias(SHARD))
            for (shard,), part in sharded.partition_by(SHARD, as_dict=True, include_key=False).items():
                parts[shard][name] = part
        if timed:
            self._describe()
        digests = [worker.take.remote(part) for worker, part in zip(self._workers, parts, strict=True)]
        self._under_way.extend([digests, [self._diagnosis.feed.remote(*digests)]])
        while len(self._under_way) > 2 * _BATCHES_UNDER_WAY:
            self._get(self._under_way.popleft())
        if self._recorder.full:
            self._recorder.write()

    def finish(self) -> Verdict:
        self._describe()
        self._recorder.write()
        while self._under_way:
            self._get(self._under_way.popleft())
        verdict, *tallies = self._get(
            [self._diagnosis.finish.remote(), *(one.finish.remote() for one in self._workers)]
        )
        for tally in tallies:
            self._recorder.tally.add(tally)
        self._recorder.wait()
        return verdict

    def close(self) -> None:
        self._stack.close()

    def _describe(self) -> None:
        if static := self._recorder.changed_static():
            self._under_way.append([self._diagnosis.describe.remote(static)])

    def _get(self, references: list[Any]) -> list[Any]:
        try:
            return self._ray.get(references)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FabricscopeError | OSError):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise UnavailableError(
                f"Ray lost a worker: {str(error).splitlines()[0]} Run it again; what is stored is not stored twice"
            ) from None
