"""A Ray cluster: actors read the input, and take the place of the service's workers and correlator.

This process deals out the pieces of the input and keeps time. Their rows go from actor to actor without passing it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from fabricscope.batch.engines.base import Diagnosis, Verdict
from fabricscope.batch.engines.ray_cluster import ray_cluster
from fabricscope.batch.engines.ray_worker import ROWS_A_MARK, Contents, RayWorker, packed
from fabricscope.batch.extent import Coverage
from fabricscope.config import Config
from fabricscope.ingest.event_time.times import AFTER_ALL
from fabricscope.ingest.readers import Inputs
from fabricscope.ingest.readers.merge import BATCH_ROWS
from fabricscope.ingest.readers.pieces import Piece
from fabricscope.ingest.readers.recorded_clocks import RecordedClocks
from fabricscope.ingest.store import Store
from fabricscope.ingest.wire.digest import Digest
from fabricscope.ingest.wire.intake import TOPOLOGY
from fabricscope.model.derived_tables import INCIDENT_LOG
from fabricscope.model.errors import FabricscopeError, UnavailableError
from fabricscope.model.schema import Batch
from fabricscope.recorder import Recorder

_STEPS_UNDER_WAY = 3
_MOST_WORKERS_BY_DEFAULT = 16

_Reading = tuple[Piece, list[Any]]
"""With the references to its contents and to each shard's part."""


class RayDiagnosis(Diagnosis):
    def feed_shards(self, *shards: list[Digest]) -> None:
        self.feed(*(digest for digests in shards for digest in digests))


class RayEngine:
    def __init__(
        self,
        inputs: Inputs,
        clocks: RecordedClocks,
        store: Store | None,
        workers: int | None,
        progress: Callable[[int, int | None], None],
        config: Config,
        recorder: Recorder,
        coverage: Coverage,
    ) -> None:
        """`recorder` keeps the topology and the rejects. The workers each get the rows of some devices and jobs."""
        self._inputs, self._clocks, self._progress = inputs, clocks, progress
        self._recorder, self._coverage = recorder, coverage
        self._under_way: deque[list[Any]] = deque()
        with ExitStack() as stack:
            self._ray, environment = stack.enter_context(ray_cluster())
            count = workers or min(_MOST_WORKERS_BY_DEFAULT, max(1, int(self._ray.cluster_resources().get("CPU", 1))))
            # They ask for no CPU of their own, so that a small or busy cluster is slow and not stuck.
            actor = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
            worker, place = actor(RayWorker), store and (store.location, store.tables[INCIDENT_LOG.name].identity())
            self._workers, self._diagnosis = [worker.remote() for _ in range(count)], actor(RayDiagnosis).remote(config)
            # Each must have seen where the store ends before any adds to it.
            given = config, self._ray.put(inputs.sifter), *(place or (None, None)), environment
            self._get([one.start.remote(*given) for one in self._workers])
            self._stack = stack.pop_all()

    def push(self, batch: Batch) -> None:
        """Only tables without a time."""
        self._recorder.take(batch)
        if topology := {name: batch[name] for name in TOPOLOGY if name in batch}:
            shared = self._ray.put(topology)
            self._under_way.append([one.describe.remote(shared) for one in self._workers])
        if self._recorder.commits_owed:
            self._recorder.write()

    def finish(self) -> Verdict:
        self._under_way.append([self._diagnosis.describe.remote(self._recorder.changed_static())])
        for until_ns in self._steps():
            digests = [one.advance.remote(until_ns) for one in self._workers]
            self._under_way.append([self._diagnosis.feed_shards.remote(*digests)])
            self._wait(_STEPS_UNDER_WAY)
        self._wait(0)
        verdict, *shards = self._get([one.finish.remote() for one in (self._diagnosis, *self._workers)])
        for found in shards:
            self._recorder.tally.add(found.tally)
            self._inputs.sifter.add(found.sifter)
            self._clocks.add(found.clocks)
            self._coverage.add(found.own, found.rejects, found.tails)
        self._inputs.end()
        self._recorder.write()
        self._recorder.writer.wait()
        return verdict

    def close(self) -> None:
        self._stack.close()

    def _steps(self) -> Iterator[int | None]:
        """Has the input read, and gives the times to which all shards can go on, about a batch each apart."""
        pieces, marks, done = self._inputs.pieces(), np.zeros(0, np.int64), 0
        step, reading = len(self._workers) * BATCH_ROWS // ROWS_A_MARK, self._deal(pieces)
        while reading:
            following = self._deal(pieces)
            contents, parts = zip(*map(self._arrived, reading, self._workers), strict=True)
            self._under_way.append([one.hold.remote(*own) for one, *own in zip(self._workers, *parts, strict=True)])
            self._wait(2 * _STEPS_UNDER_WAY)
            marks, reading = np.sort(np.concatenate([marks, *(one.marks for one in contents)])), following
            horizon_ns = following[0][0].first_ns if following else AFTER_ALL
            while len(marks) > step and (until_ns := int(marks[step]) + 1) <= horizon_ns:
                yield until_ns
                marks = marks[marks >= until_ns]
            self._progress(done := done + sum(one.rows.total() for one in contents), self._inputs.total_rows)
        yield None

    def _deal(self, pieces: Iterator[Piece]) -> list[_Reading]:
        """The next piece to each worker."""
        turns = zip(islice(pieces, len(self._workers)), self._workers, strict=False)
        return [(one, self._read(worker, packed(one.load) if one.unread else one.load())) for one, worker in turns]

    def _read(self, worker: Any, piece: bytes | Batch) -> list[Any]:
        return worker.read.options(num_returns=1 + len(self._workers)).remote(piece, len(self._workers))

    def _arrived(self, reading: _Reading, worker: Any) -> tuple[Contents, list[Any]]:
        piece, references = reading
        if self._get(references[:1])[0] is None:  # only this machine has the file, or it is damaged and raises here too
            references = self._read(worker, piece.load())
        (contents,) = self._get(references[:1])
        if piece.report:
            piece.report.rows.update(contents.rows)
            piece.report.count(contents.rejects)
        self._coverage.note(contents.rejects)
        self.push(contents.rejects)
        return contents, references[1:]

    def _wait(self, most_under_way: int) -> None:
        while len(self._under_way) > most_under_way:
            self._get(self._under_way.popleft())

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
