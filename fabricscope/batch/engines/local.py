"""One process: a batch is diagnosed while the next is read, and the one before is written."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from fabricscope.batch.engines.base import Diagnosis, Verdict
from fabricscope.config import Config
from fabricscope.model.schema import Batch
from fabricscope.recorder import Recorder


class LocalEngine:
    def __init__(self, config: Config, recorder: Recorder) -> None:
        self._recorder, self._diagnosis = recorder, Diagnosis(config)
        self._thread = ThreadPoolExecutor(1, "correlator")
        self._running: Future[None] = self._thread.submit(lambda: None)

    def push(self, batch: Batch) -> None:
        digest = self._recorder.take(batch)
        if digest.rows:
            self._describe()
        self._then(partial(self._diagnosis.feed, digest))
        if self._recorder.full:
            self._recorder.write()

    def finish(self) -> Verdict:
        self._describe()
        self._recorder.write(last=True)
        self._recorder.sum_up()
        self._running.result()
        verdict = self._diagnosis.finish()
        self._recorder.wait()
        return verdict

    def close(self) -> None:
        self._thread.shutdown()

    def _describe(self) -> None:
        if static := self._recorder.changed_static():
            self._then(partial(self._diagnosis.describe, static))

    def _then(self, work: Callable[[], None]) -> None:
        self._running.result()
        self._running = self._thread.submit(work)
